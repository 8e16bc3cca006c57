"""The node's snapshot buffers, and writing them to storage.

They are memfds that the agent holds: they outlive any worker, need no room in /dev/shm, and vanish
with the agent. The node holds at most two states, the newest whole one and the next.
"""

import asyncio
import contextlib
import itertools
import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from outlast.agent import memory
from outlast.checkpoints import shards
from outlast.checkpoints.manifest import write_shard
from outlast.errors import CheckpointError, describe
from outlast.protocol.messages import (
    AcquireBuffer,
    BufferGranted,
    HeldSnapshot,
    SnapshotStaged,
    SnapshotWritten,
    WriteSnapshot,
)
from outlast.protocol.values import FileSum, StateVersion
from outlast.storage.base import Storage
from outlast.system import processes
from outlast.system.executor import SerialExecutor

# How long training may wait for a buffer before the save is skipped.
_PATIENCE_S = 1.0
_MEMORY_SHARE = 0.9
_SLACK_BYTES = 2**16  # Headers vary in length.
_serials = itertools.count()


class Buffer:
    def __init__(self, fd: int, *, on_disk: bool) -> None:
        self.fd = fd
        self.on_disk = on_disk
        self.in_use = False
        # Workers keep mappings by this name, and descriptor numbers recur.
        self.path = f"/proc/{processes.own_pid()}/fd/{fd}#{next(_serials)}"
        self._mapping: mmap.mmap | None = None

    def view(self) -> memoryview:
        """The mapping is kept: building its page tables again would slow each write by a fifth."""
        if self._mapping is None or len(self._mapping) != os.fstat(self.fd).st_size:
            self._mapping = mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ)
        return memoryview(self._mapping)

    def close(self) -> None:
        self._mapping = None
        os.close(self.fd)

    @property
    def untouched_bytes(self) -> int:
        status = os.fstat(self.fd)
        return max(status.st_size - status.st_blocks * 512, 0)


@dataclass(eq=False)
class _State:
    total: int
    lent: dict[int, tuple[str, Buffer]] = field(default_factory=dict)  # By part, with the worker.
    filled: dict[int, Buffer] = field(default_factory=dict)
    finite: bool = True
    dropped: bool = False
    pinned: bool = False
    writes: int = 0


