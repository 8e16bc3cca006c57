"""Copies this worker's part of a commit into its agent's memory, behind the next step."""

import contextlib
import ctypes
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import torch
import xxhash

from outlast.checkpoints import shards
from outlast.checkpoints.checksummed import FORMAT_VERSION
from outlast.checkpoints.shards import Resize
from outlast.errors import StateError, describe
from outlast.protocol.messages import (
    AcquireBuffer,
    BufferGranted,
    BuffersPrepared,
    PrepareBuffers,
    SnapshotStaged,
    StageSnapshot,
)
from outlast.protocol.values import StateVersion
from outlast.worker.checks import digests
from outlast.worker.comm import gpu, tensors
from outlast.worker.control import Control
from outlast.worker.heartbeat import vitals
from outlast.worker.link import buffer_file
from outlast.worker.snapshot import pages
from outlast.worker.state import per_rank
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.rollback import RollbackState
from outlast.worker.telemetry.metrics import Reading

Need = Literal["snapshot", "periodic", "must"]
_PREPARE_FROM_BYTES = 16 * 2**20
_TWO_THREADS_FROM_BYTES = 16 * 2**20


class Part:
    """Which of an image's tensors one worker saves, and the file that they make."""

    def __init__(
        self, image: FlatState, seed: int, part: int, parts: int, own: dict[str, Resize]
    ) -> None:
        """``own`` are the fields that each rank saves for itself."""
        first = {name: name for name in image.tensors} | image.aliases
        mine = {n: per_rank.ranked_name(n, image.rank) for n in first if image.field_of[n] in own}
        replicated = image.replicated
        sizes = {
            name: image.tensors[n].nbytes
            for name, n in first.items()
            if n in replicated and name not in mine
        }
        shares = shards.share_out(sizes, parts)
        self.schema = xxhash.xxh3_64_intdigest(repr(sorted(sizes.items())).encode()) >> 1

        # A tied tensor is stored under each of its names, as stock readers expect.
        self.sources: dict[str, torch.Tensor] = {}
        self.must_be_finite: set[str] = set()
        for name, tensor in ((name, image.tensors[n]) for name, n in first.items()):
            if name in mine:
                self.sources[mine[name]] = tensors.local(tensor)
            elif (
                tensors.saves_shard(tensor)
                if first[name] in image.sharded
                else shares.get(name, 0) == part
            ):
                self.sources[name] = tensor
            if image.must_be_finite(name):
                self.must_be_finite.add(mine.get(name, name))
        saved = image.fields
        shared = {name: item for name, item in saved.items() if name not in own and part == 0}
        private = {name: per_rank.renamed(saved[name], mine, how) for name, how in own.items()}
        contents = shards.Contents(FORMAT_VERSION, image.step, seed, image.rank, shared, private)
        pieces = [tensors.piece_of(name, tensor) for name, tensor in self.sources.items()]
        self.head, self.layout = shards.lay_out(contents, pieces)


