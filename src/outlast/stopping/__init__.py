"""Stopping a job, ours or another launcher's, and proving its checkpoint. Start at ``api.py``."""
