"""Python values as tagged JSON, with tensors set apart by name. Decoding runs no stored code."""

import base64
import collections
import math
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from outlast.checkpoints.shards import Field
from outlast.errors import CheckpointError, StateError

MAX_DEPTH = 64
Put = Callable[[str, torch.Tensor], str]  # Takes a path and a tensor; returns the tensor's name.
Get = Callable[[str, str], torch.Tensor]  # Takes a name, and a device type or "numpy".

_SEQUENCES: dict[type, str] = {
    tuple: "tuple",
    set: "set",
    frozenset: "frozenset",
    torch.Size: "size",
}
_MAPPINGS: dict[type, str] = {
    dict: "dict",
    collections.OrderedDict: "ordered_dict",
    collections.Counter: "counter",
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str, bool, tuple)}
_TYPES: dict[str, Any] = {tag: kind for kind, tag in (_SEQUENCES | _MAPPINGS).items()}


class Encoded(NamedTuple):
    """Wraps a tree that is already encoded, which ``encode`` then returns as it is."""

    tree: Any


def encode(value: Any, path: str, put: Put, depth: int = 0) -> Any:
    """The result shares nothing with ``value``."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"int": hex(value)}
    if kind is str:
        return value if value.isascii() else _text(value)
    if isinstance(value, torch.Tensor):
        name = put(path, value)
        return {"tensor": name} if value.is_cpu else {"device_tensor": [name, value.device.type]}
    if depth >= MAX_DEPTH:
        raise StateError(
            f"State field {path.partition('.')[0]!r} cannot be saved: it holds itself, or is nested"
            f" more than {MAX_DEPTH} deep"
        )
    depth += 1
    if kind in _MAPPINGS:
        return {_MAPPINGS[kind]: _pairs(value, path, put, depth)}
    if kind is list:
        return _items(value, path, put, depth)
    if kind in _SEQUENCES:
        return {_SEQUENCES[kind]: _items(value, path, put, depth)}
    if kind is collections.deque:
        return {"deque": [value.maxlen, _items(value, path, put, depth)]}
    if kind is collections.defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        factory = getattr(value.default_factory, "__name__", None)
        return {"default_dict": [factory, _pairs(value, path, put, depth)]}
    return _encode_leaf(value, path, put)


def _items(values: Any, path: str, put: Put, depth: int) -> list[Any]:
    return [encode(item, f"{path}.{i}", put, depth) for i, item in enumerate(values)]


def _pairs(mapping: Any, path: str, put: Put, depth: int) -> list[list[Any]]:
    """Every commit passes here for every tensor, so the usual keys and items take a short cut."""
    return [
        [
            key if type(key) is str and key.isascii() else encode(key, path, put, depth),
            item
            if item is None or type(item) is bool
            else encode(item, f"{path}.{key}", put, depth),
        ]
        for key, item in mapping.items()
    ]


def _text(value: str) -> Any:
    try:
        value.encode()
    except UnicodeEncodeError:  # A file name that is not UTF-8, say.
        return {"str": _base64(value.encode(errors="surrogatepass"))}
    return value


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _encode_leaf(value: Any, path: str, put: Put) -> Any:
    kind = type(value)
    if kind is Encoded:
        return value.tree
    if kind in (bytes, bytearray):
        return {kind.__name__: _base64(value)}
    if kind is complex:
        return {"complex": [str(value.real), str(value.imag)]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, pathlib.PurePosixPath):
        return {"path": _text(str(value))}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: str(value).removeprefix("torch.")}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSUMm":
        return {"numpy_scalar": [value.dtype.str, _base64(value.tobytes())]}
    if kind is np.ndarray and value.dtype.kind in "biufcSUMm":
        array = np.require(value, requirements=["C", "W"])
        if value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8:
            return {"numpy": put(path, torch.from_numpy(array))}
        raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
        return {"numpy_bytes": [put(path, raw), value.dtype.str, list(value.shape)]}
    hint = (
        "Make it a field of its own."
        if hasattr(value, "state_dict") and not isinstance(value, type)
        else "Use tensors and plain values, or give it state_dict() and load_state_dict()."
    )
    where = f" (at {path})" if "." in path else ""
    raise StateError(
        f"State field {path.partition('.')[0]!r} cannot be saved: it holds a"
        f" {kind.__name__}{where}. {hint}"
    )


def decode(tree: Any, get: Get) -> Any:
    """Tensors and arrays in the result share memory with those that ``get`` returned."""
    try:
        return _decode(tree, get)
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"a saved value is malformed: {error!r}") from None


def decode_fields(saved: dict[str, Field], get: Get) -> dict[str, Any]:
    """Decodes fields by name. An extra part of a field appears as ``field:part``."""
    trees = {name: item.tree for name, item in saved.items()}
    trees |= {f"{n}:{part}": tree for n, item in saved.items() for part, tree in item.extra.items()}
    return {name: decode(tree, get) for name, tree in trees.items()}


def _decode(tree: Any, get: Get) -> Any:
    if type(tree) is list:
        return [_decode(item, get) for item in tree]
    if type(tree) is not dict:
        return tree
    ((tag, body),) = tree.items()
    match tag:
        case "tensor":
            return get(body, "cpu")
        case "device_tensor":
            return get(*body)
        case "dict" | "ordered_dict" | "counter":
            return _TYPES[tag]({_decode(key, get): _decode(item, get) for key, item in body})
        case "tuple" | "set" | "frozenset" | "size":
            return _TYPES[tag](_decode(body, get))
        case "default_dict":
            factory = None if body[0] is None else _FACTORIES[body[0]]
            return collections.defaultdict(factory, _decode({"dict": body[1]}, get))
        case "deque":
            return collections.deque(_decode(body[1], get), body[0])
        case "float":
            return float(body)
        case "int":
            return int(body, 16)
        case "str":
            return base64.b64decode(body).decode(errors="surrogatepass")
        case "bytes":
            return base64.b64decode(body)
        case "bytearray":
            return bytearray(base64.b64decode(body))
        case "complex":
            return complex(float(body[0]), float(body[1]))
        case "range":
            return range(*body)
        case "path":
            return pathlib.Path(_decode(body, get))
        case "dtype" if isinstance(dtype := vars(torch).get(body), torch.dtype):
            return dtype
        case "device":
            return torch.device(body)
        case "numpy":
            return get(body, "numpy").numpy()
        case "numpy_bytes":
            return get(body[0], "numpy").numpy().view(np.dtype(body[1])).reshape(body[2])
        case "numpy_scalar":
            dtype, data = np.dtype(body[0]), base64.b64decode(body[1])
            return np.frombuffer(data, dtype)[0] if data else dtype.type()
    raise ValueError(f"unknown tag {tag}")
