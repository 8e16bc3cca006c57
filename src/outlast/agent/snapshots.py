"""The node's snapshot buffers, and writing them to storage.

The buffers are memfds that the agent holds: they outlive any worker, need no room in /dev/shm, and
vanish with the agent. The node holds at most two snapshots: the newest complete one and the next.
The coordinator must keep or drop each staged snapshot, or no further one finds room.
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
from outlast.protocol.agent_messages import HeldSnapshot, SnapshotWritten, WriteSnapshot
from outlast.protocol.messages import AcquireBuffer, BufferGranted, SnapshotStaged
from outlast.protocol.values import FileSum, StateVersion
from outlast.storage.base import Storage
from outlast.system import processes
from outlast.system.executor import SerialExecutor

# How long training may wait for a buffer before the save is skipped.
_BUFFER_WAIT_S = 1.0
_MEMORY_SHARE = 0.9
_SLACK_BYTES = 2**16  # Headers vary in length.
_serials = itertools.count()


class Buffer:
    def __init__(self, fd: int, *, on_disk: bool) -> None:
        self.fd = fd
        self.on_disk = on_disk
        self.in_use = False
        # Workers cache their mappings by this path. Descriptor numbers are reused, so the serial
        # number keeps a new buffer from being taken for a closed one.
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
class _Snapshot:
    total: int
    granted: dict[int, tuple[str, Buffer]] = field(
        default_factory=dict
    )  # By part, with the worker.
    filled: dict[int, Buffer] = field(default_factory=dict)
    finite: bool = True
    dropped: bool = False
    pinned: bool = False
    writes: int = 0


class SnapshotStore:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._snapshots: dict[StateVersion, _Snapshot] = {}
        self._buffers: dict[int, list[Buffer]] = {}  # By local rank, whose worker has them mapped.
        self._kept: StateVersion | None = None
        self._freed = asyncio.Event()
        self._congested = False
        self._warned = False
        self._writer = SerialExecutor("outlast-writer")

    async def acquire(
        self, worker: str, local_rank: int, request: AcquireBuffer, spill: str
    ) -> BufferGranted:
        """Grants a buffer for one part. If memory is short, it is a file in ``spill``."""
        timeout_s = 0 if self._congested else _BUFFER_WAIT_S
        try:
            async with asyncio.timeout(None if request.need == "must" else timeout_s):
                while request.version not in self._snapshots and len(self._snapshots) >= 2:
                    self._freed.clear()
                    await self._freed.wait()
        except TimeoutError:
            self._congested = True  # Until a buffer is freed, no other save waits.
            return BufferGranted(problem="skipped, because storage is still busy with earlier ones")
        buffer = self._in_memory(local_rank, request.size_bytes)
        if buffer is None and request.need == "snapshot":
            return BufferGranted(problem="there is too little memory")
        if buffer is None:
            try:
                os.makedirs(spill, exist_ok=True)
                with tempfile.TemporaryFile(dir=spill) as file:
                    buffer = Buffer(os.dup(file.fileno()), on_disk=True)
            except OSError as error:
                return BufferGranted(problem=describe(error))
        buffer.in_use = True
        snapshot = self._snapshots.setdefault(request.version, _Snapshot(request.parts))
        snapshot.granted[request.part] = worker, buffer
        snapshot.dropped = False
        return BufferGranted(buffer.path, buffer.on_disk)

    def prepare(self, local_rank: int, size_bytes: int) -> list[str]:
        """Allocates a worker's two buffers early, so that it can fault their pages in."""
        buffers = self._buffers.setdefault(local_rank, [])
        for buffer in buffers:
            self._grow(buffer, size_bytes)
        while len(buffers) < 2 and self._add(local_rank, size_bytes):
            pass
        ready = [buffer for buffer in buffers if os.fstat(buffer.fd).st_size >= size_bytes]
        return [buffer.path for buffer in sorted(ready, key=lambda buffer: buffer.in_use)]

    def on_staged(self, staged: SnapshotStaged) -> None:
        snapshot = self._snapshots.get(staged.version)
        if snapshot is not None and staged.part in snapshot.granted:
            _, buffer = snapshot.granted.pop(staged.part)
            if staged.problem is None:
                snapshot.filled[staged.part] = buffer
                snapshot.finite &= staged.finite
            else:
                _free(buffer)
            self._collect()

    def on_exit(self, worker: str) -> None:
        """Frees the buffers that a worker was still filling. What it has staged stays."""
        for snapshot in self._snapshots.values():
            for part in [part for part, (owner, _) in snapshot.granted.items() if owner == worker]:
                _free(snapshot.granted.pop(part)[1])
        self._collect()

    def keep(self, version: StateVersion, local_ranks: set[int]) -> None:
        """Makes this the snapshot to restore from, and frees the older ones."""
        for other, snapshot in self._snapshots.items():
            snapshot.dropped |= other != version and (other < version or other == self._kept)
        self._kept = version
        self._collect()
        for local_rank in self._buffers.keys() - local_ranks:  # The job has shrunk.
            for buffer in [buffer for buffer in self._buffers[local_rank] if not buffer.in_use]:
                self._buffers[local_rank].remove(buffer)
                buffer.close()

    def drop(self, version: StateVersion) -> None:
        if version in self._snapshots and version != self._kept:
            self._snapshots[version].dropped = True
            self._collect()

    def pin(self, version: StateVersion, *, pinned: bool) -> None:
        if version in self._snapshots:
            self._snapshots[version].pinned = pinned
            self._collect()

    def forget_pending(self) -> None:
        """Drops all but the kept snapshot: the coordinator that knew of the others is gone."""
        for version, snapshot in self._snapshots.items():
            snapshot.pinned, snapshot.dropped = False, version != self._kept
        self._collect()

    def held(self) -> list[HeldSnapshot]:
        snapshot = self._snapshots.get(self._kept) if self._kept else None
        if snapshot is None or self._kept is None:
            return []
        return [HeldSnapshot(self._kept, list(snapshot.filled), snapshot.total, snapshot.finite)]

    def paths(self, version: StateVersion) -> dict[int, str]:
        """The paths of a snapshot's buffers on this node, by part."""
        snapshot = self._snapshots.get(version)
        return {part: buffer.path for part, buffer in snapshot.filled.items()} if snapshot else {}

    async def write(self, command: WriteSnapshot, storage: Storage) -> SnapshotWritten:
        snapshot = self._snapshots.get(command.version)
        if snapshot is None:
            return SnapshotWritten(command.version, command.folder, {}, "its snapshot is gone")
        buffers = {shards.file_name(part, snapshot.total): b for part, b in snapshot.filled.items()}

        def write_one(name: str) -> FileSum:
            return write_shard(storage, f"{command.folder}/{name}", buffers[name].view())

        def write_all() -> dict[str, FileSum]:
            with ThreadPoolExecutor(4) as pool:
                return dict(zip(buffers, pool.map(write_one, buffers), strict=True))

        snapshot.writes += 1
        try:
            return SnapshotWritten(
                command.version, command.folder, await self._writer.run(write_all)
            )
        except (OSError, CheckpointError) as error:
            problem = describe(error) if isinstance(error, OSError) else str(error)
            return SnapshotWritten(command.version, command.folder, {}, problem)
        finally:
            snapshot.writes -= 1
            snapshot.pinned = False
            self._collect()

    def _in_memory(self, local_rank: int, size_bytes: int) -> Buffer | None:
        free = next((b for b in self._buffers.get(local_rank, []) if not b.in_use), None)
        # A first step's snapshot may hold gradients that later ones do not. Give that memory back.
        if free is not None and os.fstat(free.fd).st_size > 1.25 * size_bytes + 2**20:
            self._buffers[local_rank].remove(free)
            free.close()
            free = None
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
        """Frees the snapshots that are dropped, once they are neither pinned nor being written."""
        for version, snapshot in list(self._snapshots.items()):
            if snapshot.dropped and not snapshot.pinned and not snapshot.writes:
                while snapshot.filled:
                    _free(snapshot.filled.popitem()[1])
            if not snapshot.filled and not snapshot.granted:
                del self._snapshots[version]
                self._congested = False
                self._freed.set()


def _free(buffer: Buffer) -> None:
    buffer.in_use = False
    if buffer.on_disk:
        buffer.close()
