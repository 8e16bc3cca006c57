"""``lightning_faults`` under the sharded ``STRATEGY``.

Lightning allows FSDP and DeepSpeed only on GPUs, so without one its checks are stepped around.
"""

import importlib
import os

import lightning.pytorch as pl
import lightning_faults as job
import torch
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

NAME, ON_CPU = os.environ["STRATEGY"], not torch.cuda.is_available()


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


class FSDP(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        wrapper = torch.distributed.fsdp.FullyShardedDataParallel
        return wrapper(model, device_id=self.root_device, use_orig_params=True)


class DeepSpeed(pl.strategies.DeepSpeedStrategy):
    @property
    def root_device(self):  # DeepSpeed needs an index.
        return torch.device("cpu", 0) if ON_CPU else super().root_device

    def setup_environment(self):
        if ON_CPU:
            # Compiling that takes minutes.
            importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
            self.accelerator.setup_device(self.root_device)
            self.set_world_ranks()
            self._init_deepspeed_distributed()
        else:
            super().setup_environment()


def strategy():
    if NAME in ("model parallel", "manual"):
        return pl.strategies.ModelParallelStrategy(job.WORKERS, tensor_parallel_size=1)
    if NAME == "fsdp":
        return FSDP(state_dict_type="sharded")
    if NAME.startswith("deepspeed"):
        return DeepSpeed(stage=int(NAME[-1]), allgather_bucket_size=1000, reduce_bucket_size=1000)
    return "ddp"


devices = int(os.environ["LOCAL_WORLD_SIZE"])
options = {"devices": devices, "num_nodes": job.WORKERS // devices, "max_epochs": 3}
if NAME == "manual":
    options["accumulate_grad_batches"] = 1
kind = Manual if NAME == "manual" else Model
job.main(int(os.environ.get("ROWS", 24)), 0, kind, strategy=strategy(), **options)
