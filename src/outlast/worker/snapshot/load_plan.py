"""Plans how saved pieces fill this rank's tensors, however either side is sharded."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import Field, Layout, Piece
from outlast.checkpoints.tiles import Tiles, covered, overlap
from outlast.errors import CheckpointError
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
        self._staging = torch.empty(self.piece.size_bytes, dtype=torch.uint8)
        return self._staging

    def finish(self) -> None:
        if self._staging is not None:
            self.take(self._staging)
            self._staging = None

    def take(self, data: torch.Tensor) -> None:
        piece = tensors.typed(data, self.piece)
        self.target.copy_(piece if self.overlap is None else piece[self.overlap])


# Returns a tensor for the whole of which a piece is a part, given the saved device type.
Placer = Callable[[Piece, str], torch.Tensor]


class LoadPlan:
    """Decodes fields into tensors that are still empty, and lists the pieces that fill them."""

    def __init__(
        self,
        layouts: list[Layout],
        place: Placer,
        have: dict[str, torch.Tensor],
        *,
        whole: bool = True,
    ) -> None:
        self._place, self._whole = place, whole
        self._made = dict(have)
        self._tiles = Tiles(layouts, whole=whole)
        self.reads: list[ReadItem] = []

    def decode(self, saved: dict[str, Field]) -> dict[str, Any]:
        return codec.decode_fields(saved, self._get)

    def _get(self, name: str, device: str) -> torch.Tensor:
        if name not in self._made:
            stored = self._tiles.of(name)
            tensor = self._made[name] = self._place(stored[0].piece, device)
            data = tensors.local(tensor)
            # A rank that saves a DTensor for itself saves its shard as a whole tensor.
            is_shard = stored[0].piece.full_shape != tensor.shape
            ours = tensors.piece_of(name, data if is_shard else tensor)
            if not self._whole and covered(ours, (t.piece for t in stored)) != math.prod(
                ours.shape
            ):
                raise CheckpointError(f"the pieces at hand do not fill this rank's part of {name}")
            for part, offset, piece in stored:
                if common := overlap(piece, ours):
                    theirs, target = common[0], data[common[1]]
                    cut = None if target.shape == piece.shape else theirs
                    self.reads.append(ReadItem(part, offset, piece, target, cut))
        return self._made[name]


def new_tensor(piece: Piece, device: str) -> torch.Tensor:
    usable = device == "cuda" and torch.cuda.is_available()
    dtype = tensors.DTYPES[piece.dtype]
    return torch.empty(piece.full_shape, dtype=dtype, device=device if usable else "cpu")


def read_from(reader: CheckpointReader, files: list[str], reads: list[ReadItem]) -> None:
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
