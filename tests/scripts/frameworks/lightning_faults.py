"""A Lightning script as people write them, with faults from ``STRIKES="kill:1:forward:5 ..."``.

Each has its kind, the rank, the place and the step. Without ``CALLBACK`` nothing of Outlast's runs.
"""

import csv
import glob
import os
import random
import threading

import lightning.pytorch as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset

import faults
import kit

TAG, RANK = os.environ.get("TAG", ""), int(os.environ.get("RANK", 0))
WORKERS = int(os.environ.get("WORLD_SIZE", 1))


def strike(place, step):
    for planned in os.environ.get("STRIKES", "").split():
        kind, rank, *where = planned.split(":")
        if where != [place, str(step)]:
            continue
        if kind == "stop":
            os.environ["FAULTS"] = f"stop:{step}"
            faults.at(step)
        elif int(rank) == RANK and kit.once(planned):
            if kind == "kill":
                kit.die(watched=faults._session().channel.is_training)
            kit.note("fault", node=os.environ.get("NODE"))
            if kind == "raise":
                raise RuntimeError("a planted bug")
            threading.Event().wait()


class Rows(Dataset):
    def __init__(self, count, noise):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        row = torch.arange(4.0).add(index).sin()
        return index, row + self.noise * random.random() * torch.randn(4) if self.noise else row


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.last = torch.nn.Linear(9, 1)  # So that DDP lays its buckets out anew.
        layers = torch.nn.Linear(4, 9), torch.nn.BatchNorm1d(9), torch.nn.Dropout(0.3)
        self.rows = torchmetrics.SumMetric()
        self.layers, self.error = torch.nn.Sequential(*layers), torchmetrics.MeanAbsoluteError()

    def training_step(self, batch):
        strike("forward", self.global_step + 1)
        output = self.last(self.layers(batch[1]))
        loss = output.sub(1).square().mean()
        self.error(output.detach(), torch.ones_like(output))
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.rows.update(batch[0].sum())
        self.log("rows", self.rows, on_step=False, on_epoch=True)
        self.log("row", batch[0].float().mean(), on_epoch=True, sync_dist=True, batch_size=2)
        step, rows = self.global_step + 1, batch[0].tolist()
        kit.note("batch", tag=TAG, step=step, epoch=self.current_epoch, rows=rows, loss=loss.item())
        return loss

    def validation_step(self, batch, index):
        if index == 1:
            strike("validation", self.global_step)
        kit.note("validating", tag=TAG, step=self.global_step, index=index)
        score = self.last(self.layers(batch[1])).mean().div(100) + abs(self.current_epoch - 1)
        self.log("score", score, batch_size=2)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            kit.note("validated", tag=TAG, step=self.global_step)

    def on_train_epoch_end(self):
        strike("epoch_end", self.global_step)
        kit.note("epoch_ended", tag=TAG, step=self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main(rows=12 * WORKERS, processes=1, kind=Model, **options):
    """By default an epoch is 3 steps, the second epoch is the best, and the fourth the last."""
    pl.seed_everything(0, verbose=False)
    best = pl.callbacks.ModelCheckpoint(monitor="score")
    callbacks = [best, pl.callbacks.EarlyStopping("score", patience=2)]
    if not TAG:
        from outlast.integrations import LightningCallback

        callbacks.append(LightningCallback())
    loggers = [pl.loggers.CSVLogger(f"logs{TAG}", "csv", version=0)]
    if os.environ.get("TENSORBOARD"):
        loggers.insert(0, pl.loggers.TensorBoardLogger(f"logs{TAG}", "board"))
    defaults = {
        "accelerator": "gpu" if torch.cuda.is_available() else "cpu",
        "devices": WORKERS,
        "max_epochs": 9,
        "accumulate_grad_batches": 2,
        "log_every_n_steps": 1,
        "enable_model_summary": False,
    }
    trainer, model = pl.Trainer(callbacks=callbacks, logger=loggers, **defaults | options), kind()
    training = DataLoader(Rows(rows, 0.1), 2, shuffle=True, num_workers=processes)
    trainer.fit(model, training, DataLoader(Rows(12 * WORKERS, 0), 2))
    if RANK == 0:
        with open(f"logs{TAG}/csv/version_0/metrics.csv") as file:
            logged = list(csv.DictReader(file))
        files = glob.glob("**/*.ckpt", root_dir=f"logs{TAG}", recursive=True)
        weights = model.state_dict().values() if kind is Model else []  # Others may be sharded.
        kit.note(
            "done",
            tag=TAG,
            result={
                "weights": [each.tolist() for each in weights],
                "logged": logged,
                "files": files,
                "best": os.path.relpath(trainer.checkpoint_callback.best_model_path, f"logs{TAG}"),
                "rate": trainer.optimizers[0].param_groups[0]["lr"],
            },
        )


if __name__ == "__main__":
    main()
