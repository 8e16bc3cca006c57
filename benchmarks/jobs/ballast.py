"""A large state and a step of fixed work, for the checkpoint benchmarks."""

import os
import statistics
import time

import torch
from torch import nn

TENSORS, ROUNDS, IDLE_STEPS = 200, 5, 2
WARM_UP = 2  # Rounds in which buffers are faulted in.
MATRIX = torch.randn(512, 512)


def build(gib, tensors=TENSORS):
    elements = max(int(gib * 2**30) // 4 // tensors, 1)
    model = nn.ParameterDict({f"p{i}": torch.full([elements], i + 0.5) for i in range(tensors)})
    return model, torch.optim.SGD(model.parameters())


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def compute(gib):
    """Stands for a forward and backward pass. It uses one core, and leaves the other free."""
    for _ in range(int(60 * gib)):
        MATRIX @ MATRIX


def lost_to_a_save(step, is_saving, before_round):
    """What training loses to a save, over all the steps until it is durable.

    ``step(save)`` makes one step, and perhaps starts a save.
    """
    lost = []
    for _ in range(WARM_UP + ROUNDS):
        before_round()
        before = [timed(lambda: step(False)) for _ in range(IDLE_STEPS)][-1]
        times = [timed(lambda: step(True)), timed(lambda: step(False))]
        while is_saving():
            times.append(timed(lambda: step(False)))
        # The machine's speed drifts, so each round has its own idle steps, one on either side.
        lost.append(sum(times) - len(times) * (before + timed(lambda: step(False))) / 2)
    return statistics.median(lost[WARM_UP:])


def median_of(call, before=lambda: None):
    times = []
    for _ in range(WARM_UP + ROUNDS):
        before()
        times.append(timed(call))
    return statistics.median(times[WARM_UP:])


def let_the_disk_settle(gib):
    """After a deletion, which is no part of the next save."""
    os.sync()
    time.sleep(0.3 * gib)
