"""Optimizers' state, matched to parameters by name.

A state dict numbers the parameters by their position. A process that lists them in another order
than the run began with gets a ``ParameterOrder``, and then reads and loads as the others do.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import xxhash

from outlast.errors import StateError
from outlast.worker.pytorch import torch_private

Members = list[list[str]]  # By group: each parameter's name, "=" and a weight's name, or "".
_PER_PARAMETER = ("params", "param_names")


class ParameterOrder(NamedTuple):
    """For each group of the run: its index here, and the index here of each of its parameters."""

    groups: list[int]
    parameters: list[list[int]]


_orders: weakref.WeakKeyDictionary[Any, ParameterOrder] = weakref.WeakKeyDictionary()


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """The parameter groups in the run's order."""
    live: list[dict[str, Any]] = optimizer.param_groups
    if (order := _orders.get(optimizer)) is None:
        return live
    ordered = [
        live[index]
        | {key: _picked(live[index][key], picks) for key in _PER_PARAMETER if key in live[index]}
        for index, picks in zip(order.groups, order.parameters, strict=True)
        if index < len(live)
    ]
    return ordered + live[len(order.groups) :]


def parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in groups(optimizer) for parameter in group["params"]]


def read(optimizer: Any) -> dict[str, Any]:
    if optimizer not in _orders and not torch_private.is_zero(optimizer):
        return optimizer.state_dict()  # type: ignore[no-any-return]
    with _in_saved_order(optimizer) as kind:
        return kind.state_dict(optimizer)  # type: ignore[no-any-return]


def write(optimizer: Any, saved: dict[str, Any]) -> None:
    """``saved`` has no state for a parameter that another rank's ZeRO shard holds."""
    if (kept := held_indices(optimizer)) is not None:
        saved = saved | {"state": {i: entry for i, entry in saved["state"].items() if i in kept}}
    stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    if not (stock or kept is not None or optimizer in _orders):
        optimizer.load_state_dict(saved)  # It may give its new groups to an inner optimizer.
        _undo_casts(optimizer, saved)
        return
    live, order = optimizer.param_groups, _orders.get(optimizer, ParameterOrder([], []))
    with _in_saved_order(optimizer) as kind:
        kind.load_state_dict(optimizer, saved)
        _undo_casts(optimizer, saved)
        loaded = optimizer.param_groups
    # torch makes new groups, but the script or a wrapper may hold on to the old ones.
    for index, group in zip(
        [*order.groups, *range(len(order.groups), len(live))], loaded, strict=True
    ):
        lists = {key: live[index][key] for key in _PER_PARAMETER if key in live[index]}
        values = {key: _in_place(live[index].get(key), value) for key, value in group.items()}
        live[index].clear()
        live[index].update(values | lists)


def checksum(members: Members) -> int:
    """Equal for the same groups of the same parameters, in any order."""
    return xxhash.xxh3_64_intdigest(repr(sorted(map(sorted, members))).encode())


def held_indices(optimizer: Any) -> set[int] | None:
    """For a ZeroRedundancyOptimizer: the parameters whose state this rank keeps."""
    if not torch_private.is_zero(optimizer):
        return None
    ours = {id(parameter) for parameter in parameters(optimizer.optim)}
    return {index for index, p in enumerate(parameters(optimizer)) if id(p) in ours}


def regroup(optimizer: Any, live: Members, saved: Members, named: dict[str, torch.Tensor]) -> None:
    """Adds and removes the parameters and groups that training had by the time of a save."""
    now, optimizer.param_groups[:] = groups(optimizer), groups(optimizer)
    _orders.pop(optimizer, None)
    del optimizer.param_groups[len(saved) :]
    for index, names in enumerate(saved):
        unchanged = index < len(live) and sorted(names) == sorted(live[index])
        if unchanged or not all(name in named for name in names):
            continue
        members = [named[name] for name in names]
        if index < len(now):
            optimizer.param_groups[index]["params"][:] = members
        else:
            optimizer.add_param_group({"params": [member.requires_grad_() for member in members]})


