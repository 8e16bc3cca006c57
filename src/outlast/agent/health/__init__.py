"""Runs this node's health checks. The coordinator judges their results."""
