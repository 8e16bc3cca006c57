"""The optimizers and schedulers that a field holds inside itself."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

_DEPTH = 4
_WIDTH = 1000  # A longer list is data.
_LEAVES = (torch.Tensor, str, bytes, int, float, type, type(torch))


def inside(value: Any, apart: Iterable[Any] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the path and object of all that is reachable within a few attributes and containers.

    It skips the objects in ``apart``.
    """
    seen, level = {id(value), *map(id, apart)}, [("", value)]
    for _ in range(_DEPTH):
        found = []
        for path, holder in level:
            for key, item in _items(holder):
                if item is not None and not isinstance(item, _LEAVES) and id(item) not in seen:
                    seen.add(id(item))
                    found.append((f"{path}.{key}" if path else str(key), item))
        level = found[: 10 * _WIDTH]
        yield from level


def _items(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, Dataset) and not isinstance(holder, IterableDataset):
        return iter(())
    if isinstance(holder, dict):  # Other keys than strings have no stable name, so use their index.
        pairs = enumerate(itertools.islice(holder.items(), _WIDTH))
        return ((key if isinstance(key, str) else index, item) for index, (key, item) in pairs)
    if isinstance(holder, list | tuple):
        return enumerate(holder[:_WIDTH])
    attributes = getattr(holder, "__dict__", None)
    skipped = ("state", "param_groups") if isinstance(holder, torch.optim.Optimizer) else ()
    pairs_ = attributes.items() if isinstance(attributes, dict) else ()
    return ((key, item) for key, item in list(pairs_) if key not in skipped)