class SnapshotStore:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._states: dict[StateVersion, _State] = {}
        self._buffers: dict[int, list[Buffer]] = {}  # By local rank, whose worker has them mapped.
        self._kept: StateVersion | None = None
        self._freed = asyncio.Event()
        self._congested = False
        self._warned = False
        self._writer = SerialExecutor("outlast-writer")

    async def lend(
        self, worker: str, local_rank: int, borrow: AcquireBuffer, spill: str
    ) -> BufferGranted:
        """``spill`` is a folder for when memory is short."""
        patience_s = 0 if self._congested else _PATIENCE_S
        try:
            async with asyncio.timeout(None if borrow.need == "must" else patience_s):
                while borrow.stamp not in self._states and len(self._states) >= 2:
                    self._freed.clear()
                    await self._freed.wait()
        except TimeoutError:
            self._congested = True  # Until a buffer is freed, no other save waits.
            return BufferGranted(problem="skipped, because storage is still busy with earlier ones")
        buffer = self._in_memory(local_rank, borrow.size_bytes)
        if buffer is None and borrow.need == "snapshot":
            return BufferGranted(problem="there is too little memory")
        if buffer is None:
            try:
                os.makedirs(spill, exist_ok=True)
                with tempfile.TemporaryFile(dir=spill) as file:
                    buffer = Buffer(os.dup(file.fileno()), on_disk=True)
            except OSError as error:
                return BufferGranted(problem=describe(error))
        buffer.in_use = True
        state = self._states.setdefault(borrow.stamp, _State(borrow.parts))
        state.lent[borrow.part] = worker, buffer
        state.dropped = False
        return BufferGranted(buffer.path, buffer.on_disk)

    def prepare(self, local_rank: int, size_bytes: int) -> list[str]:
        buffers = self._buffers.setdefault(local_rank, [])
        for buffer in buffers:
            self._grow(buffer, size_bytes)
        while len(buffers) < 2 and self._add(local_rank, size_bytes):
            pass
        ready = [buffer for buffer in buffers if os.fstat(buffer.fd).st_size >= size_bytes]
        return [buffer.path for buffer in sorted(ready, key=lambda buffer: buffer.in_use)]

    def on_captured(self, captured: SnapshotStaged) -> None:
        state = self._states.get(captured.stamp)
        if state is not None and captured.part in state.lent:
            _, buffer = state.lent.pop(captured.part)
            if captured.problem is None:
                state.filled[captured.part] = buffer
                state.finite &= captured.finite
            else:
                _free(buffer)
            self._collect()

    def on_exit(self, worker: str) -> None:
        for state in self._states.values():
            for part in [part for part, (borrower, _) in state.lent.items() if borrower == worker]:
                _free(state.lent.pop(part)[1])
        self._collect()

    def keep(self, stamp: StateVersion, staffed: set[int]) -> None:
        for other, state in self._states.items():
            state.dropped |= other != stamp and (other < stamp or other == self._kept)
        self._kept = stamp
        self._collect()
        for local_rank in self._buffers.keys() - staffed:  # The job has shrunk.
            for buffer in [buffer for buffer in self._buffers[local_rank] if not buffer.in_use]:
                self._buffers[local_rank].remove(buffer)
                buffer.close()

    def drop(self, stamp: StateVersion) -> None:
        if stamp in self._states and stamp != self._kept:
            self._states[stamp].dropped = True
            self._collect()

    def pin(self, stamp: StateVersion, *, pinned: bool) -> None:
        if stamp in self._states:
            self._states[stamp].pinned = pinned
            self._collect()

    def forget_pending(self) -> None:
        """The coordinator that would have decided on these is gone."""
        for stamp, state in self._states.items():
            state.pinned, state.dropped = False, stamp != self._kept
        self._collect()

    def held(self) -> list[HeldSnapshot]:
        state = self._states.get(self._kept) if self._kept else None
        if state is None or self._kept is None:
            return []
        return [HeldSnapshot(self._kept, list(state.filled), state.total, state.finite)]

    def paths(self, stamp: StateVersion) -> dict[int, str]:
        """By part."""
        state = self._states.get(stamp)
        return {part: buffer.path for part, buffer in state.filled.items()} if state else {}

    async def write(self, order: WriteSnapshot, storage: Storage) -> SnapshotWritten:
        state = self._states.get(order.stamp)
        if state is None:
            return SnapshotWritten(order.stamp, order.folder, {}, "its snapshot is gone")
        buffers = {shards.file_name(part, state.total): b for part, b in state.filled.items()}

        def write_one(name: str) -> FileSum:
            return write_shard(storage, f"{order.folder}/{name}", buffers[name].view())

        def write_all() -> dict[str, FileSum]:
            with ThreadPoolExecutor(4) as pool:
                return dict(zip(buffers, pool.map(write_one, buffers), strict=True))

        state.writes += 1
        try:
            return SnapshotWritten(order.stamp, order.folder, await self._writer.run(write_all))
        except (OSError, CheckpointError) as error:
            problem = describe(error) if isinstance(error, OSError) else str(error)
            return SnapshotWritten(order.stamp, order.folder, {}, problem)
        finally:
            state.writes -= 1
            state.pinned = False
            self._collect()

    def _in_memory(self, local_rank: int, size_bytes: int) -> Buffer | None:
        free = next((b for b in self._buffers.get(local_rank, []) if not b.in_use), None)
        if free is None:
            return self._add(local_rank, size_bytes)
        return free if self._grow(free, size_bytes) else None

    def _add(self, local_rank: int, size_bytes: int) -> Buffer | None:
        buffer = Buffer(os.memfd_create("outlast-snapshot"), on_disk=False)
        if not self._grow(buffer, size_bytes):
            buffer.close()
            return None
        self._buffers.setdefault(local_rank, []).append(buffer)
        return buffer

    def _grow(self, buffer: Buffer, size_bytes: int) -> bool:
        more = size_bytes - os.fstat(buffer.fd).st_size
        if more <= 0:
            return True
        promised = sum(b.untouched_bytes for buffers in self._buffers.values() for b in buffers)
        room = memory.available_bytes() * _MEMORY_SHARE - promised
        if more <= room:
            with contextlib.suppress(OSError):
                os.ftruncate(buffer.fd, size_bytes + _SLACK_BYTES)
                return True
        if not self._warned:
            self._warned = True
            self._say(
                f"WARNING: snapshots need 2 x {size_bytes / 2**20:.0f} MiB of memory for each"
                f" worker here, and {max(room, 0) / 2**20:.0f} MiB are left. Checkpoints that"
                " find no buffer go directly to disk, and training waits for them."
            )
        return False

    def _collect(self) -> None:
        for stamp, state in list(self._states.items()):
            if state.dropped and not state.pinned and not state.writes:
                while state.filled:
                    _free(state.filled.popitem()[1])
            if not state.filled and not state.lent:
                del self._states[stamp]
                self._congested = False
                self._freed.set()


def _free(buffer: Buffer) -> None:
    buffer.in_use = False
    if buffer.on_disk:
        buffer.close()
