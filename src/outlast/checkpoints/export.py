"""Reassembles a checkpoint's tensors from its shards, and writes them as one safetensors file."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from typing import BinaryIO, Protocol

import msgspec
import xxhash

from outlast.checkpoints import shards
from outlast.checkpoints.assembly import Assembly
from outlast.checkpoints.shards import Layout, Piece
from outlast.checkpoints.tiles import Tile, Tiles, overlap
from outlast.errors import OutlastError, UsageError, describe

_CHUNK_BYTES = 16 * 2**20


class ShardReader(Protocol):
    """A ``CheckpointReader``, or what presents a framework's checkpoint as one does a State's."""

    def layouts(self) -> dict[str, Layout]: ...

    def read(self, name: str, offset: int, length: int) -> bytes: ...


class WholeTensors:
    def __init__(self, reader: ShardReader) -> None:
        self._reader = reader
        self._digests: dict[str, bytes] = {}
        by_file = reader.layouts()
        self.files, self.layouts = list(by_file), list(by_file.values())
        self.tiles = Tiles(self.layouts)
        self.assembly = Assembly(self.layouts, self._same)

    def require(self, field: str) -> None:
        if field not in (fields := self.assembly.fields):
            raise UsageError(f"--field: there is no {field!r}; there are {', '.join(fields)}")

    def whole(self, name: str) -> Piece:
        piece = self.tiles.of(name)[0].piece
        return Piece(name, piece.dtype, piece.full_shape, (0,) * len(piece.shape), piece.full_shape)

    def chunks(self, name: str) -> Iterator[bytes | bytearray]:
        """Its bytes in row-major order, a few MiB or one row at a time."""
        tiles, whole = self.tiles.of(name), self.whole(name)
        if all(tile.piece.shape[1:] == whole.shape[1:] for tile in tiles):
            for tile in tiles:
                for start in range(0, tile.piece.size_bytes, _CHUNK_BYTES):
                    yield self._read(tile, start, min(_CHUNK_BYTES, tile.piece.size_bytes - start))
        elif whole.size_bytes:
            rows = max(_CHUNK_BYTES * whole.shape[0] // whole.size_bytes, 1)
            for first in range(0, whole.shape[0], rows):
                shape = (min(rows, whole.shape[0] - first), *whole.shape[1:])
                origin = (first, *whole.origin[1:])
                yield self._slab(tiles, msgspec.structs.replace(whole, shape=shape, origin=origin))

    def _same(self, one: str, other: str) -> bool:
        first, second = self.whole(one), self.whole(other)
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        return self._digest(one) == self._digest(other)

    def _digest(self, name: str) -> bytes:
        if name not in self._digests:
            checksum = xxhash.xxh3_128()
            for chunk in self.chunks(name):
                checksum.update(chunk)
            self._digests[name] = checksum.digest()
        return self._digests[name]

    def _slab(self, tiles: list[Tile], slab: Piece) -> bytearray:
        data, item = bytearray(slab.size_bytes), shards.ITEM_BYTES[slab.dtype]
        strides = [math.prod(slab.shape[axis + 1 :]) * item for axis in range(len(slab.shape))]
        for tile in tiles:
            if (common := overlap(tile.piece, slab)) is None:
                continue
            rows, box = common[0][0], common[1]
            row_bytes = tile.piece.size_bytes // tile.piece.shape[0]
            source = self._read(tile, rows.start * row_bytes, (rows.stop - rows.start) * row_bytes)
            run = tile.piece.shape[-1] * item
            indices = itertools.product(*(range(cut.start, cut.stop) for cut in box[:-1]))
            for number, index in enumerate(indices):
                at = sum(
                    i * stride for i, stride in zip((*index, box[-1].start), strides, strict=True)
                )
                data[at : at + run] = source[number * run : (number + 1) * run]
        return data

    def _read(self, tile: Tile, start: int, length: int) -> bytes:
        return self._reader.read(self.files[tile.part], tile.offset + start, length)


def write_safetensors(tensors: WholeTensors, file: BinaryIO, field: str | None) -> None:
    names = dict(sorted((tensors.assembly.public_name(name), name) for name in tensors.tiles))
    if field is not None:
        inside = [name for name in names if name == field or name.startswith(f"{field}.")]
        names = {name.removeprefix(f"{field}."): names[name] for name in inside}
    pieces = [msgspec.structs.replace(tensors.whole(old), name=new) for new, old in names.items()]
    metadata = {"format": "pt", "step": str(tensors.layouts[0].contents.step)}
    head, placed = shards.header(pieces, metadata)
    file.write(head)
    for piece, _ in placed:
        file.writelines(tensors.chunks(names[piece.name]))


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is whole."""
    draft = f"{path}.{os.urandom(4).hex()}.partial"
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise OutlastError(f"cannot write {describe(error).replace(draft, path)}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
