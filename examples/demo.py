"""Trains ``gpt.py`` twice on four workers, kills a worker in the second run, and compares."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import outlast

GPT = Path(__file__).with_name("gpt.py")
VICTIM = 2


def train(run_dir: Path, kill_after: str | None = None) -> None:
    command = [sys.executable, "-m", "outlast", "run", "--nproc-per-node", "4"]
    command += ["--run-dir", str(run_dir), str(GPT), *sys.argv[1:]]
    pids = {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout:
            print(f"  {line}", end="", flush=True)
            if started := re.match(r"rank (\d+) of \d+ \(pid (\d+)\)", line):
                pids[int(started[1])] = int(started[2])
            if kill_after is not None and line.startswith(kill_after):
                print(f"\n  >>> kill -9 {pids[VICTIM]}  (rank {VICTIM})\n", flush=True)
                os.kill(pids[VICTIM], signal.SIGKILL)
                kill_after = None
    if run.returncode != 0:
        sys.exit(f"the run failed with exit code {run.returncode}")


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="outlast-demo-") as folder:
        calm, killed = Path(folder, "undisturbed"), Path(folder, "killed")
        print("1. An undisturbed run\n")
        train(calm)
        print("\n2. The same run, in which a worker is killed\n")
        train(killed, kill_after="step   60")
        events = [json.loads(line) for line in (killed / "events.jsonl").read_text().splitlines()]
        ours, theirs = outlast.load(killed)["model"], outlast.load(calm)["model"]
    recoveries = [event for event in events if event["event"] == "recovered"]
    if not recoveries:
        sys.exit("the run ended before a worker could be killed")
    losses = [event["metrics"]["loss"] for event in events if event["event"] == "progressed"]
    identical = all(torch.equal(ours[name], theirs[name]) for name in theirs)
    print(
        f"\nRecovery: {recoveries[0]['seconds']:.2f} s until all four workers had made a step again"
    )
    print(f"Loss:     {losses[0]:.2f} -> {losses[-1]:.2f}")
    print(
        f"Weights:  {'bit-identical to' if identical else 'DIFFERENT from'} the undisturbed run's"
    )
    return 0 if identical else 1


if __name__ == "__main__":
    sys.exit(main())
