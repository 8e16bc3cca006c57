"""The memory that holds a snapshot's parts.

The buffers are memfds that the agent holds: they outlive any worker, need no room in /dev/shm, and
vanish with the agent. They are reused, since faulting pages in costs more than filling them.
"""

import contextlib
import itertools
import mmap
import os
import tempfile
from collections.abc import Callable

from outlast import wording
from outlast.agent import memory
from outlast.system import processes, syscalls

_NAME = "outlast-snapshot"
MEMORY_SHARE = 0.9
_MAX_AGENTS = 16  # If this many could take the same bytes at once, none need look at the others.
_SLACK_BYTES = 2**16  # Headers vary in length.
_serials = itertools.count()


class ShortOfMemory(Exception):
    """Its text gives the numbers."""


class Buffer:
    def __init__(self, folder: str | None = None) -> None:
        """With a ``folder`` it is a file there, and not memory."""
        if folder is None:
            self.fd = syscalls.memfd_create(_NAME)
        else:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self.fd = os.dup(file.fileno())
        self.on_disk = folder is not None
        self.in_use = False
        # Workers cache their mappings by this path. Descriptor numbers are reused, so the serial
        # number keeps a new buffer from being taken for a closed one.
        self.path = f"/proc/{processes.own_pid()}/fd/{self.fd}#{next(_serials)}"
        self._mapping: mmap.mmap | None = None

    @property
    def size_bytes(self) -> int:
        return os.fstat(self.fd).st_size

    @property
    def untouched_bytes(self) -> int:
        return memory.untouched_bytes(os.fstat(self.fd))

    def is_oversized(self, size_bytes: int) -> bool:
        """A first step's snapshot may hold gradients that later ones do not."""
        return self.size_bytes > 1.25 * size_bytes + 2**20

    def view(self, *, writable: bool = False) -> memoryview:
        """The mapping is kept: building its page tables again would slow each write by a fifth."""
        if self._mapping is None or len(self._mapping) != self.size_bytes:
            self._mapping = mmap.mmap(self.fd, 0)
        view = memoryview(self._mapping)
        return view if writable else view.toreadonly()

    def free(self) -> None:
        self.in_use = False
        if self.on_disk:
            self.close()

    def close(self) -> None:
        self._mapping = None
        os.close(self.fd)


