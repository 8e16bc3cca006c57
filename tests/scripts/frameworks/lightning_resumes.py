"""Resumes from every checkpoint and every commit of many kinds of ``fit``, in one process.

The run is a fake. The arguments choose among the cases.
"""

import contextlib
import copy
import csv
import glob
import logging
import os
import pickle
import random
import shutil
import sys
import tempfile
import types
import warnings

import numpy as np
import torch
import torchmetrics
from lightning_job import LightningCallback, Model, Rows, make, pl
from torch.utils import data

import faults
import kit
from outlast.integrations import recovery, run, trainings
from outlast.integrations.lightning import fit as fit_module
from outlast.integrations.lightning import logs
from outlast.integrations.recovery.restoring import Contents
from outlast.integrations.saving.writer import BackgroundWriter
from outlast.worker import link
from outlast.worker.snapshot.unpickling import trusting


class FakeRun:
    """Stands in for the run: it keeps every checkpoint, and resumes from ``chosen``."""

    rank, world_size, training, checkpoint_every, chosen, saved = 0, 1, 0, None, None, []

    def __init__(self, *_):
        self.mark_trained = self.close = self.drop_download = self.log = self.find = lambda *_: None
        self.should_stop = self.is_stopping = self.is_pending = lambda *_: False
        self.watch_for_hangs = lambda _: None
        self.explain_early_stop = lambda step: kit.note("passed_over", step=step)
        self.warn = lambda text: kit.note("warned", text=text)
        self.broadcast = self.locate = lambda value: value
        self.gather = lambda value: [value]
        self.fetch = lambda entry, _: entry.folder
        self.saving = lambda *_, **__: contextlib.nullcontext()
        self.writer, self.destination = BackgroundWriter(), str
        self.place = trainings.Place([], ".", 0)

    def latest(self):
        return None if isinstance(self.chosen, recovery.Restored) else self.chosen

    def save(self, step, metrics, retention, write):
        write(folder := tempfile.mkdtemp(dir=os.environ["LAB"]))
        keep(types.SimpleNamespace(folder=folder, step=step), len(Recording.history))
        kit.note("saved", step=step, age=float(metrics.get("age", step)))


class FakeRecovery:
    """Builds each commit as late as it may, when the training has gone furthest past it."""

    def __init__(self, _):
        self.guard, self.last, self.told = contextlib.nullcontext, None, {}

    def restore(self):
        return FakeRun.chosen if isinstance(FakeRun.chosen, recovery.Restored) else None

    def before_update(self, own):
        self.build_last()
        self.own = {key: pickle.dumps(value) for key, value in own.items()}

    def withdraw(self):
        self.build_last()

    def highest(self, level):
        return level

    def is_snapshot_due(self, step):
        return False

    def commit(self, step, build, copied, is_last):
        told = self.told.setdefault(build.args[0], len(Recording.history))  # It may come twice.
        self.last = step, build, self.own, told
        FakeRecovery.newest = self

    def build_last(self):
        if self.last and FakeRun.chosen is None:
            step, build, own, told = self.last
            try:
                shared = pickle.loads(pickle.dumps(build()))
                keep(recovery.Restored(Contents(step, shared, [own]), None, trusting), told)
            except RuntimeError:
                kit.note("refused", case=name, step=step)
        self.last = None


def keep(state, told):
    """Also keeps the logs and the ModelCheckpoint's files as they are now."""
    if FakeRun.chosen is None:
        shutil.copytree("logs", files := f"{tempfile.mkdtemp(dir=os.environ['LAB'])}/logs")
        FakeRun.saved.append((state, told, files))


class Recording(Model):
    history = []

    def saw(self, **fields):
        self.history.append(fields | {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]})

    def validated(self, step, beats):
        self.history.append({"validated": step})


class Manual(Recording):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch))
        if index % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Adversarial(Manual):
    """Two updates in each batch, with a forward pass between them."""

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(Recording.training_step(self, batch))
            optimizer.step()
        self.log("after", torch.rand(()), on_epoch=True, batch_size=1)

    def configure_optimizers(self):
        return [torch.optim.Adam([each], 0.05) for each in self.parameters()]


class Quiet(Recording):
    """It has no hook between an update and the batch's end."""

    on_train_batch_end = pl.LightningModule.on_train_batch_end

    def __init__(self):
        super().__init__()
        self.layers.insert(0, torch.nn.BatchNorm1d(4))
        self.error, self.seen = torchmetrics.MeanAbsoluteError(), 0

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.seen += 1
        self.error(loss.detach(), torch.tensor(float(self.seen)))
        self.log("error", self.error, on_epoch=True)
        self.log("mean", loss, on_epoch=True, batch_size=2)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint.pop("seen")


