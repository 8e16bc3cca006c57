"""For the frameworks' scripts: faults at exact steps, from ``FAULTS="kill:3 stop:5"``."""

import os
import signal
import time

import kit


def at(step):
    """Rank 1 dies, once. A stop is a SIGTERM to every worker, and is agreed before this returns.

    Returns whether it was a stop.
    """
    planned, rank = os.environ.get("FAULTS", "").split(), int(os.environ.get("RANK", 0))
    if f"kill:{step}" in planned and rank == 1 and kit.once(f"kill-{step}"):
        _session().ask("committed")
        kit.die(step=step)
    if f"stop:{step}" in planned and kit.once(f"stop-{step}-{rank}"):
        kit.note("stop", step=step)
        os.kill(os.getpid(), signal.SIGTERM)
        while _session().channel._stop_at is None:
            time.sleep(0.01)
        return True
    return False


def forget_trainings():
    """Makes the next training the script's first, as in a new launch."""
    from outlast.integrations import recipes, trainings

    trainings._earlier.clear()
    recipes._resumed_with_changes.clear()


def digest(model):
    return sum(p.detach().double().abs().sum().item() for p in model.parameters())


def _session():
    from outlast.train import functions

    return functions.worker_session()
