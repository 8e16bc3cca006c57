"""How long training waits for a framework's save, beside the same script without Outlast."""

import statistics
import sys
import tempfile

from common import JOBS, LAUNCHES, OUTLAST, result_of, row

FRAMEWORKS = {"trainer": "the Trainer", "lightning": "Lightning"}


def waits_s(framework, *, ours):
    """The first save's, and the median of the later ones'."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--run-dir", f"{folder}/run", "--snapshot-every=1h"]
        launcher = [*OUTLAST, *flags] if ours else [sys.executable]
        first, *later = result_of([*launcher, JOBS / "framework_save.py", framework], cwd=folder)
    return first, statistics.median(later)


def main():
    for framework, name in FRAMEWORKS.items():
        rounds = [
            (*waits_s(framework, ours=True), *waits_s(framework, ours=False))
            for _ in range(LAUNCHES)
        ]
        first, later, their_first, their_later = map(statistics.median, zip(*rounds, strict=True))
        alone = f"{name} alone"
        row(f"1 GiB under {name}: training waits for a save", later, alone, their_later, 1 / 4)
        row("The same, for a launch's first save", first, alone, their_first, None)
