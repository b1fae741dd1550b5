"""The processes that share one model."""
