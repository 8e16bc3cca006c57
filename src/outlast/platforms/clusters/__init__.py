"""What Slurm, Kubernetes and container engines imply for a job."""
