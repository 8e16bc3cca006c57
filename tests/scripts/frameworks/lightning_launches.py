"""Launches one Lightning run again and again, each time a little changed, in one process."""

import base64
import errno
import io
import logging
import pathlib
import threading
import time
import warnings

import torch
from lightning_job import LightningCallback, make, pl
from torch.utils.data import DataLoader, TensorDataset

import faults
import kit
from outlast import UsageError
from outlast.integrations import run
from outlast.integrations.lightning import checkpoint_io

plugins = pl.plugins.io


class Model(pl.LightningModule):
    def __init__(self, rate=0.05, token="first", width=1, optimizer=torch.optim.Adam):
        super().__init__()
        self.save_hyperparameters("rate", "token")
        self.layer, self.make_optimizer, self.steps = torch.nn.Linear(4, width), optimizer, []

    def training_step(self, batch):
        self.steps.append(self.global_step + 1)
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), self.hparams.rate)


class Slow(plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, data := io.BytesIO())
        time.sleep(0.2)
        with open(path, "wb", buffering=0) as file:
            file.write(data.getvalue()[:999])
            time.sleep(0.2)
            kit.note("written_late")
            file.write(data.getvalue()[999:])


class Threaded(Slow):
    def save_checkpoint(self, *arguments, **options):
        threading.Thread(target=super().save_checkpoint, args=arguments).start()


class Encoded(plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, data := io.BytesIO())
        pathlib.Path(path).write_bytes(base64.b64encode(data.getvalue()))

    def load_checkpoint(self, path, **_):
        return read(path)


class Decoding(plugins.TorchCheckpointIO):
    load_checkpoint = Encoded.load_checkpoint


class Elsewhere(plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, "elsewhere.ckpt")


class Full(plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        raise OSError(errno.ENOSPC, "No space left on device")


def read(path):
    data = pathlib.Path(path).read_bytes()
    return torch.load(io.BytesIO(data if data.startswith(b"PK") else base64.b64decode(data)))


def save_and_look(self, step, metrics, retention, write, save=run.RunClient.save):
    def write_and_look(folder):
        write(folder)
        self.wait_for_files()
        kit.note("delivered", whole=read(f"{folder}/checkpoint.ckpt")["global_step"] == step)

    save(self, step, metrics, retention, write_and_look)


def launch(name, steps, plugin=None, model=None, scale=1, **options):
    faults.forget_trainings()
    model, error, rate = model or Model(), None, None
    callbacks = [LightningCallback(checkpoint_every=100)]
    options |= {"max_steps": steps, "plugins": plugin, "accumulate_grad_batches": 1}
    trainer = make(callbacks=callbacks, max_epochs=-1, **options)
    try:
        trainer.fit(model, DataLoader(TensorDataset(scale * torch.randn(40, 4)), 2))
        rate = trainer.optimizers[0].param_groups[0]["lr"]
    except (UsageError, OSError) as refusal:
        error = str(refusal)
    kit.note("launch", name=name, error=error, steps=model.steps, rate=rate)


warnings.simplefilter("ignore")
logging.disable(logging.INFO)
run.RunClient.save = save_and_look
launch("async", 3, plugins.AsyncCheckpointIO(Slow()))
launch("thread", 5, Threaded())
launch("encoded", 6, Encoded())
launch("decoded", 7, Decoding())
launch("again", 7, model=Model(token="second"))
launch("other data", 7, scale=2)
launch("other hparams", 7, model=Model(rate=0.5))
launch("shorter", 2)
launch("other model", 8, model=Model(width=2))
launch("other optimizer", 8, model=Model(optimizer=torch.optim.SGD))
launch("longer", 8, model=Model(rate=0.5, token="second"), gradient_clip_val=1)
checkpoint_io.PATIENCE_S = 0.1
launch("elsewhere", 9, Elsewhere())
launch("full disk", 9, plugins.AsyncCheckpointIO(Full()))
