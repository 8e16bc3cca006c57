"""Plans how saved pieces become this rank's tensors, whatever the number of parts on either side."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import Field, Layout, Piece
from outlast.errors import CheckpointError
from outlast.worker import codec, tensors
from outlast.worker.probe import vitals

_BATCH_BYTES = 256 * 2**20


@dataclass(eq=False, slots=True)
class Want:
    """A stored piece that overlaps a tensor of ours."""

    part: int
    offset: int
    piece: Piece
    target: torch.Tensor  # The overlap, in our tensor.
    overlap: tuple[slice, ...] | None  # The same in the piece, unless it is all of it.
    _landing: torch.Tensor | None = None

    def buffer(self, *, on_host: bool) -> torch.Tensor:
        """Flat bytes for the piece to arrive in: our tensor itself, where that can be."""
        target = self.target
        if self.overlap is None and target.is_contiguous() and (target.is_cpu or not on_host):
            return tensors.as_bytes(target)
        self._landing = torch.empty(self.piece.size_bytes, dtype=torch.uint8)
        return self._landing

    def finish(self) -> None:
        if self._landing is not None:
            self.take(self._landing)
            self._landing = None

    def take(self, data: torch.Tensor) -> None:
        piece = tensors.typed(data, self.piece)
        self.target.copy_(piece if self.overlap is None else piece[self.overlap])


Placer = Callable[
    [Piece, str], torch.Tensor
]  # Gives a tensor for a piece's whole, on a device type.


class Assembly:
    """Decodes fields into tensors that are still empty, and lists the pieces that fill them."""

    def __init__(self, layouts: list[Layout], place: Placer, have: dict[str, torch.Tensor]) -> None:
        self._place = place
        self._made = dict(have)
        self._pieces: dict[str, list[tuple[int, int, Piece]]] = {}
        for part, layout in enumerate(layouts):
            for piece, offset in layout.pieces:
                self._pieces.setdefault(piece.name, []).append((part, offset, piece))
        self.wants: list[Want] = []

    def decode(self, saved: dict[str, Field]) -> dict[str, Any]:
        return {name: codec.decode(item.tree, self._get) for name, item in saved.items()}

    def _get(self, name: str, device: str) -> torch.Tensor:
        if name not in self._made:
            stored = self._pieces.get(name, [])
            _check_tiling(name, [piece for _, _, piece in stored])
            tensor = self._made[name] = self._place(stored[0][2], device)
            ours, data = tensors.piece_of(name, tensor), tensors.local(tensor)
            for part, offset, piece in stored:
                if overlap := _overlap(piece, ours):
                    theirs, mine = overlap[0]
                    whole = data[mine].shape == piece.shape
                    self.wants.append(
                        Want(part, offset, piece, data[mine], None if whole else theirs)
                    )
        return self._made[name]


def new_tensor(piece: Piece, device: str) -> torch.Tensor:
    usable = device == "cuda" and torch.cuda.is_available()
    dtype = tensors.DTYPES[piece.dtype]
    return torch.empty(piece.full_shape, dtype=dtype, device=device if usable else "cpu")


def read_from(reader: CheckpointReader, files: list[str], wants: list[Want]) -> None:
    for batch in _batches(wants):
        buffers = [tensors.as_memory(want.buffer(on_host=True)) for want in batch]
        reader.fill((files[w.part], w.offset, b) for w, b in zip(batch, buffers, strict=True))
        for want in batch:
            want.finish()
        vitals.beats += 1


def _batches(wants: list[Want]) -> Iterator[list[Want]]:
    """Bounds the memory of pieces that cannot be read in place."""
    batch, size_bytes = [], 0
    for want in wants:
        batch.append(want)
        size_bytes += want.piece.size_bytes
        if size_bytes >= _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    yield batch


def _overlap(one: Piece, other: Piece) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """The common box as seen from each, in a list that is empty if there is none."""
    in_one, in_other = [], []
    for a, a_size, b, b_size in zip(one.origin, one.shape, other.origin, other.shape, strict=True):
        start, end = max(a, b), min(a + a_size, b + b_size)
        if start >= end:
            return []
        in_one.append(slice(start - a, end - a))
        in_other.append(slice(start - b, end - b))
    return [(tuple(in_one), tuple(in_other))]


def _check_tiling(name: str, pieces: list[Piece]) -> None:
    if not pieces:
        raise CheckpointError(f"the tensor {name} is in none of the shards")
    first = pieces[0]
    alike = all((p.dtype, p.full_shape) == (first.dtype, first.full_shape) for p in pieces)
    volume = sum(math.prod(piece.shape) for piece in pieces)
    if not alike or volume != math.prod(first.full_shape) or _any_overlap(pieces):
        raise CheckpointError(f"the pieces of the tensor {name} do not tile it")


def _any_overlap(pieces: list[Piece]) -> bool:
    ordered = sorted((p for p in pieces if math.prod(p.shape)), key=lambda piece: piece.origin)
    for index, piece in enumerate(ordered):
        for later in itertools.islice(ordered, index + 1, None):
            if piece.origin and later.origin[0] >= piece.origin[0] + piece.shape[0]:
                break
            if _overlap(piece, later):
                return True
    return False