def match(name: str, optimizer: Any, live: Members, saved: Members, *, has_scheduler: bool) -> None:
    """Gives the optimizer the parameter order of a save."""
    sizes = [list(map(len, members)) for members in (saved, live)]
    if sorted(map(sorted, live)) != sorted(map(sorted, saved)):
        if sizes[0] != sizes[1]:
            raise StateError(
                f"{name} has groups of {sizes[0]} parameters there and {sizes[1]} here"
            )
        for theirs, ours in zip(sum(saved, []), sum(live, []), strict=True):  # noqa: RUF017
            if theirs != ours and _is_name(theirs) and _is_name(ours):
                raise StateError(f"{name} trains {theirs} there, in the place of {ours} here")
        return
    picks = _positions([sorted(group) for group in live], [sorted(group) for group in saved])
    if has_scheduler and picks != sorted(picks):
        raise StateError(
            f"{name} has its parameter groups in another order there, and its scheduler knows them"
            " by position. Build them in a fixed order, not from a set"
        )
    if any(group.count("") > 1 for group in live):
        raise StateError(
            f"{name} has its parameters in another order there, and no field names some of them."
            " List them in a fixed order, or make a dict of them a field"
        )
    before = _orders.get(optimizer, ParameterOrder([], []))
    places = [*before.groups, *range(len(before.groups), len(live))]
    inside = [*before.parameters, *([[]] * (len(live) - len(before.groups)))]
    _orders[optimizer] = ParameterOrder(
        [places[pick] for pick in picks],
        [
            _picked(_picked(list(range(len(names))), inside[pick]), _positions(live[pick], names))
            for pick, names in zip(picks, saved, strict=True)
        ],
    )


def _is_name(member: str) -> bool:
    return member[:1] not in ("", "=")


def _positions(live: list[Any], saved: list[Any]) -> list[int]:
    """Where each of ``saved`` is in ``live``. Equal items keep their order."""
    places: dict[str, list[int]] = {}
    for index, item in enumerate(live):
        places.setdefault(repr(item), []).append(index)
    return [places[repr(item)].pop(0) for item in saved]


def _picked(items: list[Any], picks: list[int]) -> list[Any]:
    return [items[pick] for pick in picks if pick < len(items)] + items[len(picks) :]


@contextlib.contextmanager
def _in_saved_order(optimizer: Any) -> Iterator[Any]:
    """Yields the class whose methods read and load it.

    A ZeroRedundancyOptimizer's own methods want all ranks' state on one rank. Here it passes for a
    plain optimizer of all the parameters, which has state only for this rank's.
    """
    live, state, is_zero = optimizer.param_groups, optimizer.state, torch_private.is_zero(optimizer)
    optimizer.param_groups = groups(optimizer)
    order = _orders.pop(optimizer, None)
    if is_zero:
        optimizer.state = optimizer.optim.state
    try:
        yield torch.optim.Optimizer if is_zero else type(optimizer)
    finally:
        optimizer.param_groups = live
        if order is not None:
            _orders[optimizer] = order
        if is_zero:
            optimizer.optim.state = optimizer.state
        elif optimizer.state is not state:
            state.clear()
            state.update(optimizer.state)
        optimizer.state = state


def _in_place(live: Any, value: Any) -> Any:
    """Keeps a learning rate's tensor, which a CUDA graph or a scheduler may refer to."""
    if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
        return live.copy_(value) if live.shape == value.shape and not live.requires_grad else value
    return value


def _undo_casts(optimizer: Any, saved: dict[str, Any]) -> None:
    """torch casts loaded state to its parameter's type, which would round fp32 moments to bf16."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, parameters(optimizer), strict=True):
        for key, item in saved["state"].get(index, {}).items():
            loaded = optimizer.state[parameter].get(key)
            if torch.is_tensor(item) and torch.is_tensor(loaded) and loaded.dtype != item.dtype:
                optimizer.state[parameter][key] = item.to(loaded.device)
