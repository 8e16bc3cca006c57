"""Stops a job, ours or another launcher's, and verifies its checkpoint. Start at ``api``."""
