"""What the tests of the frameworks' callbacks share."""

import sys

QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def forking_torchrun(*modules):
    """A torchrun command that imports the modules once, and forks workers of one thread each."""
    code = f"import {', '.join(modules)}, torch.distributed.run as run; run.main()"
    flags = ["--master-addr", "127.0.0.1", "--start-method", "fork", "--run-path"]
    # An import that asked CUDA itself for a GPU would leave the forked workers unable to use one.
    return [
        "env",
        "OMP_NUM_THREADS=1",
        "PYTORCH_NVML_BASED_CUDA_CHECK=1",
        sys.executable,
        "-c",
        code,
        *flags,
    ]


def history(lab, tag=""):
    """By rank and step: the batches of the last process that took that step."""
    steps = {}
    for note in lab.notes("batch", tag=tag):
        key = note["rank"], note["step"]
        pid, batches = steps.get(key, (None, []))
        batches = batches if pid == note["pid"] else []
        steps[key] = note["pid"], [*batches, (note["rows"], note["loss"])]
    return {key: batches for key, (_, batches) in steps.items()}


def first_steps(lab, tag=""):
    """The step with which each of rank 0's processes began."""
    firsts = {}
    for note in lab.notes("batch", tag=tag, rank=0):
        firsts.setdefault(note["pid"], note["step"])
    return list(firsts.values())


def committed(lab):
    return [event["step"] for event in lab.events("checkpoint_committed")]
