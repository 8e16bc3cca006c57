"""What a healthy step pays for the guard against bad steps."""

import statistics
import tempfile

from common import JOBS, LAUNCHES, OUTLAST, result_of, row

MODELS = {
    "a transformer on 512 tokens a rank": (JOBS / "guarded.py", "transformer"),
    "the same with `spike`": (JOBS / "guarded.py", "transformer", "spike"),
    "1M parameters on 32 samples a rank": (JOBS / "guarded.py", "mlp"),
    "the Trainer on 256 tokens a rank": (JOBS / "guarded_trainer.py",),
    "Lightning on the same": ("--attach", JOBS / "guarded_loops.py", "lightning"),
    "a loop on an Accelerator on the same": ("--attach", JOBS / "guarded_loops.py", "accelerate"),
}


def launch(job):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--nproc-per-node", 2, "--run-dir", folder
        return result_of([*OUTLAST, *flags, *job])


def main():
    for name, job in MODELS.items():
        runs = [launch(job) for _ in range(LAUNCHES)]
        step_s = statistics.median(run["step_s"] for run in runs)
        share = statistics.median(run["guard_s"] / run["step_s"] for run in runs)
        row(f"A step's CPU time, {name}", step_s, "without the guard", step_s * (1 - share), 1.01)
