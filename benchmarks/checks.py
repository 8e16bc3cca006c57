"""What a step pays for the checks on its state, beside the last release that had none of them."""

import json
import os
import statistics
import subprocess
import tempfile

from common import HERE, JOBS, LAUNCHES, OUTLAST, row

UNCHECKED = "fde8078"
MODELS = {"mlp": "1M parameters in 4 weights", "transformer": "1.3M parameters in 144 weights"}


def launch(model, source):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *OUTLAST,
            "--nproc-per-node",
            "2",
            "--run-dir",
            folder,
            JOBS / "checked.py",
            model,
        ]
        env = os.environ | {"PYTHONPATH": str(source)}
        return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)


def main():
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", UNCHECKED, "src"], cwd=HERE.parent)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for model, name in MODELS.items():
            sources = HERE.parent / "src", f"{old}/src"
            pairs = [[launch(model, source) for source in sources] for _ in range(LAUNCHES)]
            # As shares of the rest of the step, since the machine's speed drifts between launches.
            now, before = (
                statistics.median(run["ours_s"] / (run["step_s"] - run["ours_s"]) for run in runs)
                for runs in zip(*pairs, strict=True)
            )
            rest_s = statistics.median(
                run["step_s"] - run["ours_s"] for pair in pairs for run in pair
            )
            row(
                f"A step's CPU time, {name}",
                rest_s * (1 + now),
                "without the checks",
                rest_s * (1 + before),
                1.01,
            )