class Staged(Recording):
    """Its hooks set what no checkpoint holds, change what one does, and draw random numbers."""

    def on_train_epoch_start(self):
        self.layers[0].p = 0.1 + 0.4 * torch.rand(()).item()
        self.layers[1].bias.data += 0.1
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def on_train_epoch_end(self):
        self.layers[1].weight.data *= 0.9


class Restless(Recording):
    """After some updates it draws, after others it adds to a sum, and after others to a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(()))

    def training_step(self, batch):
        return super().training_step([batch[0], batch[1] + self.shift])

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            torch.rand(())
        elif self.global_step == 3:
            self.log("late", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        elif self.global_step == 4:
            self.shift += 1


class Distilling(Recording):
    """A teacher follows the weights before each forward pass, and a hook looks at the data."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)

    def training_step(self, batch):
        for own, other in zip(self.teacher.parameters(), self.layers.parameters(), strict=True):
            own.data.lerp_(other.data, 0.5)
        return super().training_step(batch) + (self.layers(batch[1]) - self.teacher(batch[1])).sum()

    def on_validation_epoch_end(self):
        next(iter(self.trainer.train_dataloader or [0]))  # There is none in the sanity check.


class Averaging(pl.Callback):
    """Validates a running average of the weights in their place."""

    def on_fit_start(self, trainer, model):
        self.weights = getattr(self, "weights", None) or copy.deepcopy(list(model.parameters()))

    def on_train_batch_end(self, trainer, model, *_):
        for average, weight in zip(self.weights, model.parameters(), strict=True):
            if not trainer.fit_loop._should_accumulate():
                average.data.lerp_(weight.data, 0.3)

    def on_validation_start(self, trainer, model):
        for average, weight in zip(self.weights, model.parameters(), strict=True):
            average.data, weight.data = weight.data, average.data

    def on_validation_end(self, trainer, model):
        Recording.history.append({"average": faults.digest(model)})
        self.on_validation_start(trainer, model)

    def state_dict(self):
        return {"weights": [each.detach() for each in self.weights]}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class Thawing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.layers[1])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.layers[1], optimizer)


