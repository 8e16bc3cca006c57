"""The helpers of ``ray.train.torch``. Unlike ``outlast.train``, this module imports torch."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from outlast.errors import UsageError
from outlast.train.configs import TorchConfig
from outlast.train.functions import get_context
from outlast.train.launch import process_group
from outlast.train.trainer import TorchTrainer

__all__ = ["TorchConfig", "TorchTrainer", "get_device", "prepare_data_loader", "prepare_model"]


def get_device() -> torch.device:
    """The trainer's choice; under ``outlast run``, the local rank's GPU if there is one."""
    if process_group.devices:
        return process_group.devices[-1]
    if torch.cuda.is_available():
        return torch.device("cuda", get_context().get_local_rank())
    return torch.device("cpu")


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    """Moves it to the device and, with several workers, wraps it in DDP or FSDP."""
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise UsageError(f"parallel_strategy must be 'ddp', 'fsdp' or None: {parallel_strategy!r}")
    if move_to_device:
        model = model.to(get_device() if move_to_device is True else move_to_device)
    if parallel_strategy is None or get_context().get_world_size() == 1:
        return model
    if not dist.is_initialized():
        raise UsageError("prepare_model needs a process group: use TorchTrainer, or make one")
    if parallel_strategy == "ddp":
        device = next(model.parameters()).device
        options: dict[str, Any] = {"device_ids": [device]} if device.type == "cuda" else {}
        return DistributedDataParallel(model, **options | (parallel_strategy_kwargs or {}))
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, **parallel_strategy_kwargs or {})


def prepare_data_loader(
    data_loader: data.DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> Any:
    """Gives each rank its part of the data, and moves the batches to the device.

    A loader that shuffled still does; call ``loader.sampler.set_epoch`` in each epoch.
    """
    loader, context = data_loader, get_context()
    is_distributed = isinstance(loader.sampler, data.DistributedSampler)
    iterable = isinstance(loader.dataset, data.IterableDataset)
    if add_dist_sampler and context.get_world_size() > 1 and not is_distributed and not iterable:
        plain = type(loader.sampler) in (data.SequentialSampler, data.RandomSampler)
        if not plain or (loader.batch_sampler is not None and loader.batch_size is None):
            raise UsageError(
                "prepare_data_loader would drop this loader's own sampler: divide the data there,"
                " and pass add_dist_sampler=False"
            )
        sampler: data.Sampler[int] = data.DistributedSampler(
            loader.dataset,
            context.get_world_size(),
            context.get_world_rank(),
            shuffle=isinstance(loader.sampler, data.RandomSampler),
        )
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        loader = data.DataLoader(loader.dataset, sampler=sampler, **options)
    device = get_device()
    return (
        _DeviceLoader(loader, device, auto_transfer)
        if move_to_device and device.type != "cpu"
        else loader
    )


_LOADER_OPTIONS = (
    "batch_size", "collate_fn", "drop_last", "generator", "multiprocessing_context", "num_workers",
    "persistent_workers", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn",
)  # fmt: skip


class _DeviceLoader:
    def __init__(
        self, loader: data.DataLoader[Any], device: torch.device, non_blocking: bool
    ) -> None:
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(self._move, self._loader)

    def _move(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(self._device, non_blocking=self._non_blocking)
        if isinstance(item, dict):
            return {key: self._move(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            moved = map(self._move, item)
            return type(item)(*moved) if hasattr(item, "_fields") else type(item)(moved)
        return item.to(self._device) if hasattr(item, "to") else item
