"""Running the jobs, and printing rows."""

import json
import subprocess
import sys
import time
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")
OUTLAST = [sys.executable, "-m", "outlast", "run"]


def row(what, ours, peer, theirs, target, unit="s"):
    """``target`` is the largest ratio that meets it, or None."""
    ratio = ours / theirs
    goal, verdict = (
        ("", "") if target is None else (f"{target:.3g}", "met" if ratio <= target else "MISSED")
    )
    beside = f"{peer}: {theirs:.3g} {unit}"
    print(
        f"| {what} | {ours:.3g} {unit} | {beside} | {ratio:.3g} | {goal} | {verdict} |", flush=True
    )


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
