"""Tensor and context parallelism, as transforms of the one decoder."""
