"""The leader's lease in a run folder: a journal record, and a file that it keeps rewriting.

A standby takes over when it has seen no renewal for one lease period, by its own clock, so clocks
are never compared. The leader stops acting a little sooner than that. On the leader's own machine,
a file lock tells at once whether it is alive.
"""

import contextlib
import fcntl
import os
import time
from enum import Enum, auto

from outlast.checkpoints.journal.log import Fenced, Journal
from outlast.checkpoints.journal.records import Leader, Resigned
from outlast.storage.base import Storage

LEASES = "leases"
_SHORTEST_PATIENCE_S = 2.0


class LeaseState(Enum):
    FREE = auto()
    HELD = auto()
    UNKNOWN = auto()  # We have seen no renewal yet, and have not watched for a whole lease period.


def clock() -> float:
    """Unlike the monotonic clock, it runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def patience_s(lease_s: float) -> float:
    """For one request to an object store. After one that stalls, a renewal is still in time."""
    return max(lease_s / 3, _SHORTEST_PATIENCE_S)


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
        self._device = 0  # Of the file that we have locked.
        self._renewals = 0
        self._watched: tuple[int, bytes | None] | None = None  # The term, and its lease's contents.
        self._watched_since = 0.0
        self._seen_renewal = False

    def observe(self) -> LeaseState:
        try:
            return self._observe()
        except OSError:
            self.watch_anew()
            raise

    def watch_anew(self) -> None:
        """For when storage has failed us. It may have failed the leader's renewals too."""
        self._watched = None

    def _observe(self) -> LeaseState:
        journal = self.journal
        journal.refresh()
        leader = journal.leader
        if leader is None or journal.resigned is not None or leader.node == self._node:
            return LeaseState.FREE
        locked = self.is_locked(leader)
        if locked is False:
            return LeaseState.FREE
        seen = journal.term, self._read_lease(leader)
        if seen != self._watched:
            self._seen_renewal = self._watched is not None and self._watched[0] == journal.term
            self._watched, self._watched_since = seen, clock()
        if clock() - self._watched_since >= leader.lease_s:
            return LeaseState.FREE
        return LeaseState.HELD if locked or self._seen_renewal else LeaseState.UNKNOWN

    def acquire(self, leader: Leader) -> bool:
        """Claims the lease as ``observe`` last saw it. Returns False if a rival was quicker."""
        previous = self.journal.leader if self.journal.resigned is None else None
        watched = self._watched if self._watched and self._watched[0] == self.journal.term else None
        self._write_lease()
        self._hold_lock()
        if self._lock is not None:
            self._write_lease()  # Now with the lock's device.
        try:
            self.journal.append(leader)
        except Fenced:
            self._release()
            return False
        self.storage.hold()
        if previous is not None and previous.node != self._node:
            if watched is not None and self.is_locked(previous) is not False:
                self._wait_out(previous, watched[1])
            self.storage.remove(f"{LEASES}/{previous.node}")
        return True

    def renew(self) -> bool:
        """Returns False if another node has taken over."""
        self.journal.require_same_run()
        self._write_lease()
        if self.journal.deposed():
            self._release()
            return False
        if self._lock is not None:
            self._hold_lock()
        return True

    def resign(self, resigned: Resigned) -> None:
        try:
            self.journal.append(resigned)
        finally:
            self._release()

    def _wait_out(self, previous: Leader, lease: bytes | None) -> None:
        """Waits one more lease period if the previous leader has renewed after all.

        It may renew between our last observation and our journal record. That renewal succeeds,
        since our record is not there yet, so it acts as the leader until the renewal runs out.
        """
        if self._read_lease(previous) != lease:
            for _ in range(5):
                time.sleep(previous.lease_s / 5)
                self._write_lease()

    def _write_lease(self) -> None:
        self._renewals += 1
        text = b"%020d\n" % self._renewals
        if self.storage.is_local:
            text += b"%020d\n" % self._device
        self.storage.overwrite(f"{LEASES}/{self._node}", text)

    def _read_lease(self, leader: Leader) -> bytes | None:
        try:
            return self.storage.read(f"{LEASES}/{leader.node}")
        except FileNotFoundError:
            return None

    def _hold_lock(self) -> None:
        """Locks our lease file. A rival may have removed the one that we locked before."""
        if self._lock is not None and _is_removed(self._lock):
            self._drop_lock()
        if self.storage.is_local and self._lock is None:
            self._lock = os.open(self.storage.locate(f"{LEASES}/{self._node}"), os.O_RDWR)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                self._device = os.fstat(self._lock).st_dev
            except OSError:  # Not every file system has locks. Then no rival here can get one.
                self._drop_lock()

    def _drop_lock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with contextlib.suppress(OSError):  # NFS reports a stale file here too.
                os.close(lock)

    def _release(self) -> None:
        self._drop_lock()
        self.storage.remove(f"{LEASES}/{self._node}")

    def is_locked(self, leader: Leader) -> bool | None:
        """Whether the leader's process lives, where a lock can tell."""
        if not self.storage.is_local or not leader.machine or leader.machine != machine_id():
            return None
        self.storage.revalidate(LEASES)
        try:
            with open(self.storage.locate(f"{LEASES}/{leader.node}"), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                # Two containers may each have mounted the folder, and then have locks of their own.
                device = b"%020d" % os.fstat(file.fileno()).st_dev
                return False if file.read().split()[1:] in ([], [device]) else None
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        except OSError:
            return None


def _is_removed(fd: int) -> bool:
    try:
        return os.fstat(fd).st_nlink == 0
    except OSError:  # On NFS, a file that another machine has removed is stale.
        return True
