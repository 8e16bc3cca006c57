"""Checkpoints as bytes: their format, their storage, their commit. No torch."""
