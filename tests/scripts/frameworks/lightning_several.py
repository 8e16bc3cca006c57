"""A search for the learning rate and then three folds, with stand-ins for W&B and MLflow."""

import csv
import glob
import sys
import types
import uuid

import lightning.pytorch as pl
import torch
from lightning_faults import TAG, Rows, strike
from torch.utils.data import DataLoader

import faults
import kit


def module(name, **fields):
    sys.modules[name] = made = types.ModuleType(name)
    vars(made).update(fields)


def anything(*_, **__):
    return None


class Run:
    def __init__(self, id=None, **_):
        self.id, self.log, self.config = id or uuid.uuid4().hex, anything, self
        kit.note("tracked", tag=TAG, service="wandb", id=self.id, resumed=id is not None)

    update = anything


class Client:
    log_batch = set_terminated = __init__ = get_experiment_by_name = anything

    def create_experiment(self, **_):
        return "0"

    def create_run(self, **_):
        run_id = uuid.uuid4().hex
        kit.note("tracked", tag=TAG, service="mlflow", id=run_id)
        return self.get_run(run_id)

    def get_run(self, run_id):
        return types.SimpleNamespace(info=types.SimpleNamespace(run_id=run_id, experiment_id="0"))


module("wandb", run=None, init=Run)
module("wandb.sdk.lib", RunDisabled=Client)
module("wandb.wandb_run", Run=Run)
module("mlflow", set_tracking_uri=anything)
module("mlflow.tracking", MlflowClient=Client)
module("mlflow.entities", Metric=anything, Param=anything)
pl.loggers.wandb._WANDB_AVAILABLE = pl.loggers.mlflow._MLFLOW_AVAILABLE = True
pl.loggers.mlflow._get_resolve_tags = lambda: anything


class Model(pl.LightningModule):
    def __init__(self, fold, lr):
        super().__init__()
        self.fold, self.lr = fold, lr
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        if self.trainer.max_steps == 4:  # The Tuner changes it.
            if self.fold == 1:
                strike("forward", self.global_step + 1)
            kit.note("trained", tag=TAG, fold=self.fold, step=self.global_step + 1)
        self.log("loss", loss := self.layers(batch[1]).sub(1).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def callbacks():
    if TAG:
        return []
    from outlast.integrations import LightningCallback

    return [LightningCallback()]


pl.seed_everything(0, verbose=False)
folds, rate = [], 0.1
for fold in range(3):
    loggers = [
        pl.loggers.CSVLogger(f"logs{TAG}"),
        pl.loggers.WandbLogger(),
        pl.loggers.MLFlowLogger(),
    ]
    options = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = pl.Trainer(max_steps=4, devices=1, logger=loggers, callbacks=callbacks(), **options)
    model, loader = Model(fold, rate), DataLoader(Rows(6, 0.1), 2, shuffle=True)
    if fold == 0:
        pl.tuner.Tuner(trainer).lr_find(model, loader, num_training=20)
        rate = model.lr
    trainer.fit(model, loader)
    folds.append([rate, faults.digest(model), trainer.callback_metrics["loss"].item()])
for path in sorted(glob.glob(f"logs{TAG}/*/*/metrics.csv")):
    with open(path) as file:
        folds.append(list(csv.DictReader(file)))
kit.note("done", tag=TAG, result=folds)
