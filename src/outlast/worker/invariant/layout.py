"""Where each gradient lies in the buffers that the ranks exchange, and how those are cut up."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from outlast.worker.invariant.parameters import Form, Gradient
from outlast.worker.pytorch import torch_private

# A kernel may sum in another order at another alignment, so each gradient starts as a tensor of its
# own would.
_ALIGNMENT_BYTES = 512


class Piece(NamedTuple):
    number: int  # Of the parameter.
    source: slice  # In its flat gradient.
    target: slice  # In the chunk.


class Chunk(NamedTuple):
    """A stretch of one buffer that is exchanged as a whole. Each rank adds up an equal slice."""

    dtype: torch.dtype
    place: slice
    pieces: list[Piece]


class Layout:
    """It has no bearing on the result, since every element is added up by itself."""

    def __init__(
        self, numbers: Iterable[int], forms: Sequence[Form], ranks: int, chunk_bytes: int
    ) -> None:
        self.numbers = frozenset(numbers)
        self._places: dict[int, tuple[torch.dtype, slice]] = {}
        self._lengths: dict[torch.dtype, int] = {}
        self._buffers: dict[torch.dtype, torch.Tensor] = {}
        self._users_when_free: list[int] = []
        pieces: dict[tuple[torch.dtype, int], list[Piece]] = {}
        for number in sorted(self.numbers, reverse=True):  # Gradients arrive in about this order.
            dtype = forms[number].dtype.to_real()
            unit = _ALIGNMENT_BYTES // dtype.itemsize
            start = _round_up(self._lengths.get(dtype, 0), unit)
            stop = self._lengths[dtype] = start + forms[number].length
            self._places[number] = dtype, slice(start, stop)
            width = _round_up(chunk_bytes // dtype.itemsize, unit * ranks)
            for at in range(start - start % width, stop, width):
                low, high = max(start, at), min(stop, at + width)
                piece = Piece(number, slice(low - start, high - start), slice(low - at, high - at))
                pieces.setdefault((dtype, at), []).append(piece)
        self.chunks: list[Chunk] = []
        for (dtype, at), each in sorted(pieces.items(), key=lambda item: -item[1][-1].number):
            unit = _ALIGNMENT_BYTES // dtype.itemsize
            stop = at + _round_up(max(each[-1].target.stop, 1), unit * ranks)
            self._lengths[dtype] = max(self._lengths[dtype], stop)
            self.chunks.append(Chunk(dtype, slice(at, stop), each))

    def buffers(self, device: torch.device) -> dict[torch.dtype, torch.Tensor]:
        """The last ones again, unless the script still has gradients that lie in them."""
        users = torch_private.storage_users(list(self._buffers.values()))
        if not users or users != self._users_when_free:
            self._buffers = {}
            for dtype, length in self._lengths.items():
                self._buffers[dtype] = torch.zeros(length, dtype=dtype, device=device)
            self._users_when_free = torch_private.storage_users(list(self._buffers.values()))
        return self._buffers

    def read(self, numbers: Iterable[int]) -> Gradient:
        return {n: self._buffers[self._places[n][0]][self._places[n][1]] for n in numbers}


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
