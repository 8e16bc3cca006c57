"""Counts its steps, with no torch: ``counter.py plain|report NAME``.

It goes on until the test allows ``NAME-end``. As a plain script it saves at SIGTERM, once the test
does not hold it back; otherwise it reports a checkpoint at each step.
"""

import os
import signal
import sys
import time
from pathlib import Path

import kit

kind, name = sys.argv[1:3]
rank = int(os.environ["RANK"])


def steps(first):
    known = {"size": int(os.environ["WORLD_SIZE"]), "node": os.environ.get("SLURMD_NODENAME")}
    kit.note("began", name=name, step=first, **known)
    step = first
    while not kit.allowed(f"{name}-end"):
        time.sleep(0.05)
        step += 1
        yield step


def plain():
    file, stopping = Path(os.environ["LAB"], f"{name}-{rank}.step"), []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    for step in steps(int(file.read_text()) if file.exists() else 0):
        if stopping:
            kit.note("saving", name=name)
            while kit.allowed(f"{name}-hold") and not kit.allowed(f"{name}-release"):
                time.sleep(0.01)
            file.write_text(str(step))
            kit.note("saved", name=name, step=step)
            return


def reporting():
    from outlast import train

    latest = train.get_checkpoint()
    first = int(Path(latest.path, "step").read_text()) if latest else 0
    folder = Path(os.environ["LAB"], f"{name}-{rank}")
    folder.mkdir(exist_ok=True)
    for step in steps(first):
        (folder / "step").write_text(str(step))
        kit.note("reporting", name=name, step=step)
        train.report({}, train.Checkpoint.from_directory(folder) if rank == 0 else None)
        if latest:  # All ranks must report equally often, so a resumed run makes one step.
            break


plain() if kind == "plain" else reporting()
