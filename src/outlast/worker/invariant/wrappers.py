"""Keeps a DDP wrapper from reducing gradients, since ``step.batches`` does that."""

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from outlast.worker.invariant.refusals import refuse
from outlast.worker.pytorch import torch_private


def silence_any(model: object) -> None:
    """Silences the wrapper that ``model`` is, or that it was compiled from."""
    model = torch_private.uncompiled(model)
    if isinstance(model, DistributedDataParallel) and torch_private.ddp_reduces(model):
        silence(model)


def silence(wrapper: Any) -> None:
    """The wrapper then only calls its module, and holds no buckets."""
    unfit = {
        "process_group": wrapper.process_group.size() != dist.get_world_size(),
        "mixed_precision": wrapper.mixed_precision is not None,
        "parameters to ignore or to delay": any(
            name in wrapper.parameters_to_ignore for name, _ in wrapper.module.named_parameters()
        ),
    }
    for option in filter(unfit.get, unfit):
        raise refuse(f"DistributedDataParallel is given {option}", "Leave that out")
    if torch_private.has_comm_hook(wrapper):
        _refuse_hook()
    torch_private.stop_reducing(wrapper)
    wrapper.register_comm_hook = _refuse_hook
    if wrapper.device_ids:
        wrapper.register_forward_pre_hook(_move_inputs, with_kwargs=True)


def _refuse_hook(*_args: Any, **_kwargs: Any) -> None:
    raise refuse("a communication hook changes how gradients are added up", "Leave it out")


def _move_inputs(wrapper: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    moved_args, moved_kwargs = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
    return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)
