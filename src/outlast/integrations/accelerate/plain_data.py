"""Copies a script's small values into a form that can be compared, and stored without pickles."""

import datetime
import math
import random
from collections import deque
from collections.abc import Container
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, dict)}
_TENSOR_COST = 1024  # In bytes. Copying a tensor takes that long, however small it is.


class NotPlain(Exception):
    """The value is, or holds, an object of another kind."""


class TooLarge(Exception):
    pass


class Freezer:
    """Turns a value into a scalar, or into a tuple of a tag, ``in_place`` and the contents.

    Other variables may refer to an object that existed when the loop began. Those are the ``old``
    ones, by id, and ``thaw`` fills them in place. Objects in ``foreign`` are saved elsewhere.
    """

    def __init__(self, old: Container[int], foreign: Container[int]) -> None:
        self._old, self._foreign = old, foreign
        self._left_bytes = 0
        self.seen: dict[int, Any] = {}  # The mutable objects so far.

    def freeze(self, value: Any, limit_bytes: int) -> Any:
        self._left_bytes = limit_bytes
        try:
            return self._freeze(value)
        except RecursionError:
            raise NotPlain from None

    def _freeze(self, value: Any) -> Any:
        kind, is_old = type(value), id(value) in self._old
        if kind in SCALARS:
            return value
        if id(value) in self._foreign:
            raise NotPlain
        if isinstance(value, list | set | dict | deque):
            # A resume could not make it of this class, nor make two variables share it.
            if not is_old and (kind not in _CONTAINERS.values() or id(value) in self.seen):
                raise NotPlain
            self.seen[id(value)] = value
            if isinstance(value, dict) and any(isinstance(key, torch.Tensor) for key in value):
                raise NotPlain
            if isinstance(value, dict):
                return "dict", is_old, [self._items(value), self._items(value.values())]
            return "set" if isinstance(value, set) else "list", is_old, self._items(value)
        if kind is tuple:
            return "tuple", False, self._items(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return "tensor", is_old, self._tensor(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
            self._spend(value.nbytes, value)
            tag = "array" if isinstance(value, np.ndarray) else "number"
            return tag, is_old, [value.dtype.str, value.shape, value.tobytes()]
        if isinstance(value, GENERATORS) and (is_old or kind is torch.Generator):
            self.seen[id(value)] = value
            return "generator", is_old, _generator_state(value)
        if kind is PosixPath or kind is datetime.datetime:
            return kind.__name__, False, str(value)
        raise NotPlain

    def _items(self, items: Any) -> list[Any]:
        self._spend(8 * len(items), None)
        if set(map(type, items)) <= SCALARS:
            return list(items)
        return [self._freeze(item) for item in items]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            raise NotPlain
        if tensor.is_leaf and tensor.requires_grad and id(tensor) not in self._old:
            raise NotPlain  # An optimizer may hold it.
        self._spend(_TENSOR_COST + tensor.nbytes, tensor)
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes()
        return [tensor.dtype, tuple(tensor.shape), tensor.device.type, data]

    def _spend(self, size_bytes: int, value: Any) -> None:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise TooLarge
        if value is not None:
            self.seen[id(value)] = value


def thaw(frozen: Any, present: Any = None) -> Any:
    """``present`` is the value that the result will replace, or that it is."""
    if type(frozen) is not tuple:
        return frozen
    tag, in_place, contents = frozen
    target = present if in_place else None
    match tag:
        case "dict":
            target = target if isinstance(target, dict) else {}
            keys = map(thaw, contents[0])
            items = {k: thaw(v, target.get(k)) for k, v in zip(keys, contents[1], strict=True)}
            target.clear()
            target.update(items)
            return target
        case "list" | "tuple" | "set":
            before = list(present) if isinstance(present, list | tuple | deque) else []
            before += [None] * (len(contents) - len(before))
            values = list(map(thaw, contents, before))
            if not isinstance(target, list | deque | set):
                return _CONTAINERS[tag](values)
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(values)
            return target
        case "tensor":
            dtype, shape, device, data = contents
            flat = torch.empty(math.prod(shape), dtype=dtype)
            flat.view(torch.uint8).numpy()[:] = memoryview(data)
            if isinstance(target, torch.Tensor) and (target.shape, target.dtype) == (shape, dtype):
                target.detach().copy_(flat.view(shape))
                return target
            return flat.view(shape).to(device)
        case "array" | "number":
            dtype, shape, data = contents
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            if isinstance(target, np.ndarray) and (target.shape, target.dtype) == (shape, dtype):
                target[...] = array
                return target
            return array[()] if tag == "number" else array
        case "generator":
            return _set_generator_state(target, contents)
        case "PosixPath":
            return PosixPath(contents)
        case _:
            return datetime.datetime.fromisoformat(contents)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return Freezer((), ()).freeze(state, 2**20)


def _set_generator_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(thaw(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = thaw(state)
    else:
        generator = generator or torch.Generator(state[0])
        generator.set_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8))
    return generator
