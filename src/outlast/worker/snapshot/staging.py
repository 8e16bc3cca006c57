"""Copies this worker's part of a state into its agent's memory, while the next step runs."""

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

from outlast.checkpoints import shards
from outlast.checkpoints.shards import Resize
from outlast.errors import StateError, describe
from outlast.protocol.local_messages import (
    AcquireBuffer,
    BufferGranted,
    BuffersPrepared,
    PrepareBuffers,
)
from outlast.protocol.messages import SnapshotStaged, StageSnapshot
from outlast.protocol.values import StateVersion
from outlast.worker.client import AgentClient
from outlast.worker.link import buffer_file
from outlast.worker.pytorch import gpu, tensors
from outlast.worker.snapshot import pages
from outlast.worker.snapshot.part_plan import PartPlan
from outlast.worker.state import digests
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.loan import StateLoan
from outlast.worker.telemetry.metrics import PendingMetrics

Need = Literal["snapshot", "periodic", "must"]
_PREPARE_FROM_BYTES = 16 * 2**20
_TWO_THREADS_FROM_BYTES = 16 * 2**20


class Stager:
    """Stages one snapshot at a time, on a background thread. It serves any kind of job."""

    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._maps: dict[str, tuple[mmap.mmap, torch.Tensor]] = {}
        self._maps_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._preparer: threading.Thread | None = None
        self._closed = False
        self.last: StateVersion | None = None  # The version that was staged last.

    def start(
        self, loan: StateLoan, seed: int, command: StageSnapshot, need: Need, own: dict[str, Resize]
    ) -> None:
        """Releases the loan once the copy is made or has failed, and then reports the outcome.

        ``own`` are the fields that each rank saves for itself.
        """
        flat, version, part, durable = loan.flat, command.version, command.part, command.durable

        def work() -> None:
            began = time.perf_counter()
            try:
                gpu.allow_graph_capture()
                plan = PartPlan(flat, seed, command, own)
                planning_s = time.perf_counter() - began
                request = AcquireBuffer(version, part, command.parts, plan.layout.size_bytes, need)
                granted = self._client.request(request, BufferGranted)
                began = time.perf_counter() - planning_s  # The wait for a buffer is not a cost.
                problem, finite, digest = granted.problem, True, {}
                if problem is None:
                    if command.parts > 1 and flat.compared:
                        with gpu.side_stream(ready, "snapshot"):
                            digest = digests.full_digests(flat, set(own))
                    finite = self._fill(granted, plan, ready, loan, hurry=need != "must")
                cost_s = time.perf_counter() - began
                recorded, metrics = step_metrics.read()
                differing = [name for name in own if name in flat.shared]
                report = SnapshotStaged(
                    version, part, durable, problem, finite, plan.schema, cost_s, metrics, recorded,
                    digest, differing, awaited=need == "must", stage=flat.partition.stage,
                )  # fmt: skip
            except Exception as error:  # The coordinator must hear of it, whatever it is.
                problem = describe(error) if isinstance(error, OSError) else str(error)
                report = SnapshotStaged(version, part, durable, problem or repr(error))
            loan.release()
            self._client.send(report)

        try:
            self.finish()
            self.last, loan.awaited = version, need == "must"
            step_metrics = PendingMetrics(flat.recorded, flat.metrics if part == 0 else {})
            ready = gpu.mark(flat.tensors.values()) if loan.ready is None else loan.ready
            thread = threading.Thread(target=work, name="outlast-stage", daemon=True)
            thread.start()
        except BaseException:  # A broken CUDA context, say. The lender must not wait for ever.
            loan.release()
            raise
        self._thread = thread

    def finish(self) -> None:
        """Waits until the last snapshot has been reported to the coordinator."""
        if self._thread is not None:
            self._thread.join()

    def prepare(self, flat: FlatState, parts: int, own: dict[str, Resize]) -> None:
        """Faults both buffers in, in the background: a page fault costs far more than a copy."""
        if self._preparer is not None and self._preparer.is_alive():
            return
        sharers = len(flat.partition.peers) or parts
        if sum(tensor.nbytes for tensor in flat.tensors.values()) < _PREPARE_FROM_BYTES * sharers:
            return
        usual = StageSnapshot(StateVersion(0, 0, 0), flat.rank, parts, durable=False)
        size_bytes = PartPlan(flat, 0, usual, own).layout.size_bytes

        def work() -> None:
            for path in self._client.request(PrepareBuffers(size_bytes), BuffersPrepared).paths:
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
        granted: BufferGranted,
        part: PartPlan,
        ready: gpu.Marks,
        loan: StateLoan,
        *,
        hurry: bool,
    ) -> bool:
        """Copies the part, and returns whether its weights are finite.

        In a ``hurry`` it releases the loan first, and checks the copy afterwards.
        """
        unchecked: list[tuple[str, torch.Tensor]] = []
        finite: list[bool] = []

        def copy(piece: shards.Piece, offset: int) -> None:
            target = tensors.typed(buffer[offset : offset + piece.size_bytes], piece)
            _copy(target, tensors.local(part.sources[piece.name]))
            if hurry or ready:
                unchecked.append((piece.name, target))
            else:  # Check it now, while it is in the CPU's cache.
                finite.append(part.is_sound(piece.name, target))

        with torch.no_grad(), gpu.side_stream(ready, "snapshot"):
            if granted.on_disk:
                finite.append(_write_file(granted.path, part))
            else:
                buffer = self._map(granted.path, part.layout.size_bytes, pin=bool(ready))
                buffer[: len(part.head)].numpy()[:] = memoryview(part.head)
                worth_it = not ready and part.layout.size_bytes >= _TWO_THREADS_FROM_BYTES
                _for_each(part.layout.pieces, copy, lambda: worth_it and loan.awaited)
        if not loan.is_clean():
            raise StateError("a weight changed outside the optimizer's step while it was copied")
        loan.release()
        return all(finite) and all(part.is_sound(*each) for each in unchecked)

    def _map(self, path: str, size_bytes: int, *, pin: bool = False) -> torch.Tensor:
        """Keeps the last two mappings, since page tables are half the cost of a first write."""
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
    """Copies all pieces. One core cannot saturate memory, so a second joins once it is idle."""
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
        with ThreadPoolExecutor(1, "outlast-stage") as pool:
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


def _write_file(path: str, part: PartPlan) -> bool:
    """Used when memory is short. With write(2), a full disk gives an error and not a SIGBUS."""
    finite = True
    with open(os.open(buffer_file(path), os.O_WRONLY), "wb") as file:
        file.write(part.head)
        for piece, _ in part.layout.pieces:
            source = tensors.local(part.sources[piece.name]).cpu()
            finite = finite and part.is_sound(piece.name, source)
            file.write(tensors.as_memory(source))
    return finite