class Headed(Recording):
    def __init__(self):
        super().__init__()
        self.layers.append(torch.nn.Linear(1, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers[2].parameters(), 0.05)


class Augmented(Rows):
    def __init__(self, count):
        super().__init__(count)
        self.transforms = [types.SimpleNamespace(rng=np.random.default_rng(1))]

    def __getitem__(self, index):
        index, row = super().__getitem__(index)
        return index, row + 0.1 * (
            random.random() + np.random.rand() + self.transforms[0].rng.random()
        )


class NoPlateau(Recording):
    """Lightning by itself skips that scheduler in the epoch that a ``ckpt_path`` resumes."""

    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[:-1]


class Paired(Recording):
    def training_step(self, batch):
        return super().training_step([torch.cat(parts) for parts in zip(*batch, strict=True)])


class Stream(data.IterableDataset):
    def __iter__(self):
        return (Rows(10, noise=0)[index] for index in torch.randperm(10).tolist())


class Cursor:
    """It has a state and no length, so Lightning fetches ahead."""

    at = 0

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield data.default_collate([Rows(5)[self.at]])
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Counting(Rows):
    def __getitem__(self, index):
        Recording.history.append({"loaded": index})
        return super().__getitem__(index)


def shuffled(count=10, noise=0.1, **options):
    return data.DataLoader(Rows(count, noise), 2, shuffle=True, **options)


def weighted():
    sampler = data.WeightedRandomSampler([1] * 10, 10, generator=torch.Generator().manual_seed(1))
    return data.DataLoader(Rows(10), 2, sampler=sampler)


def saving(callback):
    return {"more": [callback], "enable_checkpointing": True}


CASES = {
    "shuffled": (Recording, shuffled, dict),
    "nothing is loaded twice": (Recording, lambda: data.DataLoader(Counting(10), 2, True), dict),
    "own generator": (Recording, weighted, dict),
    "max_steps": (Recording, shuffled, lambda: {"max_steps": 5, "max_epochs": -1}),
    "validation in the epoch": (Recording, shuffled, lambda: {"val_check_interval": 2}),
    "validation across epochs": (
        Recording,
        shuffled,
        lambda: {"val_check_interval": 3, "check_val_every_n_epoch": None},
    ),
    "reloaded": (Recording, shuffled, lambda: {"reload_dataloaders_every_n_epochs": 1}),
    "persistent processes": (
        Recording,
        lambda: shuffled(noise=0, num_workers=1, persistent_workers=True),
        dict,
    ),
    "augmenting": (Recording, lambda: data.DataLoader(Augmented(10), 2, True), dict),
    "augmenting processes": (
        Recording,
        lambda: data.DataLoader(Augmented(14), 2, True, num_workers=3),
        dict,
    ),
    "augmenting persistent processes": (
        Recording,
        lambda: data.DataLoader(Augmented(20), 2, True, num_workers=2, persistent_workers=True),
        lambda: {"limit_train_batches": 3, "max_epochs": 3, "processes": 1},
    ),
    "running values": (
        Quiet,
        shuffled,
        lambda: {"val_check_interval": 3, "max_time": "1:00:00:00"},
    ),
    "own files": (
        Quiet,
        shuffled,
        lambda: saving(pl.callbacks.ModelCheckpoint(monitor="mean", every_n_train_steps=1)),
    ),
    "best of the epochs": (
        Quiet,
        shuffled,
        lambda: saving(pl.callbacks.ModelCheckpoint(monitor="worst", save_last=True)),
    ),
    "hooks around epochs": (Staged, shuffled, dict),
    "hooks after updates": (Restless, shuffled, dict),
    "swapped weights": (Recording, shuffled, lambda: {"more": [Averaging()]}),
    "momentum encoder": (
        Distilling,
        lambda: shuffled(num_workers=1),
        lambda: {"val_check_interval": 2},
    ),
    "fine-tuning": (Headed, shuffled, lambda: {"more": [Thawing()], "max_epochs": 3}),
    "changing accumulation": (
        Recording,
        shuffled,
        lambda: {
            "accumulate_grad_batches": 1,
            "more": [pl.callbacks.GradientAccumulationScheduler({0: 3, 1: 2})],
        },
    ),
    "two optimizers": (Adversarial, shuffled, lambda: {"accumulate_grad_batches": 1}),
    "stream": (Recording, lambda: data.DataLoader(Stream(), 2), dict),
    "stateful": (Recording, Cursor, dict),
    "two loaders": (Paired, lambda: [shuffled(), shuffled(4)], dict),
    "manual": (Manual, shuffled, lambda: {"accumulate_grad_batches": 1}),
    "own checkpoint": (NoPlateau, shuffled, lambda: {"own": 1}),
    "own checkpoint of a later epoch": (
        NoPlateau,
        lambda: shuffled(noise=0, num_workers=1, persistent_workers=True),
        lambda: {"own": 4, "max_epochs": 3, "val_check_interval": 2},
    ),
    "early stop": (
        Recording,
        shuffled,
        lambda: {"max_epochs": 9, "more": [pl.callbacks.EarlyStopping("age", patience=1)]},
    ),
}


def fit(kind, loader, options, callbacks, files=None):
    """Returns what happened, and then the weights, the log and the ModelCheckpoint's files."""
    shutil.rmtree("logs", ignore_errors=True)
    shutil.copytree(files, "logs") if files else os.mkdir("logs")
    logs._counts.clear()
    Recording.history, options = [], {"max_epochs": 2} | options()
    own = f"own/step={options.pop('own')}.ckpt" if "own" in options else None
    processes = options.pop("processes", 0)
    validation = data.DataLoader(
        Rows(2), 2, num_workers=processes, persistent_workers=processes > 0
    )
    callbacks = [*callbacks, *options.pop("more", [])]
    trainer = make(callbacks=callbacks, logger=pl.loggers.CSVLogger("logs"), **options)
    model = kind()
    model.train_dataloader = loader
    trainer.fit(model, val_dataloaders=validation, ckpt_path=own)
    with open("logs/lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    files = sorted(glob.glob("logs/**/*.ckpt", recursive=True))
    return [*Recording.history, [faults.digest(model), torch.rand(()).item(), files, rows]]


warnings.simplefilter("ignore")
logging.disable(logging.INFO)
torch.set_num_threads(1)
run.RunClient, run.is_attached, fit_module.Recovery = FakeRun, lambda: True, FakeRecovery
link.attach = lambda: types.SimpleNamespace(run_dir=os.path.abspath("logs"))
each = pl.callbacks.ModelCheckpoint("own", "{step}", save_top_k=-1, every_n_train_steps=1)
fit(NoPlateau, shuffled, lambda: saving(each), [])
for name in sys.argv[1:] or CASES:
    case, FakeRun.chosen, FakeRun.saved = CASES[name], None, []
    plain = fit(*case, [])
    got = fit(*case, [LightningCallback(checkpoint_every=1)])
    FakeRecovery.newest.build_last()
    for state, told, files in FakeRun.saved:
        FakeRun.chosen = state
        stage = state.shared["stage"]["unfinished"] if hasattr(state, "shared") else "checkpoint"
        again = fit(*case, [LightningCallback(checkpoint_every=100)], files)
        kit.note("resumed", case=name, got=again, want=plain[told:], told=[state.step, stage])
    kit.note("fit", case=name, got=got, want=plain)
if name == "early stop":
    FakeRun.chosen, _, files = [each for each in FakeRun.saved if hasattr(each[0], "folder")][-1]
    again = fit(*case, [LightningCallback(resume_after_early_stop=True)], files)
    kit.note("trained_on", steps=[line["step"] for line in again[:-1] if "step" in line])
