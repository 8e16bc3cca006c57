"""Loads a field through its own ``load_state_dict``, and checks that the load worked.

Some objects load by stepping forward, as Megatron's scheduler does, which is right only for a new
object. If the first attempt goes wrong, the object gets its initial attributes back and is loaded
again.
"""

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from outlast.errors import StateError
from outlast.worker.fields import kinds, leaves
from outlast.worker.pytorch import torch_private

_TRIAL_BYTES = 2**20
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


class _NotCopyable(Exception):
    pass


def initial_vars(value: Any) -> dict[str, Any] | None:
    """A copy of the attributes of an object that has not been used yet."""
    return _copied(vars(value), lambda leaf: leaf) if hasattr(value, "__dict__") else None


def load(
    name: str,
    value: Any,
    saved: Any,
    first: dict[str, Any] | None,
    settings: tuple[dict[str, str], dict[str, str]],
) -> bool:
    """Returns False for a data loader that shows the loaded state only once it is iterated.

    ``first`` is from ``initial_vars``. ``settings`` are those of the run's first launch and of this
    script. If training has not changed a setting, the load may leave the script's value in place.
    """
    is_ours = hasattr(value, "_outlast_settings")
    expected = {} if is_ours else dict(leaves.leaves(saved, name))
    before = _state(name, value) if isinstance(value, Iterable) else None
    for attributes in (None, first)[: 1 + (first is not None)]:
        if attributes is not None:
            vars(value).clear()
            vars(value).update(_copied(attributes, lambda leaf: leaf))
        with kinds.blamed(name, "loaded"):
            value.load_state_dict(_copied(saved, lambda leaf: leaf))
        if isinstance(value, torch.amp.GradScaler):
            torch_private.reset_scaler(value)
        found = _state(name, value)
        wrong = [
            path
            for path in leaves.differences(expected, found)
            if not all(map(_is_setting, settings, (path, path), (expected[path], found.get(path))))
        ]
        # A value that differs between two readings, such as a clock, cannot be checked.
        volatile = leaves.differences(found, _state(name, value)) if wrong else []
        if not (wrong := [path for path in wrong if path not in volatile]):
            return True
        if before is not None and attributes is None:
            stale = {path: found[path] for path in wrong if path in found}
            if not leaves.differences(stale, before):
                return False
    path = wrong[0]
    was, now = (_shown(side.get(path, "absent")) for side in (expected, found))
    raise StateError(
        f"State field {name!r} cannot be restored: {path} was saved as {was}, and is {now} after"
        " its load_state_dict. Make that method restore all that state_dict gives"
    )


def trial_load(
    name: str, value: Any, first: dict[str, Any] | None, settings: dict[str, str]
) -> None:
    """Loads the field's state into a fresh copy, to find a faulty load before any failure.

    It skips objects that cannot be copied safely: those with more than plain values, small tensors
    and an optimizer.
    """
    if first is None or type(value).__module__.partition(".")[0] in ("torch", "outlast"):
        return
    saved = kinds.read(name, value, "object")
    if isinstance(value, Iterable) or leaves.settings(saved, name) == settings:
        return
    try:
        attributes, saved = _copied(first, _stand_in), _copied(saved, _stand_in)
        trial = copy.copy(value)
        vars(trial).clear()
        vars(trial).update(attributes)
        trial.load_state_dict(_copied(saved, lambda leaf: leaf))
        trial.state_dict()
    except Exception:  # The copy is not the real thing, so its errors prove nothing.
        return
    if leaves.differences(dict(leaves.leaves(saved, name)), _state(name, trial)):
        vars(trial).update(_copied(first, _stand_in))
        load(name, trial, saved, None, (settings, settings))


def _stand_in(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.nbytes <= _TRIAL_BYTES:
        return leaf.detach().clone()
    if isinstance(leaf, torch.optim.Optimizer):
        optimizer = copy.copy(leaf)
        optimizer.param_groups = [
            {key: item.clone() if torch.is_tensor(item) else item for key, item in group.items()}
            for group in leaf.param_groups
        ]
        return optimizer
    if isinstance(leaf, _PLAIN):
        return leaf
    raise _NotCopyable


def _copied(value: Any, leaf: Any, depth: int = 0) -> Any:
    """Copies the containers, and applies ``leaf`` to everything else."""
    if depth > 8 or not (isinstance(value, dict) or type(value) in (list, tuple, set, deque)):
        return leaf(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            dict.__setitem__(result, key, _copied(item, leaf, depth + 1))
        return result
    items = (_copied(item, leaf, depth + 1) for item in value)
    return deque(items, value.maxlen) if type(value) is deque else type(value)(items)


def _state(name: str, value: Any) -> dict[str, Any]:
    return dict(leaves.leaves(kinds.read(name, value, "object"), name))


def _is_setting(settings: dict[str, str], path: str, leaf: Any) -> bool:
    return isinstance(leaf, _PLAIN) and settings.get(path) == ascii(leaf)


def _shown(leaf: Any) -> str:
    return "a tensor" if getattr(leaf, "ndim", 0) else str(leaf)[:80]
