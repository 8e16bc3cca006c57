"""Snapshots in the agents' memory: when they are taken, and where workers get their state."""
