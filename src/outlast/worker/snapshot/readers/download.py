"""Copies a checkpoint's files to every node, so that storage gives each byte only once."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch

from outlast.checkpoints import folders
from outlast.checkpoints.manifest import MANIFEST, SEGMENT_BYTES, CheckpointReader, read_manifest
from outlast.storage.base import Storage
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import tensors
from outlast.worker.snapshot.peer_transfer import Exchange, Move
from outlast.worker.snapshot.readers.stored import together

ROUND_BYTES = 256 * 2**20


class _Segment(NamedTuple):
    file: str
    start: int
    size_bytes: int


def download(exchange: Exchange, storage: Storage, folder: str, target: str | None) -> None:
    """All ranks call it, and those with a ``target`` get the files there.

    The ranks take turns at reading. What one of them finds damaged or cannot read, all raise.
    """
    rank, size = exchange.rank, exchange.world_size
    found = together(exchange, lambda: _survey(storage, folder) if rank == 0 else None)
    manifest, sizes = msgspec.msgpack.decode(
        exchange.broadcast(found, 0), type=tuple[bytes, dict[str, int]]
    )
    reader, everyone = CheckpointReader(storage, folder, manifest), frozenset(range(size))

    def read(ours: dict[_Segment, torch.Tensor]) -> None:
        requests = [(each.file, each.start, tensors.as_memory(data)) for each, data in ours.items()]
        reader.fill(request for request in requests if request[0] in reader.manifest.files)
        for name, start, memory in requests:
            if name not in reader.manifest.files:
                storage.read_into(f"{folder}/{name}", start, memory)

    if target is not None:
        for name in (*sizes, MANIFEST):
            os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
            with open(f"{target}/{name}", "wb") as file:
                file.write(manifest if name == MANIFEST else b"")
    turns = itertools.cycle(range(size))
    for segments in _rounds(reader, sizes):
        data = {s: torch.empty(s.size_bytes, dtype=torch.uint8, device="cpu") for s in segments}
        moves = [Move(each, each.size_bytes, next(turns), everyone) for each in segments]
        ours = {s: data[s] for s, move in zip(segments, moves, strict=True) if move.source == rank}
        together(exchange, functools.partial(read, ours))
        exchange.move(moves, data.__getitem__)
        for segment in segments if target is not None else ():
            with open(f"{target}/{segment.file}", "ab") as file:
                file.write(tensors.as_memory(data[segment]))
        progress.beats += 1
    exchange.gather(b"")  # No rank opens the files before another on its node has written them.


def _survey(storage: Storage, folder: str) -> bytes:
    """The manifest, and the sizes of its files and of any that were added after the commit."""
    manifest = read_manifest(storage, folder)
    reader, sizes = CheckpointReader(storage, folder, manifest), folders.listing(storage, folder)
    for name, file in reader.manifest.files.items():
        if sizes.get(name) != file.size:
            reader.require_size(name)
            sizes[name] = file.size
    return msgspec.msgpack.encode((manifest, sizes))


def _rounds(reader: CheckpointReader, sizes: dict[str, int]) -> Iterator[list[_Segment]]:
    segments: list[_Segment] = []
    total = 0
    for name, size in sizes.items():
        listed = name in reader.manifest.files
        edges = reader.edges(name) if listed else [*range(0, size, SEGMENT_BYTES), size]
        for start, end in itertools.pairwise(edges):
            segments.append(_Segment(name, start, end - start))
            if (total := total + end - start) >= ROUND_BYTES:
                yield segments
                segments, total = [], 0
    yield segments
