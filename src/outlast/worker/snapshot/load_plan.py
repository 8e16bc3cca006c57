"""Plans how saved pieces fill this rank's tensors, however either side is sharded."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from outlast.checkpoints import assembly
from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import Field, Layout, Piece
from outlast.checkpoints.tiles import Tile, Tiles, overlap
from outlast.worker.fields import codec
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import tensors

_BATCH_BYTES = 256 * 2**20


@dataclass(eq=False, slots=True)
class ReadItem:
    """A stored piece that overlaps a tensor of ours."""

    part: int
    offset: int
    piece: Piece
    target: torch.Tensor  # The overlap, in our tensor.
    overlap: tuple[slice, ...] | None  # The overlap in the piece, or None for all of it.
    _staging: torch.Tensor | None = None

    def fits_in_place(self, *, on_host: bool) -> bool:
        target = self.target
        return self.overlap is None and target.is_contiguous() and (target.is_cpu or not on_host)

    def buffer(self, *, on_host: bool) -> torch.Tensor:
        """A flat byte buffer to read the piece into. It is our tensor itself where possible."""
        if self.fits_in_place(on_host=on_host):
            return tensors.as_bytes(self.target)
        self._staging = torch.empty(self.piece.size_bytes, dtype=torch.uint8, device="cpu")
        return self._staging

    def finish(self) -> None:
        if self._staging is not None:
            self.take(self._staging)
            self._staging = None

    def take(self, data: torch.Tensor) -> None:
        piece = tensors.typed(data, self.piece)
        self.target.copy_(piece if self.overlap is None else piece[self.overlap])


Fetch = Callable[[list[ReadItem]], None]
# Returns a tensor for the whole of which a piece is a part, given the saved device type.
Placer = Callable[[Piece, str], torch.Tensor]


class Index(Protocol):
    """Finds the stored pieces of tensors."""

    def prepare(self, names: Iterable[str]) -> None:
        """Announces the names that the other methods will be given."""

    def first(self, name: str) -> Tile:
        """Raises ``CheckpointError`` unless the tensor's pieces cover it exactly once."""

    def overlapping(self, boxes: Sequence[Piece]) -> list[list[Tile]]: ...


class TileIndex:
    """An ``Index`` of layouts that are all at hand."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._tiles = Tiles(layouts)
        self._checked: dict[str, list[Tile]] = {}
        self._grids: dict[str, _Grid] = {}

    def prepare(self, names: Iterable[str]) -> None:
        pass

    def first(self, name: str) -> Tile:
        if name not in self._checked:
            self._checked[name] = self._tiles.of(name)
        return self._checked[name][0]

    def overlapping(self, boxes: Sequence[Piece]) -> list[list[Tile]]:
        for name in {box.name for box in boxes if box.name not in self._grids}:
            self._grids[name] = _Grid(self._checked[name])
        return [self._grids[box.name].under(box) for box in boxes]


class _Grid:
    """A tensor, cut along each axis wherever a tile begins. Each cell lies in one tile."""

    def __init__(self, tiles: list[Tile]) -> None:
        tiles = [tile for tile in tiles if tile.piece.size_bytes]
        origins = zip(*(tile.piece.origin for tile in tiles), strict=True)
        self._cuts = [sorted(set(axis)) for axis in origins]
        self._tiles = {cell: tile for tile in tiles for cell in self._cells(tile.piece)}

    def under(self, box: Piece) -> list[Tile]:
        return list(dict.fromkeys(filter(None, map(self._tiles.get, self._cells(box)))))

    def _cells(self, box: Piece) -> Iterator[tuple[int, ...]]:
        return itertools.product(
            *(
                range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, start + size))
                for cuts, start, size in zip(self._cuts, box.origin, box.shape, strict=False)
            )
        )


class LoadPlan:
    """Decodes fields into tensors that are still empty, and lists the pieces that fill them."""

    def __init__(self, index: Index, place: Placer, have: dict[str, torch.Tensor]) -> None:
        self._index, self._place = index, place
        self._made = dict(have)
        self._divided: dict[Piece, torch.Tensor] = {}  # Ours, of what was saved in several pieces.
        self.reads: list[ReadItem] = []

    def decode(self, saved: dict[str, Field]) -> dict[str, Any]:
        self._index.prepare(_tensor_names(saved))
        values = codec.decode_fields(saved, self._get)
        divided, self._divided = self._divided, {}
        found = self._index.overlapping(list(divided))
        for (ours, data), tiles in zip(divided.items(), found, strict=True):
            self._read(ours, data, tiles)
        return values

    def _get(self, name: str, device: str) -> torch.Tensor:
        if name not in self._made:
            first = self._index.first(name)
            tensor = self._made[name] = self._place(first.piece, device)
            data = tensors.local(tensor)
            # A rank that saves a DTensor for itself saves its shard as a whole tensor.
            is_shard = first.piece.full_shape != tensor.shape
            ours = tensors.piece_of(name, data if is_shard else tensor)
            if first.piece.shape == first.piece.full_shape:
                self._read(ours, data, [first])
            else:
                self._divided[ours] = data
        return self._made[name]

    def _read(self, ours: Piece, data: torch.Tensor, tiles: list[Tile]) -> None:
        for part, offset, piece in tiles:
            if common := overlap(piece, ours):
                theirs, target = common[0], data[common[1]]
                cut = None if target.shape == piece.shape else theirs
                self.reads.append(ReadItem(part, offset, piece, target, cut))


def _tensor_names(saved: dict[str, Field]) -> Iterator[str]:
    found: dict[str, str] = {}
    for item in saved.values():
        assembly.renamed([item.tree, *item.extra.values()], lambda n: found.setdefault(n, n))
    yield from found


def new_tensor(piece: Piece, device: str) -> torch.Tensor:
    usable = device == "cuda" and torch.cuda.is_available()
    dtype = tensors.DTYPES[piece.dtype]
    return torch.empty(piece.full_shape, dtype=dtype, device=device if usable else "cpu")


def read_from(reader: CheckpointReader, files: Mapping[int, str], reads: list[ReadItem]) -> None:
    for batch in _batches(reads):
        buffers = [tensors.as_memory(read.buffer(on_host=True)) for read in batch]
        reader.fill((files[w.part], w.offset, b) for w, b in zip(batch, buffers, strict=True))
        for read in batch:
            read.finish()
        progress.beats += 1


def _batches(reads: list[ReadItem]) -> Iterator[list[ReadItem]]:
    """Bounds the memory for pieces that cannot be read in place, and the time between beats."""
    batch, size_bytes = [], 0
    for read in reads:
        batch.append(read)
        size_bytes += read.piece.size_bytes // (8 if read.fits_in_place(on_host=True) else 1)
        if size_bytes >= _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    yield batch
