"""Whether this node has the least disk and memory that any job needs. Both functions block."""

import contextlib
import os

import psutil

from outlast.agent import memory
from outlast.wording import size

_LEAST_DISK_BYTES = 64 * 2**20
_LEAST_MEMORY_BYTES = 2**30


def disk_problem() -> str:
    """Of the temporary folder, where compilers keep their caches and NCCL its files."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    try:
        disk = os.statvfs(folder)
    except OSError:
        return ""
    if disk.f_flag & os.ST_RDONLY:  # As in many containers. Python then chooses another folder.
        return ""
    free_bytes = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    if free_bytes < min(disk.f_blocks * disk.f_frsize / 100, _LEAST_DISK_BYTES):
        return f"{folder} has only {size(free_bytes)} free"
    return f"{folder} has no inodes left" if disk.f_files and not disk.f_ffree else ""


def memory_problem() -> str:
    """What the job itself takes does not count: it would take as much on any other node."""
    least_bytes = min(memory.reserve_bytes() // 4, _LEAST_MEMORY_BYTES)
    room_bytes = memory.available_bytes()
    if room_bytes >= least_bytes or (room_bytes := room_bytes + _own_bytes()) >= least_bytes:
        return ""
    return f"other programs leave the job only {size(room_bytes)} of memory"


def _own_bytes() -> int:
    """Of this agent's descendants, and of the snapshots that it holds."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(path := f"/proc/self/fd/{name}").startswith("/memfd:"):
                total += os.stat(path).st_blocks * 512
    return total
