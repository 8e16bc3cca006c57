"""Checkpoints in storage: committing, validating, finding and deleting them."""
