"""Lets the scheduler that started ``outlast run``, if one did, complete its flags."""

from outlast.agent.launch import Launch
from outlast.platforms.clusters import kubernetes, slurm
from outlast.platforms.given import Given


def launch(given: Given) -> Launch:
    if slurm.is_here():  # First, since Slurm's nodes may be pods.
        return slurm.launch(given)
    return kubernetes.launch(given) if kubernetes.is_here() else given.launch()
