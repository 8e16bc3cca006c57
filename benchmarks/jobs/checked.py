"""Rank 0 prints the CPU seconds of a step, and of Outlast's calls in it: ``checked.py MODEL``."""

import json
import statistics
import sys
import time

import torch
from torch import nn

import outlast

torch.manual_seed(0)
if sys.argv[1] == "mlp":
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    samples, steps = torch.randn(1024, 512), 500
else:
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(96, 4, 384, batch_first=True) for _ in range(12))
    )
    samples, steps = torch.randn(1024, 8, 96), 130
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
data = outlast.Data(samples, 64, epochs=None, steps=steps)
clock = time.thread_time


@outlast.elastic
def train(state):
    wrapped, marks, ours, committing = outlast.ddp(model), [], [], None
    optimizer.register_step_pre_hook(lambda *_: marks.append(clock()))  # It runs after Outlast's.
    for step in state.data:
        if committing is None:
            began = time.process_time()
        else:
            ours[-1] += clock() - committing
        optimizer.zero_grad()
        for x, weight in step.batches(wrapped):
            (weight * nn.functional.mse_loss(wrapped(x), x)).backward()
        stepping = clock()
        optimizer.step()
        ours.append(marks[-1] - stepping)
        scheduler.step()
        committing = clock()
        state.commit()
    if state.rank == 0:
        step_s = (time.process_time() - began) / steps
        print(json.dumps({"step_s": step_s, "ours_s": statistics.mean(ours[4:-1])}))


train(outlast.State(model=model, optimizer=optimizer, scheduler=scheduler, data=data))
