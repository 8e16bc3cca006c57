"""A small Lightning model, whose result shows any change of batch, dropout or learning rate."""

import importlib
import os

import torch
from torch.utils.data import DataLoader, Dataset

import faults
import kit
from outlast.integrations import LightningCallback
from outlast.worker.heartbeat import progress

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))
TAG = os.environ.get("TAG", "")


class Rows(Dataset):
    def __init__(self, count, noise=0.1):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index, torch.arange(4.0).add(index).sin() + self.noise * torch.randn(4)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        loss = self.layers(batch[1]).sub(1).square().mean()
        self.log("loss", loss)
        self.saw(step=self.global_step + 1, rows=batch[0].tolist(), loss=loss.item())
        return loss

    def saw(self, **fields):
        kit.note("batch", tag=TAG, **fields)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop |= faults.at(self.global_step)  # As a script's own handler would.

    def validation_step(self, batch):
        self.log("age", float(self.global_step), sync_dist=True, batch_size=1)

    def on_validation_start(self):
        self.beats = progress.beats

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validated(step=self.global_step, beats=progress.beats - self.beats)

    def validated(self, **fields):
        kit.note("validated", tag=TAG, **fields)

    def configure_optimizers(self):
        optimizer, schedules = torch.optim.Adam(self.parameters(), 0.05), torch.optim.lr_scheduler
        plateau = schedules.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.99)
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedules.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss"},
        ]


def make(**options):
    pl.seed_everything(0, verbose=False)
    defaults = {
        "accelerator": "gpu" if torch.cuda.is_available() else "cpu",
        "devices": int(os.environ.get("WORLD_SIZE", 1)),
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "log_every_n_steps": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return pl.Trainer(**defaults | options)


def main(**options):
    """On two workers, an epoch is 5 batches and 3 steps."""
    best = pl.callbacks.ModelCheckpoint(f"best{TAG}", monitor="age")
    callbacks = [LightningCallback(checkpoint_every=os.environ.get("EVERY", "5m")), best]
    trainer = make(callbacks=callbacks, enable_checkpointing=True, **options)
    model = Model()
    trainer.fit(model, DataLoader(Rows(20), 2, shuffle=True), DataLoader(Rows(8), 2))
    kit.note("done", tag=TAG, weights=faults.digest(model), best=best.best_model_path)


if __name__ == "__main__":
    main(enable_progress_bar=True)
