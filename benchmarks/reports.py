"""``fit()`` and ``report()``, beside tuned Ray Train: 4 gloo workers on a 1M-parameter MLP."""

import json
import statistics
import tempfile

from common import LAUNCHES, result_of, row
from training import launched, trainer


def first_step(library):
    """The seconds from ``fit()``, and the same with the start of Ray."""
    with launched(trainer(library)) as job:
        at = job.await_full_step()
        began, start_s = json.loads((job.folder / "began").read_text())
    return at - began, at - began + start_s


def report_ms(library):
    with tempfile.TemporaryDirectory() as folder:
        return 1000 * result_of([*trainer(library, "reports"), folder], cwd=folder)


def medians(library):
    starts = [first_step(library) for _ in range(LAUNCHES)]
    return *map(statistics.median, zip(*starts, strict=True)), report_ms(library)


def main():
    (ours, _, our_ms), (running, cold, their_ms) = medians("outlast"), medians("ray")
    peer = "tuned Ray Train"
    row("`fit()` to the first step, counting Ray's start", ours, peer, cold, 1 / 6)
    row("`fit()` to the first step, Ray already running", ours, peer, running, 1 / 6)
    row("A metrics-only `report()`", our_ms, peer, their_ms, 1 / 3, "ms")
