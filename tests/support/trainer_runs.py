"""Runs a Trainer's script with faults, and compares it with the same under torchrun."""

import itertools
import signal

from support.frameworks import QUIET, forking_torchrun
from support.runs import free_port, wait_until

ON_CPU = {"ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}


def calm(lab, workers, *command, env=None):
    """The same script without Outlast."""
    torchrun = [*forking_torchrun("transformers.trainer"), "--master-port", free_port()]
    variables = QUIET | {"TAG": "calm"} | (env or {})
    finish(lab.spawn(*torchrun, "--nproc-per-node", workers, *command, env=variables), 0)


def finish(run, code):
    run.process.wait()  # So many launches take more than the usual patience.
    return run.exits(code)


def disturb(lab, workers, moments, *command, flags=(), env=None):
    stops = moments.count("stop")
    flags = ["--nproc-per-node", workers, "--max-restarts", len(moments.split()), *flags]
    variables = QUIET | {"MOMENTS": moments, "OMP_NUM_THREADS": "1"} | (env or {})
    for code in [75] * stops + [0]:
        finish(lab.start(*flags, *command, env=variables), code)
    fired = {note["fault"] for note in lab.notes("fault") + lab.notes("stop")}
    assert fired == set(moments.split())


def lose_a_node(cluster, lab, moment, *command, spare="c", env=None, ready=lambda: True):
    """Of two, the node of the rank that hangs at that moment. Returns that rank's note."""
    env = QUIET | {"MOMENTS": moment} | (env or {})
    arguments = "1:2", "--node-timeout", 5, *command
    cluster.start("ab", *arguments, env=env)
    (hung,) = lab.wait_for_notes("hung")
    cluster.start(spare, *arguments, env=env)
    lab.wait_for_events("node_joined", 2 + len(spare))
    wait_until(ready, "the snapshot's copies")
    cluster.signal_all_of(hung["node"], signal.SIGKILL)
    cluster.exit(hung["node"], -9)
    cluster.exit({"a", "b", *spare} - {hung["node"]})
    return hung


def results(lab, tag):
    """The last of each rank and training."""
    notes = lab.notes("result", tag=tag)
    return {(n["rank"], n["offset"]): (n["logs"], n["weights"], n["best"]) for n in notes}


def assert_same_result(lab):
    assert results(lab, "") == results(lab, "calm") != {}


def steps(lab, moment, tag=""):
    return [note["step"] for note in lab.notes(moment, tag=tag, rank=0)]


def assert_each_fault_cost_at_most_a_step(lab):
    begun = steps(lab, "batch")
    assert all(later >= earlier for earlier, later in itertools.pairwise(begun)), begun
