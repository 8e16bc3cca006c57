"""``save_outlast.py GIB TENSORS RUN_DIR MEASURE...``, under ``outlast run``."""

import functools
import json
import os
import sys
import time
from pathlib import Path

import ballast
import psutil
import torch

import outlast

gib, tensors, run_dir, *modes = float(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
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
        ballast.let_the_disk_settle(gib)

    return ballast.lost_to_a_save(step, lambda: is_saving(state), before_round)


def exposed(state):
    def before():
        while state.step >= EVERY and is_saving(state):
            time.sleep(0.05)
        reach_a_save(state)
        ballast.let_the_disk_settle(gib)

    seconds = ballast.median_of(lambda: (state.commit(), state.optimizer.step()), before)
    while is_saving(state):
        time.sleep(0.05)
    return seconds


def bare_copy(state):
    """The peer of ``exposed``: the same tensors, in the same process, after the same pause."""
    pairs = [(tensor.clone(), tensor) for tensor in state.model.state_dict().values()]
    settle = functools.partial(ballast.let_the_disk_settle, gib)
    return ballast.median_of(lambda: [copy.copy_(tensor) for copy, tensor in pairs], settle)


def durable(state):
    settle = functools.partial(ballast.let_the_disk_settle, gib)
    return ballast.median_of(lambda: state.commit(checkpoint=True), settle)


@outlast.elastic
def train(state):
    measures = {"hidden": hidden, "exposed": exposed, "copy": bare_copy, "durable": durable}
    measures["once"] = lambda state: state.commit(checkpoint=True)
    measures["resume"] = lambda _: time.perf_counter() - began
    return {mode: measures[mode](state) for mode in modes}


torch.set_num_threads(1)
model, optimizer = ballast.build(gib, tensors)
began = time.perf_counter()
seconds = train(outlast.State(model=model, optimizer=optimizer))
links = Path(f"/proc/{psutil.Process().parent().ppid()}/fd").iterdir()  # The agent's.
buffers = [link.stat() for link in links if "snapshot" in str(link.resolve())]
held = sum({buffer.st_ino: buffer.st_blocks * 512 for buffer in buffers}.values())
if os.environ["RANK"] == "0":
    print(json.dumps(seconds | {"held_gib": held / 2**30}))
