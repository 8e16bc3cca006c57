"""Hand-written loops on an Accelerator, with no line for Outlast: ``accelerate_job.py LOOP``."""

import math
import os
import random
import sys
from collections import defaultdict

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import faults
import kit

TAG = os.environ.get("TAG", "")


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, n):
        noise = torch.rand(4) + random.random() + np.random.rand()
        return {"x": torch.arange(4.0).add(n).sin() + noise / 10, "n": n}


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total += value
        self.count += 1


class Progress:
    """It is registered, and the loop's condition reads it."""

    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def prepare(loader_processes=0, **options):
    project = ProjectConfiguration(f"out{TAG}", automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project, **options)
    set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader = DataLoader(Rows(), 2, shuffle=True, num_workers=loader_processes)
    return accelerator, *accelerator.prepare(model, optimizer, loader, DataLoader(Rows(), 8))


def loss_of(model, batch, step):
    loss = model(batch["x"]).square().mean()
    if not TAG:
        faults.at(step)
    kit.note("batch", tag=TAG, step=step, rows=batch["n"].tolist(), loss=loss.item())
    return loss


@torch.no_grad()
def evaluate(accelerator, model, loader):
    model.eval()
    return np.mean([accelerator.gather(model(batch["x"])).square().mean() for batch in loader])


def finish(model, **results):
    kit.note("end", tag=TAG, weights=faults.digest(model), results=repr(results))


def counted():
    """Accumulation, a counter with a break, an evaluation for each epoch, and its own saves."""
    accelerator, model, optimizer, loader, held_out = prepare(gradient_accumulation_steps=2)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95))
    done, best, history, bar = 0, math.inf, defaultdict(list), tqdm(total=10, disable=True)
    scores = history["score"]
    for epoch in range(5):
        model.train()
        total = 0
        for index, batch in enumerate(loader):
            with accelerator.accumulate(model):
                loss = loss_of(model, batch, done + 1)
                total += loss.detach() * index
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                done += 1
                bar.update()
            if done >= 10:
                break
        scores.append(evaluate(accelerator, model, held_out))
        history["epoch"].append(epoch)
        history["total"].append(total.item())
        best = min(best, scores[-1])
        model.module[2].p *= 0.5
        accelerator.save_state()
        if done >= 10:
            break
    saves = sorted(os.listdir(f"out{TAG}/checkpoints"))
    finish(model, epoch=epoch, best=best, history=dict(history), saves=saves, draw=torch.rand(()))


def in_functions():
    """A function for an epoch, an object for its average, a scheduler that is not prepared."""
    accelerator, model, optimizer, loader, held_out = prepare(loader_processes=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer.optimizer, "max", patience=0)
    averages, progress = [], Progress()
    accelerator.register_for_checkpointing(progress)

    def train_epoch(first_step):
        meter = Meter()
        model.train()
        for batch in tqdm(loader, disable=True):
            optimizer.zero_grad()
            loss = loss_of(model, batch, first_step + meter.count)
            accelerator.backward(loss)
            optimizer.step()
            meter.add(loss.item())
        averages.append(meter.total / meter.count)
        return meter.count

    while progress.steps < 24:
        progress.steps += train_epoch(progress.steps + 1)
        scheduler.step(evaluate(accelerator, model, held_out))
    finish(model, averages=averages, rate=optimizer.param_groups[0]["lr"], best=scheduler.best)


def twice():
    """Two trainings of four steps."""
    accelerator, model, optimizer, loader, _ = prepare()
    step = 0
    for batch in loader:
        step += 1
        accelerator.backward(loss_of(model, batch, step))
        optimizer.step()
        optimizer.zero_grad()
        if step == 4:
            break
    between = faults.digest(model)
    for later, batch in zip(range(step + 1, 9), loader, strict=False):
        accelerator.backward(-loss_of(model, batch, later))
        optimizer.step()
        optimizer.zero_grad()
    finish(model, between=between, last=later)


def resuming_by_itself():
    """It saves after each epoch, and loads the newest of those."""
    accelerator, model, optimizer, loader, _ = prepare()
    folder = f"out{TAG}/checkpoints"
    first = len(os.listdir(folder)) if os.path.isdir(folder) else 0
    if first:
        accelerator.load_state()
        accelerator.project_configuration.iteration = first
    for epoch in range(first, 2):
        for step, batch in enumerate(loader, epoch * len(loader) + 1):
            accelerator.backward(loss_of(model, batch, step))
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state()
        accelerator.wait_for_everyone()
    finish(model)


globals()[sys.argv[1]]()
