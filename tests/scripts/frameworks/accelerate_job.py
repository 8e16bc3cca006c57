"""Hand-written loops on an Accelerator, with no line for Outlast: ``accelerate_job.py LOOP``."""

import math
import os
import random
import sys
from collections import defaultdict

import accelerate_layouts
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


def strike(where, step):
    """Faults at other places than the forward pass, such as ``FAULTS="kill:eval-4"``."""
    if not TAG:
        faults.at(f"{where}-{step}")


def loss_of(model, batch, step):
    loss = model(batch["x"]).square().mean()
    if not TAG:
        faults.at(step)
    kit.note("batch", tag=TAG, step=step, rows=batch["n"].tolist(), loss=loss.item())
    return loss


@torch.no_grad()
def evaluate(accelerator, model, loader, step):
    model.eval()
    strike("eval", step)
    while f"stop:eval-{step}" in os.environ.get("FAULTS", ""):  # Only a stop can end this one.
        model(torch.ones(2, 4))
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
        scores.append(evaluate(accelerator, model, held_out, done))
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
        scheduler.step(evaluate(accelerator, model, held_out, progress.steps))
    finish(model, averages=averages, rate=optimizer.param_groups[0]["lr"], best=scheduler.best)


def evaluating_within():
    """Rank 0 alone evaluates, within the epoch. The other waits in a barrier of the script's."""
    accelerator, model, optimizer, loader, held_out = prepare()
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95))
    step, total, scores = 0, 0.0, []
    optimizer.optimizer.register_step_post_hook(lambda *_: strike("update", step))
    if sys.argv[2:] == ["noisily"]:  # As an optimizer with stochastic rounding does.
        optimizer.optimizer.register_step_post_hook(lambda *_: torch.rand(1))
    for batch in loader:
        step += 1
        loss = loss_of(model, batch, step)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        total += loss.item() * batch["n"].sum().item()
        if step % 3 == 0:
            strike("eval", step)
            if accelerator.is_main_process:
                with torch.no_grad():
                    while f"stop:eval-{step}" in os.environ.get("FAULTS", ""):
                        model.module(torch.ones(2, 4))
                    scores.append(model.module(next(iter(held_out.base_dataloader))["x"]).sum())
            accelerator.wait_for_everyone()
    finish(model, total=total, scores=scores, rate=scheduler.get_last_lr())


def resizable():
    """As in the examples of transformers: its length and schedule come from its accumulation."""
    asked, stretches = int(sys.argv[2]), sys.argv[3:] == ["by workers"]
    accelerator, model, optimizer, loader, _ = prepare(gradient_accumulation_steps=asked)
    last = 2 * math.ceil(len(loader) / asked) if stretches else 8
    length = last * (accelerator.num_processes if stretches else 4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: max(1 - n / length, 0))
    scheduler, done = accelerator.prepare(schedule), 0
    while done < last:
        for batch in loader:
            with accelerator.accumulate(model):
                loss = loss_of(model, batch, done + 1)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                done += 1
                kit.note("rate", tag=TAG, step=done, rate=scheduler.get_last_lr()[0])


def sharded():
    """With FSDP or DeepSpeed."""
    plugin = accelerate_layouts.plugin(sys.argv[2])
    accelerator = Accelerator(gradient_accumulation_steps=2, **plugin)
    set_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = model, optimizer, DataLoader(Rows(), 2, shuffle=True), scheduler
    model, optimizer, loader, scheduler = accelerator.prepare(*parts)
    done = 0
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch, done + 1))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            done += accelerator.sync_gradients
    kit.note("end", tag=TAG, weights=model(torch.ones(1, 4)).tolist(), results=done)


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
