"""Notices changes to a value that is too large to copy or compare at every step."""

import itertools
from collections import deque
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

_PROBES = 4
_MAX_HASHED_BYTES, _MAX_HASHED_ITEMS = 2**26, 2**20


class LargeValue:
    """Looks at a few samples each time, and at far more the 1st, 2nd, 4th, 8th and so on time."""

    def __init__(self, value: Any, foreign: Container[int]) -> None:
        self.value = value
        arrays = [each for each in _arrays_in(value, 3) if id(each) not in foreign]
        self._probes = arrays[:: max(len(arrays) // _PROBES, 1)]
        self.has_float_tensors = any(
            isinstance(each, torch.Tensor) and each.is_floating_point() for each in self._probes
        )
        self._first_sample, self._first_hashes = self._sample(), self._hashes()
        self._looks, self._has_changed = 0, False

    def has_changed(self) -> bool:
        self._looks += 1
        self._has_changed = (
            self._has_changed
            or self._sample() != self._first_sample
            or (self._looks.bit_count() == 1 and self._hashes() != self._first_hashes)
        )
        return self._has_changed

    def _sample(self) -> list[Any]:
        sample: list[Any] = [*map(id, self._items(8))]
        if isinstance(self.value, list | dict | set | deque):
            sample.append(len(self.value))
        if isinstance(self.value, torch.Tensor) and not self.value.is_inference():
            sample.append(self.value._version)
        for probe in self._probes:
            while probe.ndim > 1 and len(probe):
                probe = probe[len(probe) // 2]
            sample.append(repr((probe[:8] if probe.ndim else probe).tolist()))
        return sample

    def _hashes(self) -> list[int]:
        hashes = [hash(tuple(map(id, self._items(_MAX_HASHED_ITEMS))))]
        for probe in self._probes:
            if isinstance(probe, np.ndarray) and probe.nbytes <= _MAX_HASHED_BYTES:
                hashes.append(xxhash.xxh3_64_intdigest(probe.tobytes()))
        return hashes

    def _items(self, limit: int) -> Iterator[Any]:
        value = self.value
        if not isinstance(value, list | dict | set | deque):
            return iter(())
        return itertools.islice(value.values() if isinstance(value, dict) else value, limit)


def _arrays_in(value: Any, depth: int) -> Iterator[Any]:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout == torch.strided and not value.is_meta:
            yield value
    elif isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from _arrays_in(list(value.parameters()), 1)
    elif depth and isinstance(value, list | tuple | dict):
        for part in itertools.islice(value.values() if isinstance(value, dict) else value, 1024):
            yield from _arrays_in(part, depth - 1)
