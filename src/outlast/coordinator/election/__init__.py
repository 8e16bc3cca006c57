"""Leader election: who coordinates a run, and how a standby takes over."""
