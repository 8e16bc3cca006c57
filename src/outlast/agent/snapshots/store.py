"""Which snapshots this node holds, when each is freed, and writing them to storage.

The node's workers have parts in at most two snapshots. The coordinator must keep or drop each
staged one, or no further one finds room. ``core/snapshots/kept.py`` explains which it keeps.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from outlast.agent.snapshots.buffers import Buffer, Buffers
from outlast.checkpoints import shards
from outlast.checkpoints.manifest import write_shard
from outlast.errors import CheckpointError, describe
from outlast.protocol.agent_messages import HeldSnapshot, RoomNeeded, SnapshotWritten, WriteSnapshot
from outlast.protocol.local_messages import ALONE, AcquireBuffer, BufferGranted
from outlast.protocol.messages import SnapshotStaged
from outlast.protocol.values import FileSum, StateVersion
from outlast.storage.base import Storage
from outlast.system.executor import SerialExecutor

# How long training may wait for a buffer before the save is skipped.
_BUFFER_WAIT_S = 1.0


@dataclass(frozen=True, slots=True)
class Part:
    buffer: Buffer
    size_bytes: int
    checksum: bytes | None = None  # A copy's, which is that of the original.


@dataclass(eq=False)
class _Snapshot:
    total: int
    granted: dict[int, tuple[str, Part]] = field(default_factory=dict)  # With the worker.
    own: dict[int, Part] = field(default_factory=dict)
    copies: dict[int, Part] = field(default_factory=dict)
    finite: bool = True
    dropped: bool = False
    pinned: bool = False
    writes: int = 0

    @property
    def parts(self) -> dict[int, Part]:
        return self.copies | self.own


class SnapshotStore:
    def __init__(
        self, buffers: Buffers, report: Callable[[RoomNeeded], None], *, paced: bool = False
    ) -> None:
        """``paced`` says that snapshots have a budget, so that none is worth any wait."""
        self._paced = paced
        self.buffers = buffers
        self._report = report
        self._snapshots: dict[StateVersion, _Snapshot] = {}
        self._kept: list[StateVersion] = []  # The latest, after its fallback if it has one.
        self._transfers: dict[Callable[[], None], StateVersion] = {}  # By what cuts each off.
        self._asking: dict[StateVersion, asyncio.Future[bool]] = {}  # Whether room was made.
        self._changed = asyncio.Event()
        self._congested = False
        self._alone = False  # There is no coordinator.
        self._writer = SerialExecutor("outlast-writer")

    # For the workers.

    async def acquire(
        self, worker: str, local_rank: int, request: AcquireBuffer, spill: str
    ) -> BufferGranted:
        """Grants a buffer for one part. If memory is short, it is a file in ``spill``."""
        if problem := await self._await_room(request):
            return BufferGranted(problem=problem)
        buffer = self.buffers.for_worker(local_rank, request.size_bytes)
        if buffer is None and request.need == "snapshot":
            return BufferGranted(problem="there is too little memory")
        try:
            buffer = buffer or Buffer(spill)
        except OSError as error:
            return BufferGranted(problem=describe(error))
        buffer.in_use = True
        snapshot = self._snapshots.setdefault(request.version, _Snapshot(request.parts))
        snapshot.granted[request.part] = worker, Part(buffer, request.size_bytes)
        snapshot.dropped = False
        return BufferGranted(buffer.path, buffer.on_disk)

    def on_staged(self, staged: SnapshotStaged) -> None:
        snapshot = self._snapshots.get(staged.version)
        if snapshot is not None and staged.part in snapshot.granted:
            _, part = snapshot.granted.pop(staged.part)
            if staged.problem is None:
                snapshot.own[staged.part] = part
                snapshot.finite &= staged.finite
            else:
                part.buffer.free()
            self._collect()

    def on_exit(self, worker: str) -> None:
        """Frees the buffers that a worker was still filling. What it has staged stays."""
        for snapshot in self._snapshots.values():
            for part in [part for part, (owner, _) in snapshot.granted.items() if owner == worker]:
                snapshot.granted.pop(part)[1].buffer.free()
        self._collect()

    def paths(self, version: StateVersion) -> dict[int, str]:
        """The paths of a snapshot's buffers on this node, by part."""
        return {number: part.buffer.path for number, part in self.parts(version).items()}

    # For the coordinator.

    def keep(
        self, version: StateVersion, local_ranks: set[int], fallback: StateVersion | None = None
    ) -> None:
        """Makes this the snapshot to restore from, and frees the older ones but the fallback."""
        kept = [version] if fallback is None else [fallback, version]
        for other, snapshot in self._snapshots.items():
            snapshot.dropped |= other not in kept and (other < version or other in self._kept)
        self._set_kept(kept)
        self.buffers.trim(local_ranks)

    def release(self, version: StateVersion) -> None:
        if version in self._kept:
            if version in self._snapshots:
                self._snapshots[version].dropped = True
            self._set_kept([each for each in self._kept if each != version])

    def drop(self, version: StateVersion) -> None:
        if version in self._asking:
            self._asking.pop(version).set_result(False)
        if version in self._snapshots and version not in self._kept:
            self._snapshots[version].dropped = True
            self._collect()

    def pin(self, version: StateVersion, *, pinned: bool) -> None:
        self._congested &= pinned
        if version in self._snapshots:
            self._snapshots[version].pinned = pinned
            self._collect()

    def forget_pending(self) -> None:
        """Drops all but the kept snapshots: the coordinator that knew of the others is gone."""
        self._alone = True
        self._cut_off(lambda _: True)
        for version, snapshot in self._snapshots.items():
            snapshot.pinned, snapshot.dropped = False, version not in self._kept
        self._set_kept([version for version in self._kept if self.parts(version)])

    def rejoin(self) -> list[HeldSnapshot]:
        """There is a coordinator again. Returns what it must know."""
        self._alone = False
        return self._held(lambda snapshot: snapshot.parts)

    async def write(self, command: WriteSnapshot, storage: Storage) -> SnapshotWritten:
        held = self.parts(command.version)
        if not held.keys() >= set(command.parts):
            return SnapshotWritten(command.version, command.folder, {}, "its snapshot is gone")
        snapshot = self._snapshots[command.version]
        buffers = {shards.file_name(p, snapshot.total): held[p].buffer for p in command.parts}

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
            self._collect()

    # For copies.

    def parts(self, version: StateVersion) -> dict[int, Part]:
        return self._snapshots[version].parts if version in self._snapshots else {}

    def keep_too(self, version: StateVersion) -> None:
        """A node that joined after a snapshot was kept hears of it only when it is to copy it."""
        if version not in self._kept:
            self._set_kept(sorted([*self._kept, version]))

    def is_kept(self, version: StateVersion) -> bool:
        return version in self._kept

    @contextlib.contextmanager
    def transferring(self, version: StateVersion, cut_off: Callable[[], None]) -> Iterator[None]:
        """``cut_off`` is called if the snapshot stops being kept, before any buffer is reused."""
        self._transfers[cut_off] = version
        try:
            yield
        finally:
            del self._transfers[cut_off]

    def add_copies(self, of: HeldSnapshot, copies: dict[int, Part]) -> None:
        snapshot = self._snapshots.setdefault(of.version, _Snapshot(of.total))
        snapshot.finite, snapshot.dropped = snapshot.finite and of.finite, False
        for number, part in copies.items():
            if number in snapshot.parts:  # A worker may be reading the one that is there.
                part.buffer.free()
            else:
                snapshot.copies[number] = part

    def held_copies(self) -> list[HeldSnapshot]:
        return self._held(lambda snapshot: snapshot.copies)

    def drop_copies(self, version: StateVersion, numbers: list[int]) -> None:
        snapshot = self._snapshots.get(version)
        if snapshot is None or snapshot.writes:  # An abandoned write may still be reading them.
            return
        self._cut_off(lambda each: each == version)
        for number in snapshot.copies.keys() & numbers:
            snapshot.copies.pop(number).buffer.free()
        self._collect()
        self.buffers.close_free_copies()

    def _held(self, which: Callable[[_Snapshot], dict[int, Part]]) -> list[HeldSnapshot]:
        return [
            HeldSnapshot(version, sorted(which(snapshot)), snapshot.total, snapshot.finite)
            for version, snapshot in self._snapshots.items()
            if version in self._kept and which(snapshot)
        ]

    async def _await_room(self, request: AcquireBuffer) -> str | None:
        """Returns why there is none, if there is none."""
        wait_s = 0 if self._congested else _BUFFER_WAIT_S
        until = None if request.need == "must" else asyncio.get_running_loop().time() + wait_s
        while True:
            filled = {v for v, each in self._snapshots.items() if each.own or each.granted}
            copying = len(self._kept) > 1
            if request.version in filled:
                return None
            if copying and request.need == "snapshot":
                return "the last snapshot is still being copied"
            if len(filled) < 2:
                return None
            if self._paced and request.need == "snapshot":
                return "both buffers are in use"
            if copying:
                if not await self._make_room(request.version):
                    return "the group broke up"
                continue
            self._changed.clear()
            try:
                async with asyncio.timeout_at(until):
                    await self._changed.wait()
            except TimeoutError:
                self._congested = True  # Until a buffer is freed, no other save waits.
                return "skipped, because storage is still busy with earlier ones"

    async def _make_room(self, version: StateVersion) -> bool:
        """Has a kept snapshot released. Only the coordinator knows which one the job can spare."""
        if self._alone:
            if version.copy == ALONE:
                self.release(self._kept[-1])
            return version.copy == ALONE
        if version not in self._asking:
            self._asking[version] = asyncio.get_running_loop().create_future()
            self._report(RoomNeeded(version, list(self._kept)))
        return await asyncio.shield(self._asking[version])

    def _set_kept(self, kept: list[StateVersion]) -> None:
        self._kept = kept
        self._cut_off(lambda version: version not in kept)
        self._collect()
        self._changed.set()
        while self._asking:
            self._asking.popitem()[1].set_result(True)

    def _cut_off(self, condition: Callable[[StateVersion], bool]) -> None:
        for cut_off, version in self._transfers.items():
            if condition(version):
                cut_off()

    def _collect(self) -> None:
        """Frees the snapshots that are dropped, once they are neither pinned nor being written."""
        for version, snapshot in list(self._snapshots.items()):
            if snapshot.dropped and not snapshot.pinned and not snapshot.writes:
                for parts in (snapshot.own, snapshot.copies):
                    while parts:
                        parts.popitem()[1].buffer.free()
            if not snapshot.parts and not snapshot.granted:
                del self._snapshots[version]
                self._congested = False
                self._changed.set()
