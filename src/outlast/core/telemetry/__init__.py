"""What the job tells its user: its activity, progress, metrics, stacks and warnings."""
