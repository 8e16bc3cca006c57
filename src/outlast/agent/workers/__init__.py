"""Starting, watching and ending this node's worker and validation processes."""
