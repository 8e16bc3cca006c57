"""A state as a flat table of its leaves, to compare two states and to name what differs."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from outlast.worker.fields import codec
from outlast.worker.pytorch import tensors

_MAX_SETTINGS = 1024
_SHORT = 8  # A longer list is data, not a setting.


def leaves(
    value: Any, path: str, depth: int = 0, *, short: bool = False
) -> Iterator[tuple[str, Any]]:
    if depth > codec.MAX_DEPTH:
        return
    if isinstance(value, Mapping):
        pairs: Any = value.items()
    elif isinstance(value, list | tuple | deque):
        yield f"len({path})", len(value)
        pairs = () if short and len(value) > _SHORT else enumerate(value)
    else:
        yield path, value
        return
    for key, item in pairs:
        yield from leaves(item, f"{path}.{key}", depth + 1, short=short)


def settings(value: Any, path: str) -> dict[str, str]:
    """The numbers, flags and texts in it, each as Python writes it."""
    found = (
        (ascii(key)[1:-1], ascii(leaf)[:200])
        for key, leaf in leaves(value, path, short=True)
        if leaf is None or type(leaf) in (bool, int, float, str)
    )
    return dict(itertools.islice(found, _MAX_SETTINGS))


def differences(expected: dict[str, Any], found: dict[str, Any]) -> list[str]:
    """The paths of ``expected`` that ``found`` lacks, or has another value at."""
    return [
        path
        for path, leaf in expected.items()
        if path not in found or not _equal(leaf, found[path])
    ]


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return tensors.equal(one, other)
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    # A tensor may have become a number, or the other way round.
    one, other = (leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in (one, other))
    return bool(one == other or repr(one) == repr(other) == "nan")
