"""`kvlens replay`: a trace through the real cache, with no model."""
