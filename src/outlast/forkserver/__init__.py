"""The process that imports torch once and forks the workers, and how a worker runs its script."""
