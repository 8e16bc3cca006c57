"""Puts saved fields back into a live state."""

from collections import OrderedDict
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.errors import StateError
from outlast.worker.fields import kinds, nested, objects, optimizers
from outlast.worker.fields.declaration import PARAMETERS, Declaration
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.state import per_rank
from outlast.worker.state.flat_state import GRADIENTS, FlatState
from outlast.worker.state.flattening import flatten, unnamed
from outlast.worker.state.state_fields import StateFields

# An object's load may change its optimizer's rate, so optimizers come after objects.
_LOAD_ORDER = ("value", "object", "module", "optimizer")


def arrange(state_fields: StateFields, saved: dict[str, Field], live: FlatState) -> FlatState:
    """Gives each optimizer the parameters that it had at the save, in the saved order.

    ``live`` is the flattened live state. Returns one that is up to date.
    """
    for name, item in saved.items():
        ours = live.fields.get(name)
        if ours is None or ours.kind != "optimizer" or not item.members:
            continue
        members = [[per_rank.plain_name(each, live) for each in group] for group in item.members]
        if ours.members == members:
            continue
        optimizer, declared = state_fields.values[name], state_fields.declared[name]
        same_script = item.settings.get(PARAMETERS) == declared.settings[PARAMETERS]
        regrouped = sorted(map(sorted, ours.members)) != sorted(map(sorted, members))
        if regrouped and (same_script or ours.members == members[: len(ours.members)]):
            weights = {weight: live.tensors[weight] for weight in live.weights}
            optimizers.regroup(optimizer, ours.members, members, weights)
            live = flatten(state_fields, live.step, live.rank)
        if live.fields[name].members != members:
            has_scheduler = any(
                part is optimizer
                for other in state_fields.values.values()
                if kinds.kind_of(other) == "object"
                for _, part in nested.inside(other)
            )
            optimizers.match(
                name, optimizer, live.fields[name].members, members, has_scheduler=has_scheduler
            )
            live = flatten(state_fields, live.step, live.rank)
    return live


def check_fields(
    state_fields: StateFields, saved: dict[str, Field], values: dict[str, Any]
) -> None:
    """Plain values may come and go between a checkpoint and a script; other fields must match."""
    for name, item in saved.items():
        if name.startswith(GRADIENTS):
            continue
        live = state_fields.values.get(name)
        kind = kinds.kind_of(live)
        if kind != item.kind:
            here = f"a {kind}" if name in state_fields.values else "absent"
            raise StateError(f"{name} is a {item.kind} there and {here} here")
        kinds.check(name, live, kind, values[name])
        for index, copy in values.get(f"{name}:parameters", {}).items():
            shapes = [p.shape for p in state_fields.declared[name].trained(live)[index : index + 1]]
            if shapes != [copy.shape]:
                raise StateError(
                    f"parameter {index} of {name} has the shape {list(copy.shape)} there"
                )


def assign(
    state_fields: StateFields,
    saved: dict[str, Field],
    values: dict[str, Any],
    live: FlatState,
    gradient_share: float = 1,
) -> None:
    """Loads decoded ``values`` into the fields, which may keep them.

    ``live`` names the parameters.
    """
    names = [name for name in saved if not name.startswith(GRADIENTS)]
    for name in sorted(names, key=lambda name: _LOAD_ORDER.index(saved[name].kind)):
        item, value = saved[name], state_fields.values.get(name)
        declared = state_fields.declared.get(name)
        if declared is None or item.kind == "value":
            in_place = value is state_fields.originals.get(name) or isinstance(
                value, torch.nn.Parameter
            )
            state_fields.values[name] = (
                _copy_into(value, values[name]) if in_place else values[name]
            )
        elif item.kind == "object":
            state_fields.unapplied.pop(name, None)
            settings = item.settings, declared.settings
            if not objects.load(name, value, values[name], declared.initial_vars, settings):
                state_fields.unapplied[name] = values[name]
        else:
            with kinds.blamed(name, "loaded"):
                (_load_module if item.kind == "module" else optimizers.write)(value, values[name])
        if declared is not None:
            _assign_extras(name, value, declared, item, values, live)
    for name in sorted(saved.keys() - names):
        for weight, gradient in values[name].items():
            _add_gradient(live.tensors[weight], gradient, gradient_share)


def follow_weights(
    state_fields: StateFields, saved: dict[str, Field], live: FlatState
) -> list[str]:
    """Sets an optimizer's master copies to the model's weights, if the save lacks them.

    Returns the fields that the save lacks parameters of.
    """
    lacking = []
    for name, declared in state_fields.declared.items():
        if name in saved and "parameters" not in saved[name].extra:
            copies = unnamed(live, name)
            lacking += [name] * bool(copies)
            for copy in copies:
                if (
                    weight := live.tensors.get(declared.master_copies.get(id(copy), ""))
                ) is not None:
                    copy.detach().copy_(weight.detach())
    return lacking


def _assign_extras(
    name: str,
    value: Any,
    declared: Declaration,
    item: Field,
    values: dict[str, Any],
    live: FlatState,
) -> None:
    declared.original_settings = item.settings or declared.settings
    declared.overwritten = item.overwritten
    if declared.attributes is not None:
        declared.attributes.write(value, values.get(f"{name}:attributes", {}), item)
    trained = declared.trained(value)
    for index, copy in values.get(f"{name}:parameters", {}).items():
        trained[index].detach().copy_(copy)
    inner, states = declared.inner(value), values.get(f"{name}:optimizers", {})
    for path in inner.keys() & states.keys():
        with kinds.blamed(name, "loaded"):
            optimizers.write(inner[path], states[path])
    if declared.gradients is not None:
        zeroed = [live.tensors[weight] for weight in item.zeroed if weight in live.tensors]
        declared.gradients.reset(item.habits, zeroed)


def _add_gradient(parameter: torch.Tensor, gradient: torch.Tensor, share: float) -> None:
    first = parameter.grad is None
    if parameter.grad is None:
        parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype)
    ours, theirs = tensors.local(parameter.grad), tensors.local(gradient).to(parameter.device)
    theirs = theirs if share == 1 else theirs * share
    (ours.copy_ if first else ours.add_)(theirs)


def _load_module(value: Any, saved: Any) -> None:
    module = torch_private.unwrap(value)
    saved = OrderedDict(saved)
    torch_private.carry_module_versions(module.state_dict(), saved)
    module.load_state_dict(saved)


def _copy_into(live: Any, saved: Any) -> Any:
    """Copies into the live tensor if it can, since an optimizer or the script may refer to it."""
    if not (isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor)):
        return saved
    if live.shape != saved.shape or live.dtype != saved.dtype or 0 in live.stride():
        return saved
    with torch.no_grad():
        return live.copy_(saved)
