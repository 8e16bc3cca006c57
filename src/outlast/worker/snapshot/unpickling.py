"""Reads pickles. One from storage may name only what runs no code when it is rebuilt."""

import dataclasses
import enum
import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch

from outlast.errors import CheckpointError

Resolve = Callable[[Any], Any]  # Gives the object of a persistent id.
Loads = Callable[[bytes, Resolve | None], Any]

_HARMLESS = {
    "builtins": "bool bytearray complex dict float frozenset int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "argparse": "Namespace",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "PosixPath PurePosixPath",
    "numpy": "dtype ndarray _frombuffer _reconstruct scalar",
    "torch": "Size device Replicate Shard _StridedShard",
}


def trusting(data: bytes, resolve: Resolve | None) -> Any:
    return _Unpickler(data, resolve, None).load()


def wary(*allowed: object) -> Loads:
    """The result raises ``CheckpointError`` for any other function, and for most classes."""
    return functools.partial(_load_warily, allowed)


def _load_warily(allowed: tuple[object, ...], data: bytes, resolve: Resolve | None) -> Any:
    return _Unpickler(data, resolve, [*allowed, *torch.serialization.get_safe_globals()]).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Resolve | None, allowed: list[object] | None) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve, self._allowed = resolve, allowed

    def persistent_load(self, key: Any) -> Any:
        assert self._resolve is not None
        return self._resolve(key)

    def find_class(self, module: str, name: str) -> Any:
        if self._allowed is None:
            return super().find_class(module, name)
        if (module, name) == ("builtins", "getattr"):
            return _member
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)  # It imports nothing.
        is_listed = name in _HARMLESS.get(module.partition(".")[0], "").split()
        is_allowed = any(found is each for each in self._allowed)
        if found is None or not (is_listed or is_allowed or _is_plain(found)):
            raise CheckpointError(
                f"it holds a {module}.{name}, which could run code when it is loaded. If you trust"
                " it, name it in torch.serialization.add_safe_globals"
            )
        return found


def _member(kind: object, name: str) -> enum.Enum:
    """Python 3.11 pickles the member of an enum as a call of ``getattr``."""
    if not (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        raise CheckpointError(f"it holds a method {name}, which could run code when it is loaded")
    return kind[name]


def _is_plain(found: object) -> bool:
    if not isinstance(found, type):
        return isinstance(found, torch.dtype)
    if dataclasses.is_dataclass(found):
        return not hasattr(found, "__post_init__")
    constructor = getattr(found, "__init__", None)
    return issubclass(found, enum.Enum) or constructor is dict.__init__
