"""A checkpoint's saved values as a tree, searched by dotted keys such as ``progress.step``.

The tree is never flattened: shared parts would multiply.
"""

import math
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from outlast.verification.readers.files import Damage, clip
from outlast.verification.readers.pickles import MAX_DEPTH, InertObject

MAX_DIMENSIONS = 64
MISSING = object()
_SCALARS = {
    "BOOL": "?", "U8": "B", "I8": "b", "U16": "H", "I16": "h", "U32": "I", "I32": "i",
    "U64": "Q", "I64": "q", "F16": "e", "F32": "f", "F64": "d", "BF16": "f",
}  # fmt: skip
_NUMPY_KINDS = ("b", "u", "i", "f")


class Lazy:
    """A part that is read only when a key leads to it."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load, self._value = load, MISSING

    def get(self) -> Any:
        if self._value is MISSING:
            self._value = self._load()
        return self._value


class Tensor(NamedTuple):
    """``dtype`` is as safetensors spells it. ``read(length)`` gives its first bytes."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int], bytes] | None = None

    def item(self) -> object:
        """Its number, if it holds just one; otherwise itself."""
        if self.read is None or self.dtype not in _SCALARS or math.prod(self.shape) != 1:
            return self
        if self.dtype == "BF16":
            return struct.unpack("<f", b"\0\0" + self.read(2))[0]
        layout = struct.Struct(f"<{_SCALARS[self.dtype]}")
        return layout.unpack(self.read(layout.size))[0]


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def dimensions(value: Any) -> tuple[int, ...]:
    """A shape or an origin, from a sequence or a ``torch.Size``."""
    if type(value) is InertObject and value.args:
        value = value.args[0]
    if type(value) not in (tuple, list) or len(value) > MAX_DIMENSIONS:
        raise Damage(f"has a shape that is not a list of at most {MAX_DIMENSIONS} sizes")
    if not all(map(is_count, value)):
        raise Damage("has a shape with an impossible size")
    return tuple(value)


def unwrap(value: Any) -> Any:
    """What an ``InertObject`` or a ``Lazy`` holds: its items, or else its attributes."""
    for _ in range(MAX_DEPTH):
        if type(value) is Lazy:
            value = value.get()
        elif type(value) is not InertObject:
            break
        elif value.entries is not None:
            value = value.entries
        elif type(value.state) is dict:
            value = value.state
        elif type(value.state) is tuple and [*map(type, value.state[1:3])] == [dict]:
            value = value.state[1]  # A class with slots.
        elif value.name == "collections.Counter" and value.args:
            value = value.args[0]
        else:
            break
    return value


def branches(value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) is dict:
        return ((str(key), item) for key, item in value.items() if type(key) is not InertObject)
    if type(value) in (list, tuple):
        return ((str(index), item) for index, item in enumerate(value))
    return ()


def _along_key(tree: Any, key: str) -> Iterator[tuple[str, str, Any]]:
    """Each branch that hangs off the way to ``key``, with the part of ``key`` that is left."""
    pending, seen = deque([(tree, key)]), {}
    while pending:
        node, rest = pending.popleft()
        node = unwrap(node)
        if (id(node), rest) in seen:
            continue
        seen[id(node), rest] = node  # Kept, so that its id stays its own.
        for name, item in branches(node):
            yield rest, name, item
            if rest.startswith(name) and rest[len(name) : len(name) + 1] == ".":
                pending.append((item, rest[len(name) + 1 :]))


def has_prefix(tree: Any, prefix: str) -> bool:
    return any(name.startswith(rest) for rest, name, _ in _along_key(tree, prefix))


def find(tree: Any, key: str) -> Any:
    """The value, or ``MISSING``. A tensor of one element is that number."""
    return next(
        (plain(item) for rest, name, item in _along_key(tree, key) if name == rest), MISSING
    )


def neighbours(tree: Any, key: str) -> list[str]:
    """The keys that exist where the way to ``key`` ends."""
    near: dict[str, None] = {}
    left = len(key)
    for rest, name, _ in _along_key(tree, key):
        if len(rest) < left:
            near, left = {}, len(rest)
        if len(rest) == left and len(near) < 2000:
            near[key[: len(key) - left] + clip(name)] = None
    return list(near)


def plain(value: Any) -> Any:
    value = unwrap(value)
    if type(value) is Tensor:
        return value.item()
    if type(value) is not InertObject or not value.args:
        return value
    if value.name.endswith(".multiarray.scalar"):
        return _numpy_scalar(value)
    if value.name.startswith("pathlib.") and len(value.args) < 100:
        parts = [clip(part, 4096) for part in value.args if type(part) is str]
        return "/".join(parts).replace("//", "/", 1)
    return value


def _numpy_scalar(record: InertObject) -> object:
    match record.args:
        case (InertObject(args=(str(code), *_)), bytes(data)):
            return numpy_number(code, data)
        case (
            InertObject(args=(str(code), *_)),
            InertObject(args=(str(text), *_)),
        ):  # Protocol 2's bytes.
            return numpy_number(code, text[:9].encode("latin-1", "replace"))
    return record


def numpy_number(code: str, data: bytes) -> object:
    """``code`` is numpy's, such as ``i8``."""
    if code[:1] not in _NUMPY_KINDS or code[1:] != str(len(data)):
        return InertObject("numpy scalar")
    dtype = "BOOL" if code == "b1" else f"{code[0].upper()}{8 * len(data)}"
    return Tensor(dtype, (), lambda _: data).item()


def show(value: Any) -> str:
    """Briefly, whatever its size."""
    match value:
        case Tensor():
            return f"a tensor of shape {list(value.shape)}"
        case InertObject():
            return f"a {clip(value.name)}"
        case dict() | list() | tuple():
            return f"a {type(value).__name__} of {len(value)}"
        case str() | bytes():
            return repr(value[:100])
        case int() if value.bit_length() > 1000:
            return "a very large number"
    return clip(repr(value))
