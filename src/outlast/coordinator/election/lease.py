"""The leader's seat in a run folder: a journal record, and a lease that its holder keeps renewing.

No clocks are compared. The holder rewrites its lease file; a rival may take the seat once it has
itself watched that file stand still for a whole lease. The holder stops acting a little sooner. On
the holder's own machine a file lock tells at once whether it is alive.
"""

import contextlib
import fcntl
import os
import time
from enum import Enum, auto

from outlast.checkpoints.journal import Fenced, Journal, Leader, Resigned
from outlast.storage.base import Storage

LEASES = "leases"


class Holder(Enum):
    NONE = auto()
    ALIVE = auto()
    UNKNOWN = auto()  # Its lease has neither moved nor run out since we began to watch.


def clock() -> float:
    """Unlike the monotonic clock, it runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def machine_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


class Lease:
    """Every method blocks on storage."""

    def __init__(self, storage: Storage, node: str) -> None:
        self.storage = storage
        self.journal = Journal(storage)
        self._node = node
        self._lock: int | None = None
        self._renewals = 0
        self._watched: tuple[int, bytes | None] | None = None  # The term, and its lease's contents.
        self._watched_since = 0.0
        self._moved = False

    def look(self) -> Holder:
        journal = self.journal
        journal.refresh()
        leader = journal.leader
        if leader is None or journal.resigned is not None or leader.node == self._node:
            return Holder.NONE
        locked = self.is_locked(leader)
        if locked is False:
            return Holder.NONE
        seen = journal.term, self._read_lease(leader)
        if seen != self._watched:
            self._moved = self._watched is not None and self._watched[0] == journal.term
            self._watched, self._watched_since = seen, clock()
        if clock() - self._watched_since >= leader.lease_s:
            return Holder.NONE
        return Holder.ALIVE if locked or self._moved else Holder.UNKNOWN

    def take(self, leader: Leader) -> bool:
        """Claims the seat as ``look`` last saw it. False means that a rival was quicker."""
        former = self.journal.leader if self.journal.resigned is None else None
        watched = self._watched if self._watched and self._watched[0] == self.journal.term else None
        self._write_lease()
        self._hold_lock()
        try:
            self.journal.append(leader)
        except Fenced:
            self._let_go()
            return False
        self.storage.hold()
        if former is not None and former.node != self._node:
            if watched is not None and self.is_locked(former) is not False:
                self._outwait(former, watched[1])
            self.storage.remove(f"{LEASES}/{former.node}")
        return True

    def renew(self) -> bool:
        """Returns False if the seat has been taken."""
        self.journal.require_same_run()
        self._write_lease()
        if self.journal.deposed():
            self._let_go()
            return False
        if self._lock is not None:
            self._hold_lock()
        return True

    def resign(self, resigned: Resigned) -> None:
        try:
            self.journal.append(resigned)
        finally:
            self._let_go()

    def _outwait(self, former: Leader, lease: bytes | None) -> None:
        """A renewal between our last look and our claim lets the former leader act on."""
        if self._read_lease(former) != lease:
            for _ in range(5):
                time.sleep(former.lease_s / 5)
                self._write_lease()

    def _write_lease(self) -> None:
        self._renewals += 1
        self.storage.overwrite(f"{LEASES}/{self._node}", b"%020d\n" % self._renewals)

    def _read_lease(self, leader: Leader) -> bytes | None:
        try:
            return self.storage.read(f"{LEASES}/{leader.node}")
        except FileNotFoundError:
            return None

    def _hold_lock(self) -> None:
        """On the file that is there now: whoever takes the seat removes its former holder's."""
        if self._lock is not None and os.fstat(self._lock).st_nlink == 0:
            self._drop_lock()
        if self.storage.renames and self._lock is None:
            self._lock = os.open(self.storage.locate(f"{LEASES}/{self._node}"), os.O_RDWR)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            except OSError:  # Not every file system has locks. Then no rival here can get one.
                self._drop_lock()

    def _drop_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def _let_go(self) -> None:
        self._drop_lock()
        self.storage.remove(f"{LEASES}/{self._node}")

    def is_locked(self, leader: Leader) -> bool | None:
        """Whether the leader's process lives, where a lock can tell."""
        if not self.storage.renames or not leader.machine or leader.machine != machine_id():
            return None
        try:
            with open(self.storage.locate(f"{LEASES}/{leader.node}"), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        except OSError:
            return None
        return False
