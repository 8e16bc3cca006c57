"""What a healthy step pays for the guard against bad steps."""

import statistics
import tempfile

from common import JOBS, LAUNCHES, OUTLAST, result_of, row

MODELS = {
    "transformer": "a transformer on 512 tokens a rank",
    "transformer spike": "the same with `spike`",
    "mlp": "1M parameters on 32 samples a rank",
}


def launch(model):
    with tempfile.TemporaryDirectory() as folder:
        flags = "--nproc-per-node", 2, "--run-dir", folder
        return result_of([*OUTLAST, *flags, JOBS / "guarded.py", *model.split()])


def main():
    for model, name in MODELS.items():
        runs = [launch(model) for _ in range(LAUNCHES)]
        step_s = statistics.median(run["step_s"] for run in runs)
        share = statistics.median(run["guard_s"] / run["step_s"] for run in runs)
        row(f"A step's CPU time, {name}", step_s, "without the guard", step_s * (1 - share), 1.01)
