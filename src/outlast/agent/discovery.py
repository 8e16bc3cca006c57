"""How commands such as ``outlast stop`` find the agents on their machine.

Each agent holds a memfd with a known name. It has no path, so it vanishes however the agent ends.
"""

import contextlib
import os

import msgspec

from outlast.protocol.values import Value
from outlast.system import syscalls
from outlast.system.processes import Process

_NAME = "outlast-agent"


class DiscoveryRecord(Value):
    run_dir: str = ""  # As the agent sees it; empty until it has joined its job.
    sees_folder: bool = True


class DiscoveryFile:
    def __init__(self) -> None:
        self._fd = syscalls.memfd_create(_NAME)

    def write(self, record: DiscoveryRecord) -> None:
        data = msgspec.msgpack.encode([os.fsencode(record.run_dir), record.sees_folder])
        os.pwrite(self._fd, data, 0)
        os.ftruncate(self._fd, len(data))

    def close(self) -> None:
        os.close(self._fd)


def read_discovery_record(process: Process) -> DiscoveryRecord | None:
    """Returns None unless the process is an agent whose open files we may read."""
    folder = f"/proc/{process.pid}/fd"
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(entry.path) == f"/memfd:{_NAME} (deleted)":
                    with open(entry.path, "rb") as file:
                        return _decode(file.read(2**16))
    return None


def _decode(data: bytes) -> DiscoveryRecord:
    try:
        run_dir, sees_folder = msgspec.msgpack.decode(data, type=tuple[bytes, bool])
    except msgspec.MsgspecError:  # Not written yet, or being written.
        return DiscoveryRecord()
    return DiscoveryRecord(os.fsdecode(run_dir), sees_folder)
