"""Shares the faults out among runs, and goes on past one that fails. It needs root."""

import argparse
import collections
import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from soak.kinds import KINDS

FAULTS_IN_A_RUN = 150  # At most.
# All that a run starts or mounts ends with it.
ISOLATED = "unshare", "--mount", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"


def share_out(names, faults, first_seed):
    """Returns each run's kind, faults and seed, the longest first."""
    runs, shares = [], sum(KINDS[name].share for name in names)
    for name in names:
        own = round(faults * KINDS[name].share / shares)
        faults, shares = faults - own, shares - KINDS[name].share
        parts = -(-own // FAULTS_IN_A_RUN)
        runs += [(name, (own + part) // parts, first_seed + part) for part in range(parts)]
    return sorted(runs, key=lambda run: -run[1])


def soak(name, faults, seed):
    """Returns whether the run has passed, and the faults that it has come through."""
    folder, began = Path(tempfile.mkdtemp(prefix=f"soak-{name}-{seed}-")), time.monotonic()
    command = *ISOLATED, sys.executable, "-m", "soak.run", name, str(faults), str(seed), folder
    with (folder / "soak.txt").open("wb") as log:
        code = subprocess.run(command, stdout=log, stderr=log).returncode
    held = json.loads(path.read_text()) if (path := folder / "held.json").exists() else {}
    lines, seconds = (folder / "soak.txt").read_text().splitlines(), time.monotonic() - began
    head = f"{name}, seed {seed}: {sum(held.values())} of {faults} faults in {seconds:.0f} s"
    if code:
        again = f"make soak KINDS={name} FAULTS={faults} SEED={seed}"
        verdict = "\n    ".join([f"FAILED. See {folder}, or repeat it: {again}", *lines[-60:]])
    else:
        verdict = lines[-1]
        shutil.rmtree(folder)
    print(f"{head}; {verdict}", flush=True)
    return not code, collections.Counter(held)


def main():
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(KINDS)} (default: all)")
    parser.add_argument("--faults", type=int, default=2000, help="in all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no kind is called {min(unknown)}. There are {', '.join(KINDS)}")
    runs, began = share_out(options.kinds or KINDS, options.faults, options.seed), time.monotonic()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda run: soak(*run), runs))
    held = sum((each for _, each in results), collections.Counter())
    passed, seconds = sum(each for each, _ in results), time.monotonic() - began
    print(", ".join(f"{count} {fault}" for fault, count in held.most_common()))
    print(f"{passed} of {len(runs)} runs passed; {held.total()} faults held in {seconds:.0f} s")
    return passed < len(runs)


sys.exit(main())
