"""Running the workers: all restart after a failure, or the survivors form a new generation."""
