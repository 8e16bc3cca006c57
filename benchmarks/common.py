"""Running the jobs, and printing rows."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")
OUTLAST = [sys.executable, "-m", "outlast", "run"]
HERE = Path(__file__).resolve().parent
LAUNCHES = int(os.environ.get("BENCH_LAUNCHES", 3))
rows = []


def row(what, ours, peer, theirs, target, unit="s", *, at_least=False):
    """``target`` is the largest ratio that meets it, or None."""
    ratio, goal, verdict = ours / theirs, "", ""
    if ratio <= 0 or ours <= 0:  # A difference of two timings, on a machine whose speed drifts.
        verdict = "lost in the noise"
    elif target is not None:
        goal = f"{'at least ' * at_least}{target:.3g}"
        verdict = "met" if (ratio >= target if at_least else ratio <= target) else "**missed**"
    ours, theirs = (f"{x:,.0f} {unit}" if x >= 100 else f"{x:.3g} {unit}" for x in (ours, theirs))
    rows.append(f"| {what} | {ours} | {peer}: {theirs} | {ratio:.3g} | {goal} | {verdict} |")
    print(rows[-1], flush=True)


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("a benchmark's job did not get there")
        time.sleep(0.1)
    return value


def result_of(command, **options):
    """Runs a job whose last line of output is JSON."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])
