"""Resumes from every checkpoint of many kinds of ``fit``, in one process, against a fake run."""

import logging
import os
import tempfile
import warnings

import torch
from lightning_job import LightningCallback, Model, Rows, make, pl
from torch.utils import data

import faults
import kit
from outlast.integrations import run


class FakeRun:
    """Stands in for the run: it keeps every checkpoint, and resumes from ``chosen``."""

    rank, world_size, checkpoint_every, chosen, saved = 0, 1, None, None, []

    def __init__(self, *_):
        self.mark_trained = self.close = self.drop_download = self.log = lambda *_: None
        self.should_stop = self.is_stopping = lambda: False
        self.explain_early_stop = lambda step: kit.note("passed_over", step=step)
        self.warn = lambda text: kit.note("warned", text=text)
        self.broadcast = self.locate = lambda value: value
        self.gather = lambda value: [value]
        self.latest = lambda: FakeRun.chosen
        self.fetch = lambda folder, _: folder

    def save(self, step, metrics, retention, write):
        write(folder := tempfile.mkdtemp(dir=os.environ["LAB"]))
        FakeRun.saved.append((folder, len(Recording.history)))
        kit.note("saved", step=step, age=float(metrics.get("age", step)))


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


def fit(kind, loader, options, callbacks):
    Recording.history, FakeRun.saved, options = [], [], {"max_epochs": 2} | options()
    own = f"own/step={options.pop('own')}.ckpt" if "own" in options else None
    trainer = make(callbacks=[*callbacks, *options.pop("more", [])], **options)
    model = kind()
    model.train_dataloader = loader
    trainer.fit(model, val_dataloaders=data.DataLoader(Rows(2), 2), ckpt_path=own)
    return [*Recording.history, faults.digest(model)]


warnings.simplefilter("ignore")
logging.disable(logging.INFO)
torch.set_num_threads(1)
run.RunClient, run.is_attached = FakeRun, lambda: True
each = pl.callbacks.ModelCheckpoint("own", "{step}", save_top_k=-1, every_n_train_steps=1)
fit(NoPlateau, shuffled, lambda: {"enable_checkpointing": True}, [each])
for name, case in CASES.items():
    FakeRun.chosen = None
    plain = fit(*case, [])
    kit.note("fit", case=name, got=fit(*case, [LightningCallback(checkpoint_every=1)]), want=plain)
    for folder, told in FakeRun.saved:
        FakeRun.chosen = folder
        got = fit(*case, [LightningCallback(checkpoint_every=1)])
        kit.note("resumed", case=name, got=got, want=plain[told:], told=told)
FakeRun.chosen = folder  # The early stop's last.
again = fit(*CASES["early stop"], [LightningCallback(resume_after_early_stop=True)])
kit.note("trained_on", steps=[line["step"] for line in again[:-1] if "step" in line])
