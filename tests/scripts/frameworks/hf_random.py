"""A Trainer in which all that can be random is. Each argument is a training's options, as JSON."""

import json
import multiprocessing
import os
import random
import sys

import numpy as np
import torch
from hf_faults import TAG, Witness
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, set_seed

import kit
from outlast.integrations import HuggingFaceCallback


def row(number):
    noise = torch.rand(8) + random.random() + np.random.rand()
    return {"x": torch.arange(8.0).mul(number).sin() + noise / 10, "labels": number}


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return row(number)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(row, random.Random(self.epoch).sample(range(self.count), self.count))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        first = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.2)
        self.layers = torch.nn.Sequential(*first, torch.nn.Linear(32, 1))
        self.register_buffer("ballast", torch.zeros(int(os.environ.get("BALLAST", 1))))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels / 20).square().mean()}


class Noting(Trainer):
    def training_step(self, model, inputs, *rest):
        kit.note("rows", tag=TAG, step=self.state.global_step + 1, rows=inputs["labels"].tolist())
        return super().training_step(model, inputs, *rest)


def train(number, model, rows=20, stream=False, patience=None, **options):
    defaults = {
        "output_dir": f"out{TAG}{number or ''}",
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "use_cpu": not torch.cuda.is_available(),
        "ddp_find_unused_parameters": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    callbacks = [HuggingFaceCallback(), Witness(100 * number)]
    trainer = Noting(
        model,
        TrainingArguments(**defaults | options),
        train_dataset=(Stream if stream else Rows)(rows),
        eval_dataset=[row(each) for each in range(12)],
        compute_metrics=lambda _: {"age": abs(trainer.state.global_step - 3)},
        callbacks=callbacks + [EarlyStoppingCallback(patience)] * bool(patience),
    )
    trainer.train(os.environ.get("RESUME"))


multiprocessing.set_start_method("fork", force=True)  # Its loaders must not run this script again.
set_seed(0)
shared = Model()
for place, text in enumerate(sys.argv[1:]):
    train(place, shared, **json.loads(text))