class Stager:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._maps: dict[str, tuple[mmap.mmap, torch.Tensor]] = {}
        self._maps_lock = threading.Lock()
        self._copied = threading.Event()
        self._copied.set()
        self._awaited = False  # Training stands still for this copy.
        self._thread: threading.Thread | None = None
        self._preparer: threading.Thread | None = None
        self._closed = False
        self.last: StateVersion | None = None

    def start(
        self,
        rollback_state: RollbackState,
        seed: int,
        order: StageSnapshot,
        need: Need,
        own: dict[str, Resize],
    ) -> None:
        """The caller holds the keeper's lock, and has seen that its image is intact."""
        image = rollback_state.image
        assert image is not None
        stamp, part, durable = order.stamp, order.part, order.durable
        self.finish()
        self.last, self._awaited = stamp, need == "must"
        self._copied.clear()
        reading = Reading(image.recorded, image.metrics if part == 0 else {})
        differing = [name for name in own if name in image.shared]
        ready = gpu.mark(image.tensors.values())

        def work() -> None:
            began = time.perf_counter()
            try:
                gpu.spare_graph_captures()
                layout = Part(image, seed, part, 1 if order.undivided else order.parts, own)
                planning_s = time.perf_counter() - began
                borrow = AcquireBuffer(stamp, part, order.parts, layout.layout.size_bytes, need)
                lent = self._control.ask(borrow, BufferGranted)
                began = time.perf_counter() - planning_s
                problem, finite, digest = lent.problem, True, {}
                if problem is None:
                    if order.parts > 1 and image.compared:
                        with gpu.beside(ready, "snapshot"):
                            digest = digests.whole(image, set(own))
                    finite = self._fill(lent, layout, ready, rollback_state, hurry=need != "must")
                cost_s = time.perf_counter() - began
                recorded, metrics = reading.read()
                report = SnapshotStaged(
                    stamp, part, durable, problem, finite, layout.schema, cost_s, metrics, recorded,
                    digest, differing, awaited=need == "must",
                )  # fmt: skip
            except Exception as error:  # The coordinator must hear of it, whatever it is.
                problem = describe(error) if isinstance(error, OSError) else str(error)
                report = SnapshotStaged(stamp, part, durable, problem or repr(error))
            self._copied.set()
            self._control.send(report)

        self._thread = threading.Thread(target=work, name="outlast-capture", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Returns once the live tensors may change."""
        if not self._copied.is_set():
            self._awaited = True
            with vitals.saving():
                self._copied.wait()

    def finish(self) -> None:
        """Returns once the coordinator has been told."""
        if self._thread is not None:
            self._thread.join()

    def prepare(self, image: FlatState, parts: int, own: dict[str, Resize]) -> None:
        """Faults both buffers in, in the background: a first touch costs many times a copy."""
        if self._preparer is not None and self._preparer.is_alive():
            return
        if sum(tensor.nbytes for tensor in image.tensors.values()) < _PREPARE_FROM_BYTES * parts:
            return
        size_bytes = Part(image, 0, image.rank, parts, own).layout.size_bytes

        def work() -> None:
            for path in self._control.ask(PrepareBuffers(size_bytes), BuffersPrepared).paths:
                with contextlib.suppress(OSError, ValueError):
                    pages.make_huge(buffer_file(path), lambda: self._closed)
                    buffer = self._map(path, size_bytes)
                    pages.populate(buffer.data_ptr(), len(buffer), lambda: self._closed)

        self._preparer = threading.Thread(target=work, name="outlast-prepare", daemon=True)
        self._preparer.start()

    def close(self) -> None:
        self._closed = True
        self.finish()
        if self._preparer is not None:
            self._preparer.join()
        with self._maps_lock:
            for path in list(self._maps):
                self._unmap(path)

    def _fill(
        self,
        lent: BufferGranted,
        part: Part,
        ready: gpu.Marks,
        rollback_state: RollbackState,
        *,
        hurry: bool,
    ) -> bool:
        """Returns whether the weights are finite. In a ``hurry``, that is checked afterwards."""
        unchecked: list[torch.Tensor] = []
        verdicts: list[bool] = []

        def copy(piece: shards.Piece, offset: int) -> None:
            target = tensors.typed(buffer[offset : offset + piece.size_bytes], piece)
            _copy(target, tensors.local(part.sources[piece.name]))
            if piece.name not in part.must_be_finite:
                return
            if hurry or ready:
                unchecked.append(target)
            else:  # While it is in the cache.
                verdicts.append(tensors.is_finite(target))

        with torch.no_grad(), gpu.beside(ready, "snapshot"):
            if lent.on_disk:
                verdicts.append(_write_file(lent.path, part))
            else:
                buffer = self._map(lent.path, part.layout.size_bytes, pin=bool(ready))
                buffer[: len(part.head)].numpy()[:] = memoryview(part.head)
                worth_it = not ready and part.layout.size_bytes >= _TWO_THREADS_FROM_BYTES
                _for_each(part.layout.pieces, copy, lambda: worth_it and self._awaited)
        if not rollback_state.intact:
            raise StateError("a weight changed outside the optimizer's step while it was copied")
        self._copied.set()
        return all(verdicts) and all(map(tensors.is_finite, unchecked))

    def _map(self, path: str, size_bytes: int, *, pin: bool = False) -> torch.Tensor:
        """Mappings are kept: their page tables are half the cost of a first touch."""
        with self._maps_lock:
            if path in self._maps and len(self._maps[path][1]) < size_bytes:
                self._unmap(path)
            if path not in self._maps:
                with open(buffer_file(path), "r+b") as file:
                    mapping = mmap.mmap(file.fileno(), 0)
                mapping.madvise(mmap.MADV_DONTFORK)
                self._maps[path] = mapping, torch.frombuffer(mapping, dtype=torch.uint8)
                while len(self._maps) > 2:
                    self._unmap(next(iter(self._maps)))
            buffer = self._maps[path][1]
            if pin:
                gpu.pin(buffer)
            return buffer

    def _unmap(self, path: str) -> None:
        gpu.unpin(self._maps.pop(path)[1])


def _for_each(
    pieces: list[tuple[shards.Piece, int]],
    copy: Callable[[shards.Piece, int], None],
    core_is_idle: Callable[[], bool],
) -> None:
    """One core cannot use all of the memory's bandwidth, so a second thread joins in if it may."""
    pending = deque(pieces)

    def work(until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            try:
                placed = pending.popleft()
            except IndexError:
                return
            copy(*placed)

    work(until=core_is_idle)
    if pending:
        with ThreadPoolExecutor(1, "outlast-capture") as pool:
            other = pool.submit(work)
            work()
            other.result()


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.is_cpu and source.is_contiguous() and source.nbytes:
        # One memcpy: torch's copy would start a second team of OpenMP threads for this thread.
        data = tensors.as_bytes(source)
        ctypes.memmove(target.data_ptr(), data.data_ptr(), len(data))
    else:
        target.copy_(source, non_blocking=source.is_cuda)


def _write_file(path: str, part: Part) -> bool:
    """With no memory to spare: through write(2), where a full disk is an error and not a SIGBUS."""
    finite = True
    with open(os.open(buffer_file(path), os.O_WRONLY), "wb") as file:
        file.write(part.head)
        for piece, _ in part.layout.pieces:
            source = tensors.local(part.sources[piece.name]).cpu()
            finite = finite and (piece.name not in part.must_be_finite or tensors.is_finite(source))
            file.write(tensors.as_memory(source))
    return finite
