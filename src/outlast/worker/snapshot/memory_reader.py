"""Reads a snapshot from the agents' memory. All ranks make the same calls together."""

import math
import mmap
from collections.abc import Collection
from typing import Any

import msgspec
import torch

from outlast.checkpoints import shards
from outlast.checkpoints.shards import Layout, Piece
from outlast.checkpoints.tiles import covered
from outlast.errors import CheckpointError
from outlast.protocol.messages import FromMemory
from outlast.worker.link import buffer_file
from outlast.worker.pytorch import meshes, tensors
from outlast.worker.snapshot.load_plan import ReadItem
from outlast.worker.snapshot.peer_transfer import Exchange, Move


class _Outline(msgspec.Struct, array_like=True):
    """What every rank learns of a part. Of each DTensor it lists only the first shard."""

    layout: Layout
    whole_bytes: int  # The size of the whole layout as it is sent, or 0 if this is all of it.


class SnapshotReader:
    """Each part lists a shard of every DTensor, so all the lists are too much for a large job.

    A rank gets only those of the parts that hold its own shards, unless they are cut anew.
    """

    def __init__(
        self,
        exchange: Exchange,
        source: FromMemory,
        paths: dict[int, str],
        sharded: Collection[Any] | None = None,
    ) -> None:
        """``paths`` are the parts that this rank's agent holds, copies included.

        ``sharded`` are this rank's DTensors. Without them, it gets every part's whole layout.
        """
        self._exchange, self._servers = exchange, source.servers
        self._buffers = {part: _map(path) for part, path in paths.items()}
        local = {part: _layout(buffer) for part, buffer in self._buffers.items()}
        served = {part: local[part] for part in local if source.servers[part] == exchange.rank}
        encoded = {part: msgspec.msgpack.encode(layout) for part, layout in served.items()}
        ours = {part: _outline(served[part], len(encoded[part])) for part in served}
        outlines: dict[int, _Outline] = {}
        for each in exchange.gather_values(ours, dict[int, _Outline]):
            outlines |= each
        # Nodes that lose their coordinator each stage the whole state, under headers of their own.
        layouts = {part: outline.layout for part, outline in outlines.items()} | local
        steps = [layouts[part].contents.step for part in sorted(layouts)]
        if steps != [source.version.step] * len(source.servers):
            raise CheckpointError(f"the snapshot of step {source.version.step} is no longer whole")
        sizes = {part: each.whole_bytes for part, each in outlines.items() if each.whole_bytes}
        self.whole = True  # Whether ``layouts`` list every piece.
        shrunk = any(each.contents.rank >= exchange.world_size for each in layouts.values())
        if sizes and sharded is not None and not shrunk:
            holders = {r for t in meshes.one_of_each_sharding(sharded) for r in meshes.holders(t)}
            wanted = [p for p in sizes if layouts[p].contents.rank in holders and p not in local]
            layouts |= self._get_layouts(wanted, sizes, encoded)
            self.whole = not all(exchange.gather_values(_suffice(layouts, sharded, holders), bool))
        if sizes and self.whole:
            for each_served in exchange.gather_values(served, dict[int, Layout]):
                layouts |= each_served
        self.layouts = [local.get(part, layouts[part]) for part in sorted(layouts)]

    def _get_layouts(
        self, wanted: list[int], sizes: dict[int, int], served: dict[int, bytes]
    ) -> dict[int, Layout]:
        targets: dict[int, list[int]] = {}
        for rank, parts in enumerate(self._exchange.gather_values(wanted, list[int])):
            for part in parts:
                targets.setdefault(part, []).append(rank)
        data = {part: bytearray(served.get(part) or sizes[part]) for part in [*wanted, *served]}
        moves = [Move(p, sizes[p], self._servers[p], tuple(to)) for p, to in targets.items()]
        self._exchange.move(moves, lambda part: torch.frombuffer(data[part], dtype=torch.uint8))
        return {part: msgspec.msgpack.decode(data[part], type=Layout) for part in wanted}

    def fetch(self, reads: list[ReadItem]) -> None:
        exchange, local = self._exchange, self._buffers
        remote = {(r.part, r.offset, r.piece.size_bytes): r for r in reads if r.part not in local}
        targets: dict[tuple[int, int, int], list[int]] = {}
        for rank, encoded in enumerate(exchange.gather(msgspec.msgpack.encode(list(remote)))):
            for key in msgspec.msgpack.decode(encoded, type=list[tuple[int, int, int]]):
                targets.setdefault(key, []).append(rank)
        exchange.move(
            [Move(key, key[2], self._servers[key[0]], tuple(to)) for key, to in targets.items()],
            lambda key: remote[key].buffer(on_host=False) if key in remote else self._stored(*key),
        )
        for read in reads:
            if read.part in local:
                read.take(self._stored(read.part, read.offset, read.piece.size_bytes))
            read.finish()

    def _stored(self, part: int, offset: int, size_bytes: int) -> torch.Tensor:
        return self._buffers[part][offset : offset + size_bytes]


def _outline(layout: Layout, whole_bytes: int) -> _Outline:
    pieces = [placed for placed in layout.pieces if not any(placed[0].origin)]
    contents = msgspec.structs.replace(layout.contents, full_shapes={})
    is_all = len(pieces) == len(layout.pieces)
    return _Outline(Layout(contents, pieces, layout.size_bytes), 0 if is_all else whole_bytes)


def _suffice(layouts: dict[int, Layout], sharded: Collection[Any], holders: set[int]) -> bool:
    """Whether the pieces at hand fill this rank's shards.

    A new optimizer has no moments yet, so a saved DTensor is tried on the live ones of its shape.
    """
    boxes: dict[tuple[int, ...], set[Piece]] = {}
    for tensor in sharded:
        boxes.setdefault(tuple(tensor.shape), set()).add(tensors.piece_of("", tensor))
    stages = {each.contents.stage for each in layouts.values() if each.contents.rank in holders}
    by_name: dict[str, list[Piece]] = {}
    for layout in layouts.values():
        for piece, _ in layout.pieces if layout.contents.stage in stages else ():
            by_name.setdefault(piece.name, []).append(piece)
    return bool(stages) and all(
        any(covered(box, pieces) == math.prod(box.shape) for box in boxes.get(shape, ()))
        for pieces in by_name.values()
        if (shape := pieces[0].full_shape) != pieces[0].shape
    )


def _map(path: str) -> torch.Tensor:
    with open(buffer_file(path), "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _layout(buffer: torch.Tensor) -> Layout:
    return shards.read_layout(lambda at, n: buffer[at : at + n].numpy().tobytes(), "the snapshot")
