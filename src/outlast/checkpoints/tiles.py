"""How the pieces in a state's shards make up its whole tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from outlast.checkpoints.boxes import tiling_fault
from outlast.checkpoints.shards import Layout, Piece
from outlast.errors import CheckpointError

Box = tuple[slice, ...]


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


def overlap(one: Piece, other: Piece) -> tuple[Box, Box] | None:
    """Their common box, as each sees it."""
    in_one, in_other = [], []
    for a, a_size, b, b_size in zip(one.origin, one.shape, other.origin, other.shape, strict=True):
        start, end = max(a, b), min(a + a_size, b + b_size)
        if start >= end:
            return None
        in_one.append(slice(start - a, end - a))
        in_other.append(slice(start - b, end - b))
    return tuple(in_one), tuple(in_other)
