"""The snapshots in this node's memory: its own workers' parts, and copies of other nodes'."""
