"""What surrounds a job: other launchers' contracts, schedulers, containers and devices."""
