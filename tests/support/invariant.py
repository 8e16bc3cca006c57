"""Runs ``scripts/invariant_job.py``, and compares its results."""

import functools
import json
import sys
import tempfile
from pathlib import Path

from support.runs import SCRIPTS, Lab

_NO_EFFECT = (
    "kills",
    "pause",
    "slow",
    "flips",
    "drifts",
    "audit_every",
    "loaders",
    "stock",
    "backend",
)


def job(**options):
    return [SCRIPTS / "invariant_job.py", json.dumps(options)]


def outcome(lab):
    """The weights' digest and the losses, in which all ranks must agree."""
    (found,) = {(note["digest"], tuple(note["losses"])) for note in lab.notes("result")}
    return found


def alone(**options):
    """The outcome under plain ``python``, with no fault."""
    return _alone(tuple(sorted(pair for pair in options.items() if pair[0] not in _NO_EFFECT)))


@functools.cache
def _alone(options):
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        lab.spawn(sys.executable, *job(**dict(options))).exits()
        return outcome(lab)
