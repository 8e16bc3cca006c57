"""Starting, beside torchrun, and what the launcher itself costs."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import JOBS, LAUNCHES, OUTLAST, row, wait_for
from training import TORCHRUN, WORKERS, launched, under


def start_s(launcher):
    with launched(under(launcher, "plain")) as job:
        return job.await_full_step() - job.began


def agent_peak_mib():
    command = [*OUTLAST, f"--nproc-per-node={WORKERS}", JOBS / "loud.py"]
    with launched(["sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh", *command]) as job:
        wait_for(lambda: all((job.folder / str(rank)).exists() for rank in range(WORKERS)))
        status = Path(f"/proc/{job.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def seconds_of(command):
    began = time.perf_counter()
    subprocess.run(command, capture_output=True, cwd=tempfile.gettempdir())
    return time.perf_counter() - began


def main():
    rounds = [(start_s(OUTLAST), start_s(TORCHRUN)) for _ in range(LAUNCHES)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    row("Start to the first step", ours, "torchrun", theirs, 1 / 2)
    row("The agent's peak memory, under 2 GiB of output", agent_peak_mib(), "limit", 60, 1, "MiB")
    for what, arguments, limit_s in (
        ("`outlast --help`", ["--help"], 0.2),
        ("`outlast run --help`", ["run", "--help"], 0.2),
        ("Refusing a malformed endpoint", ["run", "--rdzv-endpoint=a:b", "x.py"], 2),
    ):
        taken = statistics.median(seconds_of([*OUTLAST[:-1], *arguments]) for _ in range(5))
        row(what, taken, "limit", limit_s, 1)
