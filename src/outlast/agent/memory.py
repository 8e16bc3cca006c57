"""How much memory there is, and whether the kernel has just killed for it."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator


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


def available_bytes() -> int:
    room = [(_field("/proc/meminfo", "MemAvailable:") or 0) * 1024]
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
                room.append(int(limit) - int(usage) + cache)
    return max(min(room), 0)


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

    def sample(self) -> None:
        """Call this once a second."""
        self._counts.append(_field(self._path, "oom_kill") or 0)

    def claim(self) -> bool:
        """Whether there is a recent OOM kill that no earlier call has accounted for."""
        floor = max(self._counts[0], self._claimed)
        found = (_field(self._path, "oom_kill") or 0) > floor
        self._claimed = floor + found
        return found
