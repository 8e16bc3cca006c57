"""``save_outlast.py GIB TENSORS RUN_DIR hidden|exposed|durable|resume``, under ``outlast run``."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import ballast
import psutil
import torch

import outlast

gib, tensors, run_dir, mode = float(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
EVERY = 50  # As --checkpoint-every.


def reach_a_save(state):
    """Empty steps, up to just before one that saves."""
    while (state.step + 1) % EVERY:
        state.commit()


def is_saving(state):
    return not os.path.exists(f"{run_dir}/checkpoints/step-{state.step // EVERY * EVERY:08d}")


def hidden(state):
    def step(_save):
        ballast.compute(gib)
        state.optimizer.step()
        state.commit()

    def before_round():
        while (state.step + ballast.IDLE_STEPS + 1) % EVERY:
            state.commit()
        time.sleep(gib)

    return ballast.lost_to_a_save(step, lambda: is_saving(state), before_round)


def exposed(state):
    waits = []
    for _ in range(ballast.ROUNDS + 2):
        reach_a_save(state)
        waits.append(ballast.timed(lambda: (state.commit(), state.optimizer.step())))
        while is_saving(state):
            time.sleep(0.1)
    return statistics.median(waits[2:])


def durable(state):
    times = []
    for _ in range(ballast.ROUNDS + 2):
        times.append(ballast.timed(lambda: state.commit(checkpoint=True)))
        time.sleep(gib)  # The deletion of an old checkpoint is not part of the next save.
    return statistics.median(times[2:])


@outlast.elastic
def train(state):
    if mode == "resume":
        return time.perf_counter() - began
    return {"hidden": hidden, "exposed": exposed, "durable": durable}[mode](state)


torch.set_num_threads(1)
model, optimizer = ballast.build(gib, tensors)
began = time.perf_counter()
seconds = train(outlast.State(model=model, optimizer=optimizer))
links = Path(f"/proc/{psutil.Process().parent().ppid()}/fd").iterdir()  # The agent's.
held = sum(os.stat(link).st_blocks * 512 for link in links if "snapshot" in os.path.realpath(link))
if os.environ["RANK"] == "0":
    print(json.dumps({"seconds": seconds, "held_gib": held / 2**30}))
