"""Sharded strategies by name.

Lightning allows FSDP and DeepSpeed only on GPUs, so without one its checks are stepped around.
"""

import importlib

import lightning.pytorch as pl
import torch
import torch.distributed.fsdp

ON_CPU = not torch.cuda.is_available()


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


def strategy(name, workers):
    if name in ("model parallel", "manual"):
        return pl.strategies.ModelParallelStrategy(workers, tensor_parallel_size=1)
    if name == "fsdp":
        return FSDP(state_dict_type="sharded")
    if name.startswith("deepspeed"):
        return DeepSpeed(stage=int(name[-1]), allgather_bucket_size=1000, reduce_bucket_size=1000)
    return "ddp"
