"""``lightning_faults`` with a ``ModelCheckpoint`` whose files are written in the background.

The write of step 2 is held back until a reader comes, that of step 4 until a rescue has begun, and
that of step 8 until its worker is killed. With ``FULL``, the first of them fails.
"""

import errno
import os

import lightning.pytorch as pl
import lightning_faults as job
import torch

import faults
import kit

FOLDER = f"logs{job.TAG}/files"


def hold_writes():
    from outlast.integrations.lightning import model_checkpoints
    from outlast.integrations.saving.capture import PendingFile

    files, write = model_checkpoints.ModelCheckpoints, PendingFile.write
    before_snapshot = files.before_snapshot

    def write_late(file):
        if file._path.endswith("-2-1"):
            kit.wait_for("reading")
            if os.environ.get("FULL"):
                raise OSError(errno.ENOSPC, "No space left on device")
        elif file._path.endswith("-4-1"):
            kit.wait_for("rescuing")
        elif file._path.endswith("-8-1") and kit.once("held"):
            kit.sleep_for_ever()
        write(file)

    def note_rescue(self):
        if kit.allowed("kill:1:forward:6"):
            kit.once("rescuing")
        before_snapshot(self)

    PendingFile.write, files.before_snapshot = write_late, note_rescue
    model_checkpoints.MIN_WEIGHT_BYTES = 0


def contents():
    saved = {name: torch.load(f"{FOLDER}/{name}") for name in os.listdir(FOLDER)}
    return {
        name: [each["global_step"], each["state_dict"]["last.weight"].tolist()]
        for name, each in saved.items()
    }


class Model(job.Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("ballast", torch.ones(2**18))

    def configure_callbacks(self):
        options = {"every_n_train_steps": 2, "save_top_k": 2, "save_last": "link"}
        return pl.callbacks.ModelCheckpoint(FOLDER, "{step}", "step", mode="max", **options)

    def on_train_batch_start(self, _, index):
        if job.TAG or index % 2 == 0:
            return
        if self.global_step == 3:
            if job.RANK == 1:
                kit.once("reading")
            kit.note("read", step=torch.load(f"{FOLDER}/last.ckpt")["global_step"])
        elif self.global_step == 6:
            faults._session().ask("committed")

    def on_fit_end(self):
        self.trainer.strategy.barrier()
        kit.note("files", tag=job.TAG, files=contents())


if not job.TAG:
    hold_writes()
job.main(48, 0, Model, max_epochs=2)
