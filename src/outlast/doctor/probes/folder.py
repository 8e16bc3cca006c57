"""Tries the run folder, in a scratch folder inside it. Every method blocks.

The head makes the scratch folder. All nodes then race to create one file, as in an election, and
each times a write. Last, the head renews a lease and adds a record, which all have looked at
before: a network file system that caches shows those late.
"""

import contextlib
import mmap
import os
import shutil
import time
from collections.abc import Callable

import msgspec
import psutil

from outlast.coordinator.election.liveness import Liveness, RunObserver
from outlast.coordinator.health_records import asked_readmissions
from outlast.doctor.messages import ChangeSeen, FolderUse
from outlast.doctor.record import FolderRecord
from outlast.doctor.redaction import redact
from outlast.errors import OutlastError
from outlast.protocol.health import QuarantineEntry
from outlast.storage.base import Storage, lies_in

_TIMED_BYTES = 32 * 2**20
_FIRST_SIGHT_S = 3.0
_POLL_S = 0.1
ERRORS = (OSError, EOFError, OutlastError)


def find_run(storage: Storage) -> tuple[str, list[QuarantineEntry]]:
    """Names the run's coordinator, if it is live, and lists its quarantine. Writes nothing."""
    observer = RunObserver(storage)
    leader = observer.journal.leader if observer.judge() is Liveness.LIVE else None
    entries = observer.journal.quarantine
    readmitted = asked_readmissions(storage) if entries else []
    quarantine = [
        msgspec.structs.replace(entry, reason=redact(entry.reason))
        for entry in entries.values()
        if entry.id not in readmitted
    ]
    return f"pid {leader.pid} on {leader.host}" if leader else "", quarantine


class Scratch:
    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._made: list[str] = []  # The run folder and those above it that were not there.

    # The head's part.

    def make(self, record: FolderRecord) -> None:
        storage, name = self._storage, self._name
        if storage.is_local:
            path = storage.location
            while not os.path.lexists(path):
                self._made.append(path)
                path = os.path.dirname(path)
            record.file_system = _file_system(os.path.realpath(path))
            record.free_bytes = shutil.disk_usage(path).free
        if not storage.create(f"{name}/marker", b"1") or storage.create(f"{name}/marker", b"2"):
            raise OSError("a file that must be created only once was created twice")
        storage.overwrite(f"{name}/lease", b"1")
        if storage.supports_rename:
            storage.replace(f"{name}/staged/file", b"1")
            storage.rename(f"{name}/staged", f"{name}/committed")
            storage.read(f"{name}/committed/file")

    def change(self) -> set[int]:
        """Returns the nodes whose files the head sees."""
        written = self._storage.names(f"{self._name}/nodes")
        self._storage.overwrite(f"{self._name}/lease", b"2")
        self._storage.create(f"{self._name}/record", b"1")
        return {int(name) for name in written if name.isdecimal()}

    def remove(self) -> None:
        with contextlib.suppress(NotADirectoryError):
            self._storage.remove(self._name)
        for path in self._made:
            with contextlib.suppress(OSError):  # Something else has been put there meanwhile.
                os.rmdir(path)

    # Every node's part.

    def use(self, node: int) -> FolderUse:
        storage, name = self._storage, self._name
        location = redact(storage.location)
        if _await(lambda: storage.exists(f"{name}/marker"), _FIRST_SIGHT_S) is None:
            return FolderUse(location=location)
        won = storage.create(f"{name}/race", b"%d" % node)
        storage.create(f"{name}/nodes/{node}", b"1")
        self._has_changed()
        data, copy = mmap.mmap(-1, _TIMED_BYTES), bytearray(_TIMED_BYTES)  # Aligned, as a part is.
        data.write(os.urandom(_TIMED_BYTES))
        path = f"{name}/timed-{node}"
        try:
            began = time.monotonic()
            storage.write(path, memoryview(data))
            written = time.monotonic()
            storage.read_into(path, 0, memoryview(copy))
            read = time.monotonic()
        finally:
            storage.remove(path)
        return FolderUse(
            location=location,
            seen=True,
            problem=""
            if copy == data[:]
            else "a file came back with other bytes than were written",
            won_race=won,
            write_bytes_per_s=round(_TIMED_BYTES / (written - began)),
            read_bytes_per_s=round(_TIMED_BYTES / (read - written)),
        )

    def await_change(self, limit_s: float) -> ChangeSeen:
        return ChangeSeen(_await(self._has_changed, limit_s))

    def _has_changed(self) -> bool:
        recorded = self._storage.exists(f"{self._name}/record")
        return self._storage.read(f"{self._name}/lease") == b"2" and recorded


def _await(condition: Callable[[], bool], limit_s: float) -> float | None:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > limit_s:
            return None
        time.sleep(_POLL_S)
    return round(time.monotonic() - began, 3)


def _file_system(path: str) -> str:
    mounts = [each for each in psutil.disk_partitions(all=True) if lies_in(path, each.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return str(nearest.fstype) if nearest else ""
