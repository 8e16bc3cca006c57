"""Rank 0 prints the CPU seconds of a step and of its guard: ``guarded.py MODEL [spike]``.

Two launches of one job differ by more than the guard costs, so its calls are timed instead.
"""

import functools
import json
import sys
import time

import torch
from torch import nn

import outlast
from outlast.worker.guard import evidence, gradients, step_guard

TIMED = {
    step_guard.StepGuard: ("judge", "before_commit", "on_commit", "after_commit", "end_step"),
    gradients.GradientCheck: ("_before_step", "_after_step", "_on_clip"),
    evidence.Evidence: ("_measure",),
}
WARM_STEPS = 5
spent_s = 0.0


def timed(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        global spent_s
        began = time.thread_time()
        result = function(*args, **kwargs)
        spent_s += time.thread_time() - began
        return result

    return call


for owner, names in TIMED.items():
    for name in names:
        setattr(owner, name, timed(getattr(owner, name)))

torch.manual_seed(0)
if sys.argv[1] == "mlp":
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    samples, steps = torch.randn(1024, 512), 300
else:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))
    model, samples, steps = nn.Sequential(*layers), torch.randn(1024, 16, 128), 60
optimizer = torch.optim.AdamW(model.parameters())
data = outlast.Data(samples, 64, epochs=None, steps=steps)


@outlast.elastic(guard=outlast.Guard(spike=100 if "spike" in sys.argv else None))
def train(state):
    wrapped = outlast.ddp(model)
    for step in state.data:
        if state.step == WARM_STEPS:
            began, before_s = time.process_time(), spent_s
        optimizer.zero_grad()
        for x, weight in step.batches(wrapped):
            (weight * nn.functional.mse_loss(wrapped(x), x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        state.commit()
    if state.rank == 0:
        times = {"step_s": time.process_time() - began, "guard_s": spent_s - before_s}
        print(json.dumps({name: each / (steps - WARM_STEPS) for name, each in times.items()}))


train(outlast.State(model=model, optimizer=optimizer, data=data))
