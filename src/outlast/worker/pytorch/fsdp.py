"""The private names by which a rank's part of a sharded model is reached without a collective."""

import operator
import sys
from typing import Any

import torch

_LOCAL_TENSOR = operator.attrgetter("_local_tensor")


def local_tensors(sharded: list[torch.Tensor]) -> list[torch.Tensor]:
    """Of DTensors. ``to_local`` is too slow to be called for each of them in every step."""
    return list(map(_LOCAL_TENSOR, sharded))


def flat_parameters(model: torch.nn.Module) -> list[tuple[torch.nn.Parameter, Any]]:
    """Those of ``FullyShardedDataParallel``, each with the group that it is sharded over."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    wrappers: list[Any] = [
        each for each in model.modules() if isinstance(each, fsdp.FullyShardedDataParallel)
    ]
    return [(each._flat_param, each.process_group) for each in wrappers if each._has_params]


def shard_of(flat: torch.nn.Parameter) -> torch.Tensor:
    """From a forward pass on, the parameter itself may hold all ranks' shards."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard.detach()
