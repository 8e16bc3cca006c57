"""Trains until it is told to end, and meanwhile uses up memory or the disk.

    hoarder.py elastic|trainer|lightning memory|disk

Rank 0 hoards from step 20 until only a little is left, and lets go when it is told to.
"""

import os
import shutil
import sys
import time

import torch

import kit
from outlast.agent import memory

kind, resource = sys.argv[1:]
hoard, filler = [], f"{os.environ['LAB']}/disk/filler"
MIB = 2**20


def take_or_give():
    if kit.allowed("give back"):
        hoard.clear()
        if os.path.exists(filler):
            os.remove(filler)
    elif resource == "memory" and memory.available_bytes() > 70 * MIB:
        hoard.append(b"x" * (16 * MIB if memory.available_bytes() > 300 * MIB else MIB))
    elif resource == "disk" and shutil.disk_usage(os.path.dirname(filler)).free > 22 * MIB:
        if not hoard:
            with open(filler, "ab") as file:
                file.write(bytes(MIB // 4))
    else:
        hoard.append(b"")


class Model(torch.nn.Linear):
    steps = 0

    def forward(self, x):
        time.sleep(0.03)
        self.steps += 1
        if self.steps > 20 and os.environ["RANK"] == "0":
            take_or_give()
        return {"loss": super().forward(x).square().mean()}


model = Model(1024, 1024)  # With Adam, a checkpoint has 12 MiB.
rows = [{"x": torch.ones(1024)}] * 20_000

if kind == "elastic":
    import outlast

    @outlast.elastic
    def train(state):
        wrapped = outlast.ddp(state.model)
        while True:
            state.optimizer.zero_grad()
            wrapped(rows[0]["x"])["loss"].backward()
            state.optimizer.step()
            state.commit()

    train(outlast.State(model=model, optimizer=torch.optim.Adam(model.parameters())))

elif kind == "trainer":
    from transformers import Trainer, TrainingArguments

    options = {"per_device_train_batch_size": 1, "save_strategy": "no", "report_to": "none"}
    Trainer(model, TrainingArguments("out", use_cpu=True, **options), None, rows).train()

else:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch["x"])["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(devices=2, max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(rows))
