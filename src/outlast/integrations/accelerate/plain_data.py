"""Copies a script's small values into a form that can be compared, and stored without pickles."""

import datetime
import math
import random
from collections import deque
from collections.abc import Container, Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
Path = tuple[Any, ...]  # A scope, a variable, and then attributes or keys.
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, dict)}
_TENSOR_COST = 1024  # In bytes. Copying a tensor takes that long, however small it is.


class NotPlain(Exception):
    """The value is, or holds, an object of another kind."""


class TooLarge(Exception):
    pass


class Freezer:
    """Turns a value into a scalar, or into a tuple of a tag, ``in_place`` and the contents.

    Other variables may refer to an object that has been in its place since the loop began. Those
    are the ``old`` ones, and ``thaw`` fills them in place. With None, all count as old. Objects in
    ``foreign``, by id, are saved elsewhere.
    """

    def __init__(self, old: Mapping[Path, Any] | None, foreign: Container[int]) -> None:
        self._old, self._foreign = old, foreign
        self._left_bytes = 0
        self._are_old: dict[int, bool] = {}  # The containers so far, by id.
        self.seen: dict[Path, Any] = {}  # The mutable objects so far.

    def freeze(self, value: Any, limit_bytes: int, path: Path = ()) -> Any:
        self._left_bytes = limit_bytes
        try:
            return self._freeze(value, path)
        except RecursionError:
            raise NotPlain from None

    def _freeze(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) in self._foreign:
            raise NotPlain
        is_old = self._old is None or self._old.get(path) is value
        self.seen[path] = value
        if isinstance(value, list | set | dict | deque):
            return self._container(value, path, is_old=is_old)
        if kind is tuple:
            return "tuple", False, self._items(value, path)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.is_leaf and value.requires_grad and not is_old:
                raise NotPlain  # An optimizer may hold it.
            return "tensor", is_old, self._tensor(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
            self._spend(value.nbytes)
            tag = "array" if isinstance(value, np.ndarray) else "number"
            return tag, is_old, [value.dtype.str, value.shape, value.tobytes()]
        if isinstance(value, GENERATORS) and (is_old or kind is torch.Generator):
            return "generator", is_old, generator_state(value)
        if kind is PosixPath or kind is datetime.datetime:
            return kind.__name__, False, str(value)
        raise NotPlain

    def _container(self, value: Any, path: Path, *, is_old: bool) -> Any:
        # A resume could not make it of another class, nor make two places share it.
        is_shared = id(value) in self._are_old and not (is_old and self._are_old[id(value)])
        if is_shared or not (is_old or type(value) in _CONTAINERS.values()):
            raise NotPlain
        self._are_old[id(value)] = is_old
        if not isinstance(value, dict):
            return "set" if isinstance(value, set) else "list", is_old, self._items(value, path)
        if any(isinstance(key, torch.Tensor) for key in value):
            raise NotPlain
        keys = self._items(value, (*path, None))
        return "dict", is_old, [keys, self._items(value.values(), path, value)]

    def _items(self, items: Any, path: Path, keys: Any = None) -> list[Any]:
        self._spend(8 * len(items))
        if set(map(type, items)) <= SCALARS:
            return list(items)
        places = enumerate(items) if keys is None else zip(keys, items, strict=True)
        return [self._freeze(item, (*path, key)) for key, item in places]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            raise NotPlain
        self._spend(_TENSOR_COST + tensor.nbytes)
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes()
        return [tensor.dtype, tuple(tensor.shape), tensor.device.type, data]

    def _spend(self, size_bytes: int) -> None:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise TooLarge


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


def is_finite(frozen: Any) -> bool:
    if type(frozen) is not tuple:
        return type(frozen) is not float or math.isfinite(frozen)
    tag, _, contents = frozen
    match tag:
        case "dict" | "list" | "tuple" | "set":
            return all(map(is_finite, contents[1] if tag == "dict" else contents))
        case "tensor":
            return bool(thaw(frozen).isfinite().all())
        case "array" | "number":
            value = thaw(frozen)
            return value.dtype.kind not in "fc" or bool(np.isfinite(value).all())
        case _:
            return True


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return Freezer({}, ()).freeze(state, 2**20)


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
