"""Sick machines: their checks, the failures that count against them, and their quarantine."""
