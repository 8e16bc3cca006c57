"""A large state and a step of fixed work, for the checkpoint benchmarks."""

import statistics
import time

import torch
from torch import nn

TENSORS, ROUNDS, IDLE_STEPS = 200, 5, 3
MATRIX = torch.randn(512, 512)


def build(gib, tensors=TENSORS):
    elements = max(int(gib * 2**30) // 4 // tensors, 1)
    model = nn.ParameterDict({f"p{i}": torch.empty(elements).uniform_() for i in range(tensors)})
    return model, torch.optim.SGD(model.parameters())


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def compute(gib):
    """Stands for a forward and backward pass. It uses one core, and leaves the other free."""
    for _ in range(int(120 * gib)):
        MATRIX @ MATRIX


def lost_to_a_save(step, is_saving, before_round):
    """What training loses to a save, over all the steps until it is durable.

    ``step(save)`` makes one step, and perhaps starts a save. Each round has its own baseline.
    """
    losses = []
    for _ in range(ROUNDS + 2):
        before_round()
        idle = statistics.median(timed(lambda: step(False)) for _ in range(IDLE_STEPS))
        times = [timed(lambda: step(True)), timed(lambda: step(False))]
        while is_saving():
            times.append(timed(lambda: step(False)))
        losses.append(sum(times) - idle * len(times))
    return statistics.median(losses[2:])  # The first two rounds fault the buffers in.
