"""A 1M-parameter MLP that logs the end of each step: ``mlp.py plain|elastic FOLDER``.

A file ``width`` in the folder makes it wider.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

mode, folder = sys.argv[1:]
torch.manual_seed(0)
chosen = Path(folder, "width")
width = int(chosen.read_text()) if chosen.exists() else 1024
model = nn.Sequential(nn.Linear(512, width), nn.ReLU(), nn.Linear(width, 512))
optimizer = torch.optim.AdamW(model.parameters())
log = os.open(f"{folder}/steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def step(wrapped):
    x = torch.randn(32, 512)
    optimizer.zero_grad()
    nn.functional.mse_loss(wrapped(x), x).backward()
    optimizer.step()


def done():
    os.write(log, f"{time.time()} {dist.get_rank()} {os.getpid()}\n".encode())


if mode == "plain":
    if not dist.is_initialized():  # A trainer makes the group.
        dist.init_process_group("gloo")
    if os.path.exists(f"{folder}/saved.pt"):
        saved = torch.load(f"{folder}/saved.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    wrapped = nn.parallel.DistributedDataParallel(model)
    for number in range(10**9):
        step(wrapped)
        done()
        if number == 5 and dist.get_rank() == 0:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/new"
            )
            os.replace(f"{folder}/new", f"{folder}/saved.pt")
else:
    import outlast

    @outlast.elastic
    def train(state):
        wrapped = outlast.ddp(state.model)
        while True:
            step(wrapped)
            state.commit()
            done()

    train(outlast.State(model=model, optimizer=optimizer))
