"""``TorchTrainer``'s process group, and the worker's device."""

import contextlib
import datetime
from collections.abc import Iterator

import torch
import torch.distributed as dist

from outlast.train.configs import TorchConfig
from outlast.train.context import LocalTrainContext, TrainContext

devices: list[torch.device] = []  # The trainer's choice, while its function runs.


@contextlib.contextmanager
def setup(config: TorchConfig, gpus_per_worker: float, context: TrainContext) -> Iterator[None]:
    device = torch.device("cpu")
    if gpus_per_worker:
        device = torch.device("cuda", int(context.get_local_rank() * gpus_per_worker))
        torch.cuda.set_device(device)
    local, creates = isinstance(context, LocalTrainContext), not dist.is_initialized()
    if creates:
        dist.init_process_group(
            config.backend or ("nccl" if gpus_per_worker else "gloo"),
            timeout=datetime.timedelta(seconds=config.timeout_s),
            store=dist.HashStore() if local else None,  # type: ignore[attr-defined]
            rank=context.get_world_rank(),
            world_size=context.get_world_size(),
            device_id=device if gpus_per_worker else None,
        )
        # Rank 0 serves the store, and must not exit while others are still connecting.
        dist.barrier()
    devices.append(device)
    failed = True
    try:
        yield
        failed = False
    finally:
        devices.pop()
        # After a failure the peers may be in a collective, and NCCL would wait for them.
        if creates and dist.is_initialized() and (local or not failed):
            dist.destroy_process_group()
