"""Turns what the nodes have seen into findings. Nothing here does any I/O."""
