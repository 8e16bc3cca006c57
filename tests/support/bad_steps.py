"""Runs trainings whose steps ``spoiler`` spoils, and compares them with the same under torchrun."""

import json

import pytest

from support.frameworks import QUIET, forking_torchrun
from support.runs import free_port
from support.trainer_runs import ON_CPU, finish

_ENV = QUIET | ON_CPU | {"OMP_NUM_THREADS": "1"}


def launch(lab, workers, script, *trainings, code=0, flags=()):
    flags = "--attach", "--nproc-per-node", workers, "--max-restarts", 0, *flags
    run = finish(lab.start(*flags, script, *map(json.dumps, trainings), env=_ENV), code)
    assert lab.events("worker_failed") == []
    return run


def compare(lab, workers, script, *trainings, flags=()):
    torchrun = [*forking_torchrun("torch._dynamo"), "--master-port", free_port()]
    command = "--nproc-per-node", workers, script, *map(json.dumps, trainings)
    finish(lab.spawn(*torchrun, *command, env=_ENV | {"TAG": "calm"}), 0)
    launch(lab, workers, script, *trainings, flags=flags)
    planned = {fault.split(":")[0] for each in trainings for fault in each.get("plan", "").split()}
    assert {note["kind"] for note in lab.notes("spoiled")} == planned - {"passed", "overflow"}


def decisions(lab):
    return [event["decision"] for event in lab.events("step_decided")]


def brief(lab):
    return [(d["step"], d["action"], d["cause"], *d.get("ranks", ())) for d in decisions(lab)]


def launches(lab):
    return len({note["pid"] for note in lab.notes("batch", tag="", rank=0)})


def results(lab, name):
    """Rank 0's first under Outlast, and then that without."""
    return [lab.notes("result", tag=tag, name=name, rank=0)[0] for tag in ("", "calm")]


def assert_same(lab, name, *fields):
    ours, theirs = results(lab, name)
    for field in ("bits", *fields):
        assert ours[field] == theirs[field], field


def assert_close(lab, name, *fields):
    ours, theirs = results(lab, name)
    for field in ("values", *fields):
        assert ours[field] == pytest.approx(theirs[field], abs=1e-6, rel=1e-5), field
