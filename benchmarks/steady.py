"""What a job costs while nothing fails: its steps and memory, beside plain DDP under torchrun."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from common import JOBS, OUTLAST, row, wait_for
from launch import TORCHRUN, WORKERS, launched, steps

ROUNDS = 3
SIZES = {"1M": (1024, 8), "50M": (49152, 15)}  # The hidden width, and the seconds to measure.


def measure(launcher, mode, width, seconds):
    """The mean step, so that snapshots count, and the PSS of all processes in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "width").write_text(str(width))
        flags = ["--standalone", f"--nproc-per-node={WORKERS}"]
        with launched([*launcher, *flags, JOBS / "mlp.py", mode, folder], folder) as job:
            wait_for(lambda: len(steps(folder)) >= 10 * WORKERS)
            began = time.time()
            time.sleep(seconds)
            ends = [at for at, rank, _ in steps(folder) if rank == 0 and at > began]
            pss = 0
            for process in [root := psutil.Process(job.pid), *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    pss += process.memory_full_info().pss
    return (ends[-1] - ends[0]) / (len(ends) - 1), pss / 2**20


def main():
    for name, size in SIZES.items():
        rounds = [
            (*measure(OUTLAST, "elastic", *size), *measure(TORCHRUN, "plain", *size))
            for _ in range(ROUNDS)
        ]
        step_s, pss, their_step_s, their_pss = map(statistics.median, zip(*rounds, strict=True))
        row(f"A healthy step, {name} parameters", step_s, "plain DDP", their_step_s, 1.02)
        target = 0.7 if name == "1M" else None
        row(f"The whole job's memory, {name}", pss, "torchrun", their_pss, target, "MiB")
