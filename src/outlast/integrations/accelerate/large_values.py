"""Notices changes to a value that is too large to copy at every step."""

import contextlib
import itertools
import marshal
import mmap
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from outlast.integrations.accelerate.plain_data import GENERATORS, SCALARS, generator_state
from outlast.worker.pytorch import checksums, torch_private

_TIME_SHARE = 0.005  # For the comparisons that no save has asked for.
_CHUNK_ITEMS, _MAX_WATCHED = 1024, 4096


class LargeValue:
    """Compares a checksum of all of it before every save, and in between as time allows.

    A survivor can compare only its own value. So at each step, a rank also looks at what costs
    nothing to see: the length, and the tensors' version counters.
    """

    def __init__(
        self, value: Any, foreign: Container[int], children: Callable[[Any], Mapping[Any, Any]]
    ) -> None:
        self.value, self._foreign, self._children = value, foreign, children
        first = self._checksum()
        self.has_float_tensors = any(tensor.is_floating_point() for tensor in first.tensors)
        self._tensors = [each for each in first.tensors[:_MAX_WATCHED] if not each.is_inference()]
        self._first_digest, self._first_marks = first.digest(), self._marks()
        self._has_changed = False

    def has_changed(self, *, thorough: bool) -> bool:
        """Any thread may call it. A value that has changed once counts as changed for good."""
        is_due = thorough or time.monotonic() >= self._next_at
        if not self._has_changed and (is_due or self._marks() != self._first_marks):
            self._has_changed = self._checksum().digest() != self._first_digest
            self._first_marks = self._marks()
        return self._has_changed

    def _marks(self) -> tuple[int, list[int]]:
        length = len(self.value) if isinstance(self.value, list | dict | set | deque) else 0
        return length, torch_private.versions(self._tensors)

    def _checksum(self) -> "_Checksum":
        began = time.monotonic()
        checksum = _Checksum(self.value, self._foreign, self._children)
        self._next_at = began + (time.monotonic() - began) / _TIME_SHARE
        return checksum


class _Checksum:
    """Of all that can be reached from a value. It is valid only within one process."""

    def __init__(
        self, value: Any, foreign: Container[int], children: Callable[[Any], Mapping[Any, Any]]
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self._hash, self._children = xxhash.xxh3_64(), children
        self._pending = [value]
        seen: dict[int, Any] = {}  # It keeps them alive, so that no id is used twice.
        while self._pending:
            part = self._pending.pop()
            if type(part) in SCALARS:
                self._hash.update(marshal.dumps(part, 2))
            elif id(part) not in seen and id(part) not in foreign:
                seen[id(part)] = part
                self._add(part)
        for pending in [checksums.checksum(tensor) for tensor in self.tensors]:
            self._hash.update(checksums.read(pending))

    def digest(self) -> int:
        return self._hash.intdigest()

    def _add(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.ndarray | np.generic):
            self._add_array(np.asanyarray(value))
        elif isinstance(value, bytearray):
            self._hash.update(value)
        elif isinstance(value, GENERATORS):
            self._pending.append(generator_state(value))
        elif isinstance(value, torch.nn.Module):
            self._pending += [*value.parameters(), *value.buffers()]
        elif isinstance(value, dict):
            self._add_items(itertools.chain(value, value.values()))
        elif isinstance(value, list | tuple | set | frozenset | deque):
            self._add_items(value)
        else:
            self._add_items(self._children(value).values())

    def _add_items(self, items: Iterable[Any]) -> None:
        iterator = iter(items)
        while chunk := list(itertools.islice(iterator, _CHUNK_ITEMS)):
            # marshal would copy an array, and read all of one that is mapped from a file.
            if not any(issubclass(kind, np.ndarray) for kind in set(map(type, chunk))):
                with contextlib.suppress(ValueError):  # It takes only Python's own types.
                    # Later versions of the format depend on the reference counts.
                    self._hash.update(marshal.dumps(chunk, 2))
                    continue
            self._pending += [len(chunk), *chunk]

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_sparse:
            self._pending += [tensor._indices(), tensor._values()]
        elif type(tensor) in (torch.Tensor, torch.nn.Parameter) and _has_bytes(tensor):
            self.tensors.append(tensor)

    def _add_array(self, array: Any) -> None:
        owner = array
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap):  # It is a file, which may be far larger than memory.
            return
        if array.dtype.hasobject:
            self._add_items(array.flat)
        else:
            self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _has_bytes(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not is_special and tensor.numel() > 0
