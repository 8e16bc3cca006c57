"""Reads and rewrites the script's syntax tree. It imports no framework."""
