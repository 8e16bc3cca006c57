"""Reads a run's event log: what happened, and where the time went. Start at ``run_history``."""
