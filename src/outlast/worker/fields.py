"""The four kinds of field in a ``State``: how each is read, checked against a save, and set."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from outlast.errors import StateError
from outlast.worker import torch_private


def kind_of(value: object) -> str:
    if isinstance(value, torch.nn.Module):
        return "module"
    if isinstance(value, torch.optim.Optimizer) and torch_private.has_step_hooks(value):
        return "optimizer"
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return "object" if stateful and not isinstance(value, type) else "value"


def read(value: Any, kind: str) -> Any:
    """The field's state, which shares tensors with the field."""
    if kind == "value":
        return value
    if kind != "module":
        return value.state_dict()
    module = torch_private.unwrap(value)
    if type(module).state_dict is torch.nn.Module.state_dict:
        return module.state_dict(keep_vars=True)  # The parameters themselves, to know them by id.
    return module.state_dict()


def parameters(value: Any, kind: str) -> Iterator[torch.Tensor]:
    if kind == "module":
        yield from value.parameters()
    elif kind == "optimizer":
        for group in value.param_groups:
            yield from group["params"]


def check(name: str, value: Any, kind: str, saved: Any) -> None:
    """Raises ``StateError`` if the saved state is that of something else."""
    if kind == "module":
        _check_module(name, read(value, kind), saved)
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
    live = optimizer.state_dict()["param_groups"]
    theirs, ours = ([len(g["params"]) for g in groups] for groups in (saved["param_groups"], live))
    if theirs != ours:
        raise StateError(f"{name} has groups of {theirs} parameters there and {ours} here")
    # Schedulers and torch releases add keys, but most of them stay. Another optimizer has others.
    for their_group, our_group in zip(saved["param_groups"], live, strict=True):
        extra = their_group.keys() - our_group.keys()
        missing = optimizer.defaults.keys() - their_group.keys()
        if extra and missing:
            raise StateError(
                f"{name} is another optimizer there, with {min(extra)} and no {min(missing)}"
            )


def write(value: Any, kind: str, saved: Any, *, in_place: bool) -> Any:
    """Returns what the field is afterwards. ``saved`` becomes the field's to keep."""
    if kind == "module":
        module = torch_private.unwrap(value)
        saved = OrderedDict(saved)
        torch_private.carry_module_versions(module.state_dict(), saved)
        module.load_state_dict(saved)
    elif kind == "optimizer":
        value.load_state_dict(saved)
        _undo_casts(value, saved)
    elif kind == "object":
        value.load_state_dict(saved)
        if isinstance(value, torch.amp.GradScaler):
            torch_private.reset_scaler(value)
    elif in_place and _alike(value, saved):
        with torch.no_grad():
            value.copy_(saved)  # An optimizer or the script may refer to it.
    else:
        return saved
    return value


def _alike(live: object, saved: object) -> bool:
    if not (isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor)):
        return False
    return live.shape == saved.shape and live.dtype == saved.dtype and 0 not in live.stride()


def _undo_casts(optimizer: Any, saved: dict[str, Any]) -> None:
    """torch casts loaded state to its parameter's type, which would round fp32 moments to bf16."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, parameters(optimizer, "optimizer"), strict=True):
        for key, item in saved["state"].get(index, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if torch.is_tensor(item) and torch.is_tensor(loaded) and loaded.dtype != item.dtype:
                optimizer.state[parameter][key] = item.to(loaded.device)
