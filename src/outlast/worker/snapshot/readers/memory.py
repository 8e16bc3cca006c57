"""Reads a snapshot from the agents' memory. All ranks make the same calls together."""

import mmap
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from outlast.checkpoints import shards
from outlast.checkpoints.shards import Layout
from outlast.errors import CheckpointError
from outlast.protocol.messages import FromMemory
from outlast.worker.link import buffer_file
from outlast.worker.snapshot.load_plan import ReadItem
from outlast.worker.snapshot.peer_transfer import Exchange, Move
from outlast.worker.snapshot.readers.parts import Parts
from outlast.worker.snapshot.readers.questions import ask

_Key = tuple[int, int, int]  # A part, an offset and a size.
_Wish = tuple[bool, list[_Key]]  # Whether the rank lacks that part, and what it reads of it.


class MemoryReader:
    def __init__(
        self, exchange: Exchange, servers: Sequence[int], buffers: dict[int, torch.Tensor]
    ) -> None:
        """``buffers`` are the parts that this rank can read, with those that it serves."""
        self._exchange, self._servers, self._buffers = exchange, servers, buffers
        self.parts = Parts(exchange, servers, {p: _layout(each) for p, each in buffers.items()})

    @classmethod
    def of_snapshot(
        cls, exchange: Exchange, source: FromMemory, paths: dict[int, str]
    ) -> "MemoryReader":
        """``paths`` are the parts that this rank's agent holds, copies included."""
        reader = cls(exchange, source.servers, {part: _map(path) for part, path in paths.items()})
        step = source.version.step
        if not reader.parts.is_whole or any(head.step != step for head in reader.parts.heads):
            raise CheckpointError(f"the snapshot of step {step} is no longer whole")
        return reader

    def fetch(self, reads: list[ReadItem]) -> None:
        by_key = {(read.part, read.offset, read.piece.size_bytes): read for read in reads}
        moves = self._plan(sorted(by_key))

        def buffer(key: _Key) -> torch.Tensor:
            serves = self._servers[key[0]] == self._exchange.rank
            return self._stored(*key) if serves else by_key[key].buffer(on_host=False)

        self._exchange.move(moves, buffer)
        for read in reads:
            read.finish()
            if read.part in self._buffers:  # Even after a broadcast: see ``Parts``.
                read.take(self._stored(read.part, read.offset, read.piece.size_bytes))

    def _plan(self, keys: list[_Key]) -> list[Move]:
        """The moves that this rank takes part in, in an order that all ranks share.

        A piece that all ranks read and most lack is broadcast. Any other is sent to each that lacks
        it.
        """
        rank, size = self._exchange.rank, self._exchange.world_size
        routes: set[tuple[_Key, int]] = set()  # Each with its target, or -1 for all ranks.

        def answer(asked: list[tuple[_Wish, list[int]]]) -> list[list[bool]]:
            reading, lacking = Counter[_Key](), Counter[_Key]()
            for (lacks, theirs), ranks in asked:
                reading.update(dict.fromkeys(theirs, len(ranks)))
                lacking.update(dict.fromkeys(theirs, len(ranks) * lacks))
            to_all = {key for key in reading if reading[key] == size < 2 * lacking[key]}
            for (lacks, theirs), ranks in asked:
                for key in theirs:
                    routes.update((key, to) for to in ([-1] if key in to_all else ranks * lacks))
            return [[key in to_all for key in theirs] for (_, theirs), _ in asked]

        by_part: dict[int, list[_Key]] = defaultdict(list)
        for key in keys:
            by_part[key[0]].append(key)
        wishes = [(self._servers[p], (p not in self._buffers, of)) for p, of in by_part.items()]
        answers = ask(self._exchange, wishes, answer, (_Wish, list[bool]))
        for (_, (lacks, ours)), broadcast in zip(wishes, answers, strict=True):
            for key, to_all in zip(ours, broadcast, strict=True):
                if to_all or lacks:
                    routes.add((key, -1 if to_all else rank))
        everyone = frozenset(range(size))
        return [
            Move(key, key[2], self._servers[key[0]], everyone if to < 0 else frozenset([to]))
            for key, to in sorted(routes)
        ]

    def _stored(self, part: int, offset: int, size_bytes: int) -> torch.Tensor:
        return self._buffers[part][offset : offset + size_bytes]


def _map(path: str) -> torch.Tensor:
    with open(buffer_file(path), "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _layout(buffer: torch.Tensor) -> Layout:
    return shards.read_layout(lambda at, n: buffer[at : at + n].numpy().tobytes(), "the snapshot")
