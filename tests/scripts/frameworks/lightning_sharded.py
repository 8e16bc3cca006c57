"""``lightning_faults`` under the sharded ``STRATEGY``.

Lightning allows FSDP and DeepSpeed only on GPUs, so without one its checks are stepped around.
"""

import importlib
import os

import lightning.pytorch as pl
import lightning_faults as job
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

NAME, ON_CPU = os.environ["STRATEGY"], not torch.cuda.is_available()


class Model(job.Model):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].param_groups[0]["eps"] *= 100  # A resume must not do it twice.

    def configure_model(self):
        if NAME == "model parallel":
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])
            fully_shard(self.last, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        if NAME == "zero optimizer":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.05)
        return super().configure_optimizers()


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
    if NAME == "model parallel":
        return pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    if NAME == "fsdp":
        return FSDP(state_dict_type="sharded")
    if NAME.startswith("deepspeed"):
        return DeepSpeed(stage=int(NAME[-1]), allgather_bucket_size=1000, reduce_bucket_size=1000)
    return "ddp"


job.main(processes=0, kind=Model, strategy=strategy(), max_epochs=3)
