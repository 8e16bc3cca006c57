"""How the pieces in a state's shards make up its whole tensors."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from outlast.checkpoints.shards import Layout, Piece
from outlast.errors import CheckpointError

Slices = tuple[slice, ...]
Box = tuple[tuple[int, ...], tuple[int, ...]]  # Its origin and its shape.
_PRIME = 2**127 - 1
_random = random.Random()  # Not the global one, which the caller may have seeded.


class Tile(NamedTuple):
    part: int
    offset: int
    piece: Piece


class Tiles:
    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._by_name: dict[str, list[Tile]] = {}
        for part, layout in enumerate(layouts):
            for piece, offset in layout.pieces:
                self._by_name.setdefault(piece.name, []).append(Tile(part, offset, piece))

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def of(self, name: str) -> list[Tile]:
        """In order of origin, and checked to cover the tensor exactly once."""
        if name not in self._by_name:
            raise CheckpointError(f"the tensor {name} is in none of the shards")
        tiles = sorted(self._by_name[name], key=lambda tile: tile.piece.origin)
        pieces, first = [tile.piece for tile in tiles], tiles[0].piece
        alike = all((p.dtype, p.full_shape) == (first.dtype, first.full_shape) for p in pieces)
        boxes = [(piece.origin, piece.shape) for piece in pieces]
        if not alike or tiling_fault(first.full_shape, boxes):
            raise CheckpointError(f"the pieces of the tensor {name} do not tile it")
        return tiles


def overlap(one: Piece, other: Piece) -> tuple[Slices, Slices] | None:
    """Their common box, as each sees it."""
    in_one, in_other = [], []
    for a, a_size, b, b_size in zip(one.origin, one.shape, other.origin, other.shape, strict=True):
        start, end = max(a, b), min(a + a_size, b + b_size)
        if start >= end:
            return None
        in_one.append(slice(start - a, end - a))
        in_other.append(slice(start - b, end - b))
    return tuple(in_one), tuple(in_other)


def tiling_fault(shape: tuple[int, ...], boxes: Sequence[Box]) -> str | None:
    """Says why the boxes do not cover the shape exactly once, if so. It takes linear time."""
    for origin, size in boxes:
        if not len(origin) == len(size) == len(shape):
            return "a chunk has the wrong number of dimensions"
        if 0 not in size and any(
            a + n > end for a, n, end in zip(origin, size, shape, strict=True)
        ):
            return f"the chunk at {list(origin)} reaches outside the shape {list(shape)}"
    covered, whole = sum(math.prod(size) for _, size in boxes), math.prod(shape)
    if covered != whole:
        return f"its chunks hold {covered} elements, and its shape {list(shape)} has {whole}"
    if len(boxes) > 1 and not _same_measure(shape, boxes):
        return "its chunks overlap, and leave a gap"
    return None


def _same_measure(shape: tuple[int, ...], boxes: Sequence[Box]) -> bool:
    """Compares the volumes again, with every axis stretched at random between its cuts.

    A tiling keeps the equality under any stretching. Anything else makes the difference a nonzero
    polynomial in the cuts, which a random point misses but for a chance below 2**-120.
    """
    axes: list[dict[int, int]] = [defaultdict(lambda: _random.getrandbits(127)) for _ in shape]

    def volume(origin: tuple[int, ...], size: tuple[int, ...]) -> int:
        product = 1
        for cuts, start, length in zip(axes, origin, size, strict=True):
            product = product * (cuts[start + length] - cuts[start]) % _PRIME
        return product

    return sum(volume(*box) for box in boxes) % _PRIME == volume((0,) * len(shape), shape)
