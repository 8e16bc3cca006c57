"""How much memory there is, and whether the kernel has just killed for it."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator

_MAX_RESERVE_BYTES = 16 * 2**30


def _cgroups() -> Iterator[str]:
    """Our memory cgroup's folder and its ancestors', in either version of cgroups."""
    for entry in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = entry.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root = "/sys/fs/cgroup/memory" if controllers else "/sys/fs/cgroup"
            while path != "/" and path:
                yield root + path
                path = os.path.dirname(path)
            yield root


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _field(path: str, name: str) -> int | None:
    for line in _read(path).splitlines():
        words = line.split()
        if words and words[0] == name:
            return int(words[1])
    return None


def _limits() -> Iterator[tuple[int, int]]:
    """For the machine and for each cgroup with a limit: all of its bytes, and those left."""
    total, available = (
        (_field("/proc/meminfo", name) or 0) * 1024 for name in ("MemTotal:", "MemAvailable:")
    )
    yield total, available
    for folder in _cgroups():
        for limit_file, usage_file, cache_names in (
            ("memory.max", "memory.current", ("inactive_file", "active_file")),
            (
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                ("total_inactive_file", "total_active_file"),
            ),
        ):
            limit, usage = (_read(f"{folder}/{name}").strip() for name in (limit_file, usage_file))
            if limit.isdigit() and usage.isdigit():
                cache = sum(_field(f"{folder}/memory.stat", name) or 0 for name in cache_names)
                yield int(limit), int(limit) - int(usage) + cache


def tightest_limit() -> tuple[int, int]:
    """All bytes and those left, of the machine or the cgroup that has the fewest left."""
    total, left = min(_limits(), key=lambda limit: limit[1])
    return total, max(left, 0)


def available_bytes() -> int:
    return tightest_limit()[1]


def reserve_bytes() -> int:
    """What copies of snapshots leave free, for the training's own peaks."""
    return reserve_of(min(total for total, _ in _limits()))


def reserve_of(total_bytes: int) -> int:
    return min(total_bytes // 10, _MAX_RESERVE_BYTES)


def untouched_bytes(status: os.stat_result) -> int:
    return max(status.st_size - status.st_blocks * 512, 0)


def promised_bytes(name: str) -> int:
    """The untouched bytes of all memfds of that name that this user holds in this cgroup."""
    own_cgroup = _read("/proc/self/cgroup")
    found: dict[int, int] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if _read(f"/proc/{pid}/cgroup") == own_cgroup:
            found.update(_untouched_memfds(pid, f"{name} (deleted)"))
    return sum(found.values())


def own_promised_bytes() -> int:
    """The untouched bytes of this process's memfds."""
    return sum(size for _, size in _untouched_memfds("self", ""))


def _untouched_memfds(pid: str, prefix: str) -> Iterator[tuple[int, int]]:
    """Each one's inode, and its untouched bytes."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(entry.path).startswith(f"/memfd:{prefix}"):
                    yield entry.stat().st_ino, untouched_bytes(entry.stat())


def machine_id() -> str:
    """The same for all agents that share this memory, also from different containers."""
    return _read("/proc/sys/kernel/random/boot_id").strip()


class OomDetector:
    """Blames a SIGKILL on memory only if the kernel's count of OOM kills has just risen."""

    def __init__(self) -> None:
        files = (
            f"{f}/{name}" for f in _cgroups() for name in ("memory.events", "memory.oom_control")
        )
        self._path = next((f for f in files if _field(f, "oom_kill") is not None), "/proc/vmstat")
        self._counts: deque[int] = deque(maxlen=5)  # A large process takes seconds to die.
        self._claimed = 0
        self.sample()

    @property
    def kills(self) -> int:
        """So far, as of the last sample."""
        return self._counts[-1]

    def sample(self) -> None:
        """Call this once a second."""
        self._counts.append(_field(self._path, "oom_kill") or 0)

    def claim(self) -> bool:
        """Whether there is a recent OOM kill that no earlier call has accounted for."""
        floor = max(self._counts[0], self._claimed)
        found = (_field(self._path, "oom_kill") or 0) > floor
        self._claimed = floor + found
        return found
