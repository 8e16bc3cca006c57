"""``outlast status`` and ``outlast timeline`` on the made-up folder of a week-long run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import JOBS, OUTLAST, result_of, row


def median_s(*command):
    def once():
        began = time.perf_counter()
        subprocess.run([*OUTLAST[:-1], *command], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(5))


def main():
    for nodes in (8, 1000):
        with tempfile.TemporaryDirectory() as folder:
            run, page = f"{folder}/run", f"{folder}/run.html"
            result_of([sys.executable, JOBS / "week.py", run, nodes])
            what, status_s = f"A week on {nodes:,} nodes", median_s("status", run)
            row(f"{what}: `outlast status`", status_s, "limit", 1, 1)
            timeline_s = median_s("timeline", run, "-o", page)
            row(f"{what}: `outlast timeline`", timeline_s, "`outlast status`", status_s, None)
            page_mib, log_mib = (os.path.getsize(f) / 2**20 for f in (page, f"{run}/events.jsonl"))
            row(f"{what}: the timeline's size", page_mib, "the event log", log_mib, None, "MiB")
