"""Tool calls, reasoning and output formats: how they are written, enforced and read."""
