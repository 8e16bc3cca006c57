"""Checking checkpoints, ours and others', from their bytes alone. Start at ``detection.py``."""
