"""The four kinds of field: module, optimizer, object with a state dict, and plain value."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from outlast.errors import OutlastError, StateError
from outlast.worker import heartbeat
from outlast.worker.fields import optimizers
from outlast.worker.pytorch import torch_private


def kind_of(value: object) -> str:
    if isinstance(value, torch.nn.Module):
        return "module"
    if isinstance(value, torch.optim.Optimizer) and torch_private.has_step_hooks(value):
        return "optimizer"
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return "object" if stateful and not isinstance(value, type) else "value"


@contextlib.contextmanager
def blamed(name: str, action: str) -> Iterator[None]:
    """Turns an error in a field's own code into a ``StateError``, since a retry would repeat it."""
    try:
        yield
    except Exception as error:
        _blame(name, action, error)
        raise


def _blame(name: str, action: str, error: Exception) -> None:
    transient = torch.OutOfMemoryError, torch.AcceleratorError, MemoryError
    if not isinstance(error, (OutlastError, *transient)) and not heartbeat.lost_peer(error):
        what = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise StateError(f"State field {name!r} cannot be {action}: {what}") from error


def read(name: str, value: Any, kind: str) -> Any:
    """The field's state, which shares tensors with the field."""
    if kind == "value":
        return value
    try:  # Not ``with blamed``: every commit comes here, and that costs more than most state dicts.
        if kind != "module":
            return optimizers.read(value) if kind == "optimizer" else value.state_dict()
        module = torch_private.unwrap(value)
        if type(module).state_dict is torch.nn.Module.state_dict:
            return module.state_dict(keep_vars=True)  # The parameters are identified by id.
        return module.state_dict()
    except Exception as error:
        _blame(name, "saved", error)
        raise


def parameters(value: Any, kind: str) -> Iterator[torch.Tensor]:
    if kind == "module":
        yield from value.parameters()
    elif kind == "optimizer":
        yield from optimizers.parameters(value)


def check(name: str, value: Any, kind: str, saved: Any) -> None:
    """Raises ``StateError`` if the saved state is that of something else."""
    if kind == "module":
        _check_module(name, read(name, value, kind), saved)
    elif kind == "optimizer":
        _check_optimizer(name, value, saved)
    elif isinstance(value, torch.nn.Parameter) and getattr(saved, "shape", None) != value.shape:
        raise StateError(f"{name} has another shape")
    elif checker := getattr(value, "_outlast_check", None):
        checker(name, saved)


def _check_module(name: str, live: dict[str, Any], saved: dict[str, Any]) -> None:
    problems = [f"it has no {name}.{key}" for key in live if key not in saved]
    problems += [f"the model has no {name}.{key}" for key in saved if key not in live]
    for key, tensor in live.items():
        theirs = saved.get(key)
        if not isinstance(tensor, torch.Tensor) or not isinstance(theirs, torch.Tensor):
            continue
        if tensor.shape != theirs.shape and not key.endswith("_extra_state"):
            shapes = f"{list(theirs.shape)} there and {list(tensor.shape)} here"
            problems.append(f"{name}.{key} has the shape {shapes}")
        elif tensor.dtype != theirs.dtype and isinstance(tensor, torch.nn.Parameter):
            problems.append(f"{name}.{key} is of {theirs.dtype} there and {tensor.dtype} here")
    if problems:
        more = f" (and {len(problems) - 1} more differences)" if len(problems) > 1 else ""
        raise StateError(problems[0] + more)


def _check_optimizer(name: str, optimizer: Any, saved: dict[str, Any]) -> None:
    live = read(name, optimizer, "optimizer")["param_groups"]
    theirs, ours = ([len(g["params"]) for g in groups] for groups in (saved["param_groups"], live))
    if theirs != ours:
        raise StateError(f"{name} has groups of {theirs} parameters there and {ours} here")
    # Schedulers and new torch releases only add keys. If keys are both added and missing, it is
    # another kind of optimizer.
    for their_group, our_group in zip(saved["param_groups"], live, strict=True):
        extra = their_group.keys() - our_group.keys()
        missing = optimizer.defaults.keys() - their_group.keys()
        if extra and missing:
            raise StateError(
                f"{name} is another optimizer there, with {min(extra)} and no {min(missing)}"
            )
