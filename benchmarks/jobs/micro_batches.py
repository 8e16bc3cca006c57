"""An MLP with several micro-batches in a step: ``micro_batches.py plain|invariant FOLDER``.

``FOLDER/options.json`` gives the ``width`` (1024 makes 1M parameters), the ``micro_batches`` of a
step and their ``samples``. It may name a ``slow`` rank, which takes three times as long.
"""

import contextlib
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

mode, folder = sys.argv[1:]
options = json.loads(Path(folder, "options.json").read_text())
width, micro_batches, samples = options["width"], options["micro_batches"], options["samples"]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, width), nn.ReLU(), nn.Linear(width, 512))
optimizer = torch.optim.AdamW(model.parameters())
dataset = torch.randn(8 * micro_batches * samples, 512)
log = os.open(f"{folder}/steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
is_slow = options.get("slow") == int(os.environ["RANK"])
own_s = []


def backward(wrapped, x, weight, *, syncs=False):
    """The slow rank sleeps first, so that DDP cannot hide that behind its all-reduce."""
    if is_slow and own_s:
        time.sleep(2 * sum(own_s[-8:]) / len(own_s[-8:]))
    began = time.perf_counter()
    loss = weight * nn.functional.mse_loss(wrapped(x), x)
    loss.backward()
    if is_slow and not syncs:
        own_s.append(time.perf_counter() - began)
    return loss


def done(step):
    rank, size = dist.get_rank(), dist.get_world_size()
    os.write(log, f"{time.time()} {rank} {os.getpid()} {step} {size}\n".encode())


def plain():
    dist.init_process_group("gloo")
    wrapped, own = (
        nn.parallel.DistributedDataParallel(model),
        micro_batches // dist.get_world_size(),
    )
    loader = DataLoader(dataset, samples, sampler=DistributedSampler(dataset))
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in itertools.count(1):
        optimizer.zero_grad()
        for left in reversed(range(own)):
            with wrapped.no_sync() if left else contextlib.nullcontext():
                backward(wrapped, next(batches), 1 / own, syncs=not left)
        optimizer.step()
        done(step)


def invariant():
    import outlast

    @outlast.elastic
    def train(state):
        wrapped = outlast.ddp(state.model)
        for step in state.data:
            optimizer.zero_grad()
            for x, weight in step.batches(wrapped):
                step.record(loss=backward(wrapped, x, weight))
            optimizer.step()
            state.commit()
            done(state.step)

    batch_size = micro_batches * samples
    data = outlast.Data(dataset, batch_size, micro_batch_size=samples, epochs=None, invariant=True)
    train(outlast.State(model=model, optimizer=optimizer, data=data))


{"plain": plain, "invariant": invariant}[mode]()
