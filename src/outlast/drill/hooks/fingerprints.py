"""Small summaries of large states, by which ``outlast drill`` compares two runs."""

import math
import re
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import xxhash

from outlast.protocol.values import Value

_MAX_NUMBERS = 1024
_MAX_DEPTH = 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+>$")


class Fingerprint(Value):
    """Equal digests mean equal bits. The rest says how far apart two unequal values are.

    ``sketch`` sums the tensors' elements into buckets by their position. The distance of two
    sketches is about that of the tensors, and the sketches of a tensor's shards add up to its own.
    """

    digest: int
    exact: int  # A digest of everything but floats, which rounding cannot change.
    numbers: list[float] = []
    sketch: list[float] = []
    squares: float = 0
    sharded: bool = False


def fingerprint(value: object, *, rank: int = 0) -> Fingerprint:
    walk = _Walk()
    walk.add("", value, 0)
    sketch: list[float] = []
    squares, sharded = 0.0, False
    if walk.tensors:
        from outlast.drill.hooks import sketches

        sketch, squares, sharded = sketches.sketch(walk.tensors, rank, walk.whole.update)
    digests = walk.whole.intdigest(), walk.exact.intdigest()
    return Fingerprint(*digests, walk.numbers, sketch, squares, sharded)


def merged(parts: list[Fingerprint]) -> Fingerprint:
    """The fingerprint of a sharded field, from those of all its ranks in order."""
    digest = xxhash.xxh3_64_intdigest(repr([part.digest for part in parts]).encode())
    sketch = [math.fsum(sums) for sums in zip(*(part.sketch for part in parts), strict=True)]
    squares = sum(part.squares for part in parts)
    return Fingerprint(digest, parts[0].exact, parts[0].numbers, sketch, squares)


class _Walk:
    def __init__(self) -> None:
        self.whole, self.exact = xxhash.xxh3_64(), xxhash.xxh3_64()
        self.numbers: list[float] = []
        self.tensors: dict[str, Any] = {}

    def add(self, path: str, value: Any, depth: int) -> None:
        torch = sys.modules.get("torch")
        if depth > _MAX_DEPTH:
            return
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            plain = torch is not None and value.ndim and value.dtype.kind == "f"
            value = torch.tensor(value) if torch and plain else value.tolist()
        if torch is not None and isinstance(value, torch.Tensor):
            self._add_tensor(path, value)
        elif isinstance(value, Mapping):
            for key in sorted(value, key=repr):
                self.add(f"{path}.{key}", value[key], depth + 1)
        elif isinstance(value, list | tuple | deque | set | frozenset):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            for index, item in enumerate(items):
                self.add(f"{path}.{index}", item, depth + 1)
        elif isinstance(value, float):
            self.whole.update(value.hex().encode())
            self.numbers += [value] * (len(self.numbers) < _MAX_NUMBERS)
        else:
            text = value if isinstance(value, bytes) else _ADDRESS.sub("", ascii(value)).encode()
            self._add_exactly(path, text)

    def _add_tensor(self, path: str, tensor: Any) -> None:
        from outlast.drill.hooks import sketches
        from outlast.worker.pytorch import tensors

        if not tensor.ndim:
            self.add(path, tensors.local(tensor).item(), 0)
        elif tensor.is_floating_point() or tensors.is_sharded(tensor):
            self.tensors[path] = tensor
        else:
            self._add_exactly(path, sketches.memory(tensor))

    def _add_exactly(self, path: str, data: bytes | memoryview) -> None:
        for digest in (self.whole, self.exact):
            digest.update(ascii(path).encode())
            digest.update(data)
