"""Snapshots in memory and checkpoints in storage: taking, committing, restoring and deleting."""
