"""Reads a saved state on all ranks together, so that storage gives each byte only once."""

import bisect
import functools
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from outlast.checkpoints import read_plan
from outlast.checkpoints.checksummed import NewerFormat
from outlast.checkpoints.manifest import CheckpointReader, read_manifest
from outlast.checkpoints.read_plan import Run, Span
from outlast.checkpoints.shards import Layout
from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.storage.base import Storage
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import tensors
from outlast.worker.snapshot import load_plan
from outlast.worker.snapshot.load_plan import ReadItem
from outlast.worker.snapshot.peer_transfer import Exchange, Move

T = TypeVar("T")
# What a rank may find. If they find several of these, the first counts.
_PROBLEMS = NewerFormat, UsageError, CheckpointError, Unreadable


class StoredReader:
    """All ranks make the same calls. What one of them cannot read, all raise."""

    def __init__(self, exchange: Exchange, storage: Storage, folder: str) -> None:
        self._exchange = exchange
        rank, size = exchange.rank, exchange.world_size
        # The ranks of one machine share its page cache, which is faster than any exchange.
        self._cached = (
            storage.is_local and len(set(exchange.gather(socket.gethostname().encode()))) == 1
        )
        manifest = self._together(lambda: read_manifest(storage, folder) if rank == 0 else None)
        reader = self._reader = CheckpointReader(storage, folder, exchange.broadcast(manifest, 0))
        files = self._files = reader.shard_names()
        headers = self._together(lambda: reader.headers(files[rank::size]))
        # A gather pads all to the longest, and the first header has the state's plain values.
        first = exchange.broadcast(headers.pop(0) if rank == 0 else None, 0)
        by_rank = exchange.gather_values(headers, list[bytes])
        by_rank[0].insert(0, first)
        self.layouts: list[Layout] = [
            reader.layout(name, by_rank[part % size][part // size])
            for part, name in enumerate(files)
        ]

    def fetch(self, reads: list[ReadItem]) -> None:
        exchange, reader = self._exchange, self._reader
        if self._cached:
            self._together(lambda: load_plan.read_from(reader, self._files, reads))
            return
        reads = [read for read in reads if read.piece.size_bytes]
        wish = read_plan.joined(
            Span(r.part, r.offset, r.offset + r.piece.size_bytes) for r in reads
        )
        wishes = exchange.gather_values(wish, list[Span])
        rounds = read_plan.plan(wishes, [reader.edges(name) for name in self._files])
        rounds = [[run for run in runs if self._takes_part(run)] for runs in rounds]
        shared = {span[:2] for runs in rounds for run in runs for span in run.segments}
        alone = [read for read in reads if (read.part, read.offset) not in shared]
        self._together(lambda: load_plan.read_from(reader, self._files, alone))
        arrivals = _Arrivals([read for read in reads if (read.part, read.offset) in shared])
        for runs in rounds:
            self._share(runs, arrivals)

    def _takes_part(self, run: Run) -> bool:
        return self._exchange.rank == run.reader or self._exchange.rank in run.receivers

    def _share(self, runs: list[Run], arrivals: "_Arrivals") -> None:
        ours = [span for run in runs if run.reader == self._exchange.rank for span in run.segments]
        read = {s: torch.empty(s.end - s.start, dtype=torch.uint8, device="cpu") for s in ours}
        requests = [(self._files[s.part], s.start, tensors.as_memory(read[s])) for s in ours]
        self._together(functools.partial(self._reader.fill, requests))
        moves = [
            Move(span, span.end - span.start, run.reader, run.receivers)
            for run in runs
            for span in run.segments
        ]
        self._exchange.move(moves, lambda span: read[span] if span in read else arrivals.slot(span))
        for span in (span for run in runs for span in run.segments):
            if span in read:
                arrivals.slot(span).copy_(read[span])
            arrivals.note(span)
        progress.beats += 1

    def _together(self, work: Callable[[], T]) -> T:
        result: Any = None
        found: tuple[int, str] | None = None
        try:
            result = work()
        except _PROBLEMS as error:
            nearest = next(kind for kind in type(error).mro() if kind in _PROBLEMS)
            found = _PROBLEMS.index(nearest), str(error)
        kind: Any = tuple[int, str] | None
        if problems := list(filter(None, self._exchange.gather_values(found, kind))):
            index, text = min(problems)
            raise _PROBLEMS[index](text)
        return result  # type: ignore[no-any-return]


class _Arrivals:
    """Puts pieces together from their segments."""

    def __init__(self, reads: list[ReadItem]) -> None:
        self._reads = sorted(reads, key=lambda read: (read.part, read.offset))
        self._starts = [(read.part, read.offset) for read in self._reads]
        self._missing = {read: read.piece.size_bytes for read in reads}
        self._buffers: dict[ReadItem, torch.Tensor] = {}

    def slot(self, segment: Span) -> torch.Tensor:
        """Where its bytes go."""
        read = self._read_of(segment)
        if read not in self._buffers:
            self._buffers[read] = read.buffer(on_host=False)
        return self._buffers[read][segment.start - read.offset : segment.end - read.offset]

    def note(self, segment: Span) -> None:
        """Its bytes are in their slot."""
        read = self._read_of(segment)
        self._missing[read] -= segment.end - segment.start
        if not self._missing[read]:
            read.finish()
            del self._buffers[read]

    def _read_of(self, segment: Span) -> ReadItem:
        return self._reads[bisect.bisect_right(self._starts, segment[:2]) - 1]
