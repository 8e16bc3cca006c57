"""Which nodes and workers are in the job, where workers start, and which ranks they get."""
