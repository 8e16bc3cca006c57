"""Finds the stored pieces of tensors, when the parts' layouts lie on different ranks.

Each name has a keeper, by its hash. The parts' servers tell it their pieces, and the ranks ask it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import xxhash

from outlast.checkpoints.shards import Contents, Layout, Piece
from outlast.checkpoints.tiles import Tile
from outlast.errors import CheckpointError
from outlast.worker.snapshot.load_plan import TileIndex
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.readers.questions import ask

T = TypeVar("T")
_Question = tuple[list[Tile], list[str]]  # It either tells of pieces, or asks about names.
_First = Tile | str  # Or else what is wrong with that tensor.
_NO_CONTENTS = Contents(0, 0, 0, 0)


class Directory:
    """An ``Index`` for ``LoadPlan``. All ranks call ``prepare`` and ``overlapping`` together."""

    def __init__(
        self,
        exchange: Exchange,
        served: Mapping[int, Layout],
        at_hand: Mapping[int, Layout],
        *,
        repeats: bool = False,
    ) -> None:
        """With ``repeats``, several parts may hold the same piece."""
        self._exchange, self._repeats = exchange, repeats
        self._served = _tiles(served)
        self._firsts: dict[str, _First] = {
            tile.piece.name: tile
            for tile in _tiles(at_hand)
            if tile.piece.shape == tile.piece.full_shape
        }
        self._kept: TileIndex | None = None

    def prepare(self, names: Iterable[str]) -> None:
        unknown = self._by_keeper((name for name in names if name not in self._firsts), str)
        told = self._by_keeper([] if self._kept else self._served, lambda tile: tile.piece.name)
        questions: list[tuple[int, _Question]] = [(to, ([], each)) for to, each in unknown.items()]
        questions += [(to, (tiles, [])) for to, tiles in told.items()]
        answers = ask(self._exchange, questions, self._answer_firsts, (_Question, list[_First]))
        for asked, firsts in zip(unknown.values(), answers, strict=False):
            self._firsts.update(zip(asked, firsts, strict=True))

    def first(self, name: str) -> Tile:
        if isinstance(found := self._firsts[name], str):
            raise CheckpointError(found)
        return found

    def overlapping(self, boxes: Sequence[Piece]) -> list[list[Tile]]:
        def answer(asked: list[tuple[list[Piece], list[int]]]) -> list[list[list[Tile]]]:
            assert self._kept is not None
            return [self._kept.overlapping(theirs) for theirs, _ in asked]

        questions = list(self._by_keeper(boxes, lambda box: box.name).items())
        answers = ask(self._exchange, questions, answer, (list[Piece], list[list[Tile]]))
        found: dict[Piece, list[Tile]] = {}
        for (_, asked), tiles in zip(questions, answers, strict=True):
            found.update(zip(asked, tiles, strict=True))
        return [found[box] for box in boxes]

    def _answer_firsts(self, asked: list[tuple[_Question, list[int]]]) -> list[list[_First]]:
        kept = self._kept = self._kept or self._index([t for (told, _), _ in asked for t in told])

        def first(name: str) -> _First:
            try:
                return kept.first(name)
            except CheckpointError as error:
                return str(error)

        return [list(map(first, names)) for (_, names), _ in asked]

    def _index(self, tiles: list[Tile]) -> TileIndex:
        tiles.sort(key=lambda tile: tile.part)
        pieces: list[list[tuple[Piece, int]]] = [
            [] for _ in range(tiles[-1].part + 1 if tiles else 0)
        ]
        seen: set[Piece] = set()
        for part, offset, piece in tiles:
            if not (self._repeats and piece in seen):
                seen.add(piece)
                pieces[part].append((piece, offset))
        return TileIndex(Layout(_NO_CONTENTS, each, 0) for each in pieces)

    def _by_keeper(self, items: Iterable[T], name: Callable[[T], str]) -> dict[int, list[T]]:
        found: dict[int, list[T]] = defaultdict(list)
        for item in items:
            found[xxhash.xxh32_intdigest(name(item).encode()) % self._exchange.world_size].append(
                item
            )
        return found


def _tiles(layouts: Mapping[int, Layout]) -> list[Tile]:
    return [Tile(p, at, piece) for p, layout in layouts.items() for piece, at in layout.pieces]
