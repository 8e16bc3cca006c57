"""A rank that knows nothing of Outlast, has a loader, and saves on a signal. It needs no torch.

``saver.py [HABIT...] [--other flags]``. Rank 0 saves into ``$LAB/saves/step-N``.
"""

import json
import os
import signal
import struct
import sys

import kit

habits = sys.argv[1:]
rank = int(os.environ.get("RANK", 0))
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def write(step, *, whole=True):
    folder = f"{os.environ.get('SAVES') or os.environ['LAB'] + '/saves'}/step-{step}"
    os.makedirs(folder, exist_ok=True)
    header = json.dumps({"w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}).encode()
    with open(f"{folder}/model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header + bytes(64 if whole else 9))


def save(number, _):
    kit.note("signalled", name=signal.Signals(number).name)
    if "slow" in habits:
        kit.wait_for("saved")
    if rank == 0 and "forgetful" not in habits:
        write(20, whole="torn" not in habits)
    kit.note("saved", loader_lives=os.waitpid(loader, os.WNOHANG)[0] == 0)
    if "stubborn" in habits:
        return
    if "untidy" not in habits:
        os.kill(loader, signal.SIGKILL)
    os._exit(3 if "failing" in habits else 0)


if __name__ == "__main__":
    if "orphan" in habits and os.fork() == 0:  # It stays in the worker's process group.
        if os.fork() == 0:
            kit.note("orphan")
            kit.sleep_for_ever()
        os._exit(0)
    if (loader := os.fork()) == 0:
        kit.sleep_for_ever()
    for each in SIGNALS:
        signal.signal(each, save)
    kit.note("up", argv=habits, loader=loader)
    if "crash" in habits and rank == 0 and kit.once("crash"):
        kit.wait_for("crash now")
        write(11)
        write(12, whole=False)
        kit.die()
    kit.wait_for("end")
    os.kill(loader, signal.SIGKILL)
