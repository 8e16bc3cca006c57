"""``lightning_faults`` under the sharded ``STRATEGY``."""

import os

import lightning_faults as job
import torch
from lightning_layouts import strategy
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

NAME = os.environ["STRATEGY"]


class Model(job.Model):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["eps"] *= 100  # A resume must not do it twice.

    def configure_model(self):
        if NAME in ("model parallel", "manual"):
            mesh = self.device_mesh["data_parallel"]
            if job.WORKERS == 4:  # Two replicas of each shard.
                mesh = init_device_mesh(mesh.device_type, (2, 2), mesh_dim_names=("copy", "shard"))
            fully_shard(self.layers, mesh=mesh)
            fully_shard(self.last, mesh=mesh)

    def configure_optimizers(self):
        if NAME == "zero optimizer":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.05)
        return super().configure_optimizers()


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch))
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


devices = int(os.environ["LOCAL_WORLD_SIZE"])
options = {"devices": devices, "num_nodes": job.WORKERS // devices, "max_epochs": 3}
if NAME == "manual":
    options["accumulate_grad_batches"] = 1
kind = Manual if NAME == "manual" else Model
job.main(int(os.environ.get("ROWS", 24)), 0, kind, strategy=strategy(NAME, job.WORKERS), **options)
