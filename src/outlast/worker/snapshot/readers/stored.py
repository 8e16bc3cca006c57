"""Reads a saved state on all ranks together, so that storage gives each byte only once."""

import bisect
import functools
import socket
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch

from outlast.checkpoints import checksummed, read_plan
from outlast.checkpoints.checksummed import NewerFormat
from outlast.checkpoints.manifest import CheckpointReader, Manifest
from outlast.checkpoints.read_plan import Run, Shared, Span
from outlast.checkpoints.shards import Layout
from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.protocol.values import FileSum
from outlast.storage.base import Storage
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import tensors
from outlast.worker.snapshot import load_plan
from outlast.worker.snapshot.load_plan import ReadItem
from outlast.worker.snapshot.peer_transfer import Exchange, Move
from outlast.worker.snapshot.readers.memory import MemoryReader
from outlast.worker.snapshot.readers.parts import Parts
from outlast.worker.snapshot.readers.questions import ask

T = TypeVar("T")
# What a rank may find. If they find several of these, the first counts.
_PROBLEMS = NewerFormat, UsageError, CheckpointError, Unreadable
_Offer = tuple[str, FileSum, Shared]  # For a wish: the file, its checksums, and who else wants it.


class StoredReader:
    """All ranks make the same calls. What one of them cannot read, all raise.

    Only rank 0 reads the manifest. Each rank gets its entries for the parts that it serves.
    """

    def __init__(self, exchange: Exchange, storage: Storage, folder: str) -> None:
        self._exchange, self._storage, self._folder = exchange, storage, folder
        rank, size = exchange.rank, exchange.world_size
        # The ranks of one machine share its page cache, which is faster than any exchange.
        self._cached = (
            storage.is_local and len(set(exchange.gather(socket.gethostname().encode()))) == 1
        )
        count, manifest = self._deal_out_manifest()
        self._servers = [part % size for part in range(count)]
        self._served = CheckpointReader(storage, folder, manifest)
        files = sorted(self._served.manifest.files)
        self._files = dict(zip(range(rank, count, size), files, strict=True))
        self.parts = Parts(exchange, self._servers, together(exchange, self._read_layouts))

    def fetch(self, reads: list[ReadItem]) -> None:
        reads = [read for read in reads if read.piece.size_bytes]
        wishes: dict[int, list[Span]] = defaultdict(list)
        for span in read_plan.joined(
            Span(r.part, r.offset, r.offset + r.piece.size_bytes) for r in reads
        ):
            wishes[span.part].append(span)
        questions = [(self._servers[part], spans) for part, spans in wishes.items()]
        offers = ask(self._exchange, questions, self._offer, (list[Span], _Offer))
        files = {part: name for part, (name, _, _) in zip(wishes, offers, strict=True)}
        manifest = _with_files(self._served.manifest, {name: sums for name, sums, _ in offers})
        reader = CheckpointReader(self._storage, self._folder, manifest)
        shared = [entry for _, _, entries in offers for entry in entries]
        count = max(self._exchange.gather_values(read_plan.rounds_for(shared), int))
        rounds = read_plan.plan(shared, {p: reader.edges(name) for p, name in files.items()}, count)
        starts = {span[:2] for runs in rounds for run in runs for span in run.segments}
        alone = [read for read in reads if (read.part, read.offset) not in starts]
        together(self._exchange, lambda: load_plan.read_from(reader, files, alone))
        arrivals = _Arrivals([read for read in reads if (read.part, read.offset) in starts])
        for runs in rounds:
            self._share(runs, reader, files, arrivals)

    def into_memory(self) -> MemoryReader:
        """Each rank reads and checks the parts that it serves. No later read can find damage."""

        def read(name: str) -> torch.Tensor:
            data = torch.empty(self._served.edges(name)[-1], dtype=torch.uint8, device="cpu")
            self._served.fill([(name, 0, tensors.as_memory(data))])
            progress.beats += 1
            return data

        buffers = together(
            self._exchange, lambda: {part: read(name) for part, name in self._files.items()}
        )
        return MemoryReader(self._exchange, self._servers, buffers)

    def _deal_out_manifest(self) -> tuple[int, bytes]:
        """Returns the number of parts, and a manifest of those that this rank serves."""
        rank, size = self._exchange.rank, self._exchange.world_size

        def deal() -> list[tuple[int, bytes]]:
            reader = CheckpointReader(self._storage, self._folder)
            whole, names = reader.manifest, reader.shard_names()
            hands = ({name: whole.files[name] for name in names[at::size]} for at in range(size))
            return [(len(names), _with_files(whole, files)) for files in hands]

        dealt = together(self._exchange, deal if rank == 0 else list)
        return ask(
            self._exchange,
            [(0, rank)],
            lambda asked: [dealt[theirs] for theirs, _ in asked],
            (int, tuple[int, bytes]),
        )[0]

    def _read_layouts(self) -> dict[int, Layout]:
        headers = self._served.headers(list(self._files.values()))
        pairs = zip(self._files.items(), headers, strict=True)
        return {part: self._served.layout(name, header) for (part, name), header in pairs}

    def _offer(self, wishes: list[tuple[list[Span], list[int]]]) -> list[_Offer]:
        offers: list[_Offer] = []
        for (spans, _), shared in zip(wishes, read_plan.share(wishes), strict=True):
            name = self._files[spans[0].part]
            file, edges = self._served.manifest.files[name], self._served.edges(name)
            sums = read_plan.sums_for(spans, file, edges)
            offers.append((name, sums, [] if self._cached else shared))
        return offers

    def _share(
        self,
        runs: list[Run],
        reader: CheckpointReader,
        files: dict[int, str],
        arrivals: "_Arrivals",
    ) -> None:
        ours = [span for run in runs if run.reader == self._exchange.rank for span in run.segments]
        read = {s: torch.empty(s.end - s.start, dtype=torch.uint8, device="cpu") for s in ours}
        requests = [(files[s.part], s.start, tensors.as_memory(read[s])) for s in ours]
        together(self._exchange, functools.partial(reader.fill, requests))
        moves = [
            Move(span, span.end - span.start, run.reader, run.ranks)
            for run in runs
            for span in run.segments
        ]
        self._exchange.move(moves, lambda span: read[span] if span in read else arrivals.slot(span))
        for span in (span for run in runs for span in run.segments):
            if span in read:
                arrivals.slot(span).copy_(read[span])
            arrivals.note(span)
        progress.beats += 1


def together(exchange: Exchange, work: Callable[[], T]) -> T:
    """All ranks call it. If the work of one finds damage or cannot read, all raise that."""
    result: Any = None
    found: tuple[int, str] | None = None
    try:
        result = work()
    except _PROBLEMS as error:
        nearest = next(kind for kind in type(error).mro() if kind in _PROBLEMS)
        found = _PROBLEMS.index(nearest), str(error)
    kind: Any = tuple[int, str] | None
    if problems := list(filter(None, exchange.gather_values(found, kind))):
        index, text = min(problems)
        raise _PROBLEMS[index](text)
    return result  # type: ignore[no-any-return]


def _with_files(manifest: Manifest, files: dict[str, FileSum]) -> bytes:
    return checksummed.encode(msgspec.structs.replace(manifest, files=files))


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