class Buffers:
    """The workers' own buffers come first. Copies get what is left, above a reserve."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._own: dict[int, list[Buffer]] = {}  # By local rank, whose worker has them mapped.
        self._copies: list[Buffer] = []
        self._idle: set[Buffer] = set()  # Those for copies that were free at the last ``trim``.
        self._warned = False
        self._refused_bytes = 0  # A worker has found no room for these.

    def for_worker(self, local_rank: int, size_bytes: int) -> Buffer | None:
        buffer = next((b for b in self._own.get(local_rank, []) if not b.in_use), None)
        if buffer is not None and buffer.is_oversized(size_bytes):
            self._own[local_rank].remove(buffer)
            buffer.close()
            buffer = None
        if buffer is None:
            return self._add(local_rank, size_bytes)
        return buffer if self._grow(buffer, size_bytes) else None

    def prepare(self, local_rank: int, size_bytes: int) -> list[str]:
        """Allocates a worker's two buffers early, so that it can fault their pages in."""
        buffers = self._own.setdefault(local_rank, [])
        for buffer in buffers:
            self._grow(buffer, size_bytes)
        while len(buffers) < 2 and self._add(local_rank, size_bytes):
            pass
        ready = [buffer for buffer in buffers if buffer.size_bytes >= size_bytes]
        return [buffer.path for buffer in sorted(ready, key=lambda buffer: buffer.in_use)]

    def for_copies(self, sizes: list[int]) -> list[Buffer]:
        """All of them, or ``ShortOfMemory``. The first need room for the next snapshot's too."""
        taken: dict[int, Buffer] = {}
        for index, size_bytes in enumerate(sizes):
            free = (b for b in self._copies if not b.in_use and b.size_bytes >= size_bytes)
            if buffer := next((b for b in free if not b.is_oversized(size_bytes)), None):
                taken[index], buffer.in_use = buffer, True
        try:
            if lacking := [index for index in range(len(sizes)) if index not in taken]:
                self.close_free_copies()
                self._check_room(sum(sizes[index] for index in lacking), sum(sizes))
            for index in lacking:
                buffer = taken[index] = Buffer()
                self._copies.append(buffer)
                os.ftruncate(buffer.fd, sizes[index] + _SLACK_BYTES)
                buffer.in_use = True
        except BaseException:
            for buffer in taken.values():
                buffer.free()
            raise
        self._idle -= set(taken.values())
        return [taken[index] for index in range(len(sizes))]

    def shortage(self) -> str | None:
        """Why the copies must give their memory back, if they must. Call it once a second."""
        refused_bytes, self._refused_bytes = self._refused_bytes, 0
        if not self._copies:
            return None
        if refused_bytes:
            why = f"a worker found no {wording.size(refused_bytes)} for its own part"
        elif (available_bytes := memory.available_bytes()) < memory.reserve_bytes() / 2:
            why = f"only {wording.size(available_bytes)} was left"
        else:
            return None
        held_bytes = sum(buffer.size_bytes for buffer in self._copies)
        return f"they took {wording.size(held_bytes)} of memory, and {why}"

    def trim(self, local_ranks: set[int]) -> None:
        """At each snapshot: closes those of workers that are gone, and those that no copy took."""
        for local_rank in self._own.keys() - local_ranks:
            for buffer in [buffer for buffer in self._own[local_rank] if not buffer.in_use]:
                self._own[local_rank].remove(buffer)
                buffer.close()
        self._close_copies(self._idle)
        self._idle = {buffer for buffer in self._copies if not buffer.in_use}

    def close_free_copies(self) -> None:
        self._close_copies({buffer for buffer in self._copies if not buffer.in_use})

    def _close_copies(self, buffers: set[Buffer]) -> None:
        for buffer in buffers:
            buffer.close()
        self._copies = [buffer for buffer in self._copies if buffer not in buffers]
        self._idle = self._idle - buffers

    def _check_room(self, more_bytes: int, snapshot_bytes: int) -> None:
        held_bytes = sum(buffer.size_bytes for buffer in self._copies)
        needed_bytes = max(more_bytes, 2 * snapshot_bytes - held_bytes)
        reserve_bytes = memory.reserve_bytes()
        left_bytes = max(memory.available_bytes() - self._promised_bytes(), 0)
        if needed_bytes > left_bytes - reserve_bytes:
            raise ShortOfMemory(
                f"they need 2 x {wording.size(snapshot_bytes)} of memory, and it has"
                f" {wording.size(left_bytes + held_bytes)} for them, of which"
                f" {wording.size(reserve_bytes)} must stay free"
            )

    def _promised_bytes(self) -> int:
        buffers = itertools.chain(self._copies, *self._own.values())
        return sum(buffer.untouched_bytes for buffer in buffers)

    def _add(self, local_rank: int, size_bytes: int) -> Buffer | None:
        buffer = Buffer()
        if not self._grow(buffer, size_bytes):
            buffer.close()
            return None
        self._own.setdefault(local_rank, []).append(buffer)
        return buffer

    def _grow(self, buffer: Buffer, size_bytes: int) -> bool:
        before_bytes = buffer.size_bytes
        more = size_bytes - before_bytes
        if more <= 0:
            return True
        if more > self._room_bytes():
            self.close_free_copies()
        if more <= (room := self._room_bytes()):
            with contextlib.suppress(OSError):
                os.ftruncate(buffer.fd, size_bytes + _SLACK_BYTES)
                # Pages count as free until they are touched, so other agents here may have been
                # promised the same ones. Each grows its buffer first and looks afterwards: of two
                # that do so at once, at least one sees the other.
                if more * _MAX_AGENTS > room:
                    promised_bytes = memory.promised_bytes(_NAME) - more - _SLACK_BYTES
                    room = memory.available_bytes() * MEMORY_SHARE - promised_bytes
                if more <= room:
                    return True
                os.ftruncate(buffer.fd, before_bytes)
        if self._copies:
            self._refused_bytes = size_bytes
        elif not self._warned:
            self._warned = True
            self._say(
                f"WARNING: snapshots need 2 x {size_bytes / 2**20:.0f} MiB of memory for each"
                f" worker here, and {max(room, 0) / 2**20:.0f} MiB are left. Checkpoints that"
                " find no buffer go directly to disk, and training waits for them."
            )
        return False

    def _room_bytes(self) -> float:
        return memory.available_bytes() * MEMORY_SHARE - self._promised_bytes()
