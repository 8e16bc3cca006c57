"""One part of a state as a safetensors file: the one byte format of memory and storage.

The header's metadata holds the rest of the state, and where each piece lies in its full tensor.
``docs/formats.md`` specifies it.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from outlast.checkpoints.checksummed import FORMAT_VERSION, NewerFormat
from outlast.errors import CheckpointError, StateError

MAX_HEADER_BYTES = 100_000_000  # Stock safetensors refuses more.
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64

ITEM_BYTES = {
    "BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1,
    "F8_E4M3FNUZ": 1, "F8_E5M2FNUZ": 1,
    "U16": 2, "I16": 2, "F16": 2, "BF16": 2,
    "U32": 4, "I32": 4, "F32": 4,
    "U64": 8, "I64": 8, "F64": 8, "C64": 8,
}  # fmt: skip


class Piece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A tensor, or a box cut from one."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    origin: tuple[int, ...]
    full_shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


# What another number of workers does with a field that each rank has saved for itself.
Resize = Literal["keep", "refuse", "shards", "first", "merge", "mean"]


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str  # module, optimizer, object or value
    tree: Any
    members: list[list[str]] = []  # An optimizer's parameters, by group.
    extra: dict[str, Any] = {}  # Trees of what its state dict leaves out.
    settings: dict[str, str] = {}  # As the run began.
    in_loop: list[str] = []  # The attributes of a module that the loop has set.
    wrapped: list[str] | None = None  # Its frozen weights when DDP last wrapped it.
    habits: dict[str, bool] = {}  # What the loop does with the gradients that a commit finds.
    zeroed: list[str] = []  # Parameters whose gradient is to be zero, and not None.
    overwritten: bool = False  # Some rank's first weights were replaced by rank 0's.
    resize: Resize = "keep"


class Contents(msgspec.Struct, frozen=True, omit_defaults=True):
    """All of a part that is not tensor data. A stage's first part has its ``shared`` fields."""

    version: int
    step: int
    seed: int
    rank: int
    shared: dict[str, Field] = {}
    own: dict[str, Field] = {}
    full_shapes: dict[str, tuple[int, ...]] = {}
    stage: int = 0


class Layout(msgspec.Struct, frozen=True):
    contents: Contents
    pieces: list[tuple[Piece, int]]  # Each with its offset in the file, in file order.
    size_bytes: int


class _Versioned(msgspec.Struct):
    version: int


class HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class ChunkOrigin(msgspec.Struct, gc=False):
    saved_offsets: tuple[int, ...]


def file_name(part: int, parts: int) -> str:
    return f"shard-{part:05d}-of-{parts:05d}.safetensors"


def lay_out(contents: Contents, pieces: list[Piece]) -> tuple[bytes, Layout]:
    """Returns the file's first bytes, and where the pieces go."""
    cut = {piece.name: piece.full_shape for piece in pieces if piece.shape != piece.full_shape}
    contents = msgspec.structs.replace(contents, full_shapes=cut)
    origins = {piece.name: ChunkOrigin(piece.origin) for piece in pieces}
    metadata = {
        "format": "pt",
        "outlast": msgspec.json.encode(contents).decode(),
        "DCP_SHARDING_INFO": msgspec.json.encode(origins).decode(),
    }
    head, placed = header(pieces, metadata)
    if len(head) > MAX_HEADER_BYTES:
        raise StateError(
            f"the plain values of this State take {len(head) // 10**6} MB, and a checkpoint holds"
            f" {MAX_HEADER_BYTES // 10**6} MB of them. Keep large data in tensors or numpy arrays."
        )
    return head, Layout(contents, placed, len(head) + sum(piece.size_bytes for piece in pieces))


def header(pieces: list[Piece], metadata: dict[str, str]) -> tuple[bytes, list[tuple[Piece, int]]]:
    """A safetensors header, and the pieces in file order with their offsets."""
    entries: dict[str, object] = {"__metadata__": metadata}
    placed, end = [], 0
    # safetensors allows no gaps, so only this order aligns every piece to its item size.
    for piece in sorted(pieces, key=lambda piece: -ITEM_BYTES[piece.dtype]):
        placed.append((piece, end))
        entries[piece.name] = HeaderEntry(
            piece.dtype, piece.shape, (end, end := end + piece.size_bytes)
        )
    text = msgspec.json.encode(entries)
    text += b" " * (-(len(text) + _LENGTH.size) % _ALIGNMENT)
    head = _LENGTH.pack(len(text)) + text
    return head, [(piece, len(head) + start) for piece, start in placed]


def read_layout(read: Callable[[int, int], bytes], path: str) -> Layout:
    """Parses a header through ``read(offset, length)``."""
    try:
        (length,) = _LENGTH.unpack(read(0, _LENGTH.size))
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length} bytes")
        header = msgspec.json.decode(read(_LENGTH.size, length), type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop("__metadata__"), type=dict[str, str])
        version = msgspec.json.decode(metadata["outlast"], type=_Versioned).version
        if version > FORMAT_VERSION:
            raise NewerFormat.of(path, version, FORMAT_VERSION)
        contents = msgspec.json.decode(metadata["outlast"], type=Contents)
        origins = msgspec.json.decode(metadata["DCP_SHARDING_INFO"], type=dict[str, ChunkOrigin])
        decoder = msgspec.json.Decoder(HeaderEntry)
        stored = sorted(
            ((name, decoder.decode(raw)) for name, raw in header.items()),
            key=lambda item: item[1].data_offsets,
        )
        pieces, end = [], 0
        for name, item in stored:
            full_shape = contents.full_shapes.get(name, item.shape)
            piece = Piece(name, item.dtype, item.shape, origins[name].saved_offsets, full_shape)
            if item.data_offsets != (end, end + piece.size_bytes) or not _fits(piece):
                raise ValueError(f"tensor {name} lies outside its bounds")
            pieces.append((piece, _LENGTH.size + length + end))
            end += piece.size_bytes
    except NewerFormat:  # It is a ValueError too.
        raise
    except (ValueError, KeyError, RecursionError, struct.error, msgspec.MsgspecError) as error:
        raise CheckpointError(f"{path} is not a shard of an Outlast state: {error}") from None
    return Layout(contents, pieces, _LENGTH.size + length + end)


def _fits(piece: Piece) -> bool:
    boxes = zip(piece.origin, piece.shape, piece.full_shape, strict=True)
    return all(start >= 0 and size >= 0 and start + size <= full for start, size, full in boxes)


def share_out(sizes: dict[str, int], parts: int) -> dict[str, int]:
    """Gives each name a part, so that all hold about as many bytes. All ranks agree on it."""
    total, before = max(sum(sizes.values()), 1), 0
    shares = {}
    for name in sorted(sizes):
        shares[name] = min((2 * before + sizes[name]) * parts // (2 * total), parts - 1)
        before += sizes[name]
    return shares
