"""Checkpoints as files: their format, and how they are committed and deleted. No torch."""
