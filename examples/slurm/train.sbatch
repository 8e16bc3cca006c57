#!/bin/bash
# Trains on two nodes, through preemptions and for as many time limits as it takes:
#
#     sbatch --gpus-per-node=8 examples/slurm/train.sbatch examples/gpt.py --steps 100000
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# srun passes the secret to all nodes. Nodes that share a home folder need none.
OUTLAST_TOKEN=$(head -c 32 /dev/urandom | base64)
export OUTLAST_TOKEN

srun outlast run "$@"
