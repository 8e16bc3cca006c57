"""What ``Data(invariant=True)`` costs, beside plain DDP with the same micro-batches."""

import contextlib
import signal
import statistics

from common import JOBS, OUTLAST, row, wait_for
from steady import take_turns
from training import TORCHRUN, launched

# The width, the pairs of launches, and the turns of each job with their seconds.
SIZES = {"1M": (1024, 4, 16, 0.5), "50M": (49152, 1, 9, 4)}
MICRO_BATCHES, SAMPLES = 16, 32


def start(mode, workers, **options):
    launcher = TORCHRUN if mode == "plain" else OUTLAST
    flags = ["--standalone", f"--nproc-per-node={workers}"]
    options = {"micro_batches": MICRO_BATCHES, "samples": SAMPLES} | options
    return launched([*launcher, *flags, JOBS / "micro_batches.py", mode], workers, **options)


def ends(job, steps):
    """When rank 0 ended each of its first steps."""
    wait_for(lambda: len(job.steps) >= (steps + 1) * job.workers, 600)
    return [step.at for step in job.steps if step.rank == 0][:steps]


def compare(workers, width, turns, options):
    with contextlib.ExitStack() as stack:
        jobs = []
        for mode in ("invariant", "plain"):
            jobs.append(stack.enter_context(start(mode, workers, width=width, **options)))
            ends(jobs[-1], 4)  # Outlast faults its snapshots' memory in during the first steps.
            jobs[-1].signal_all(signal.SIGSTOP)
        return list(take_turns(jobs, *turns))


def healthy(name, workers, **options):
    width, launches, *turns = SIZES[name]
    pairs = [compare(workers, width, turns, options) for _ in range(launches)]
    ours, theirs = map(statistics.mean, zip(*pairs, strict=True))
    row(f"A step, {name} parameters on {workers} workers", ours, "plain DDP", theirs, 1.10)


def straggler():
    """Steps 10 to 29. The jobs do not take turns, since a stop would look like a slow step."""
    step_s = []
    for mode in ("invariant", "plain"):
        with start(mode, 4, width=1024, samples=512, slow=2) as job:
            times = ends(job, 29)
        step_s.append((times[28] - times[8]) / 20)
    row("A step, one of 4 workers three times slower", step_s[0], "plain DDP", step_s[1], 0.7)


def main():
    for name in SIZES:
        for workers in (2, 4):
            healthy(name, workers)
    straggler()
