"""Whether a process and its descendants are at work, as far as ``/proc`` shows."""

import os
import time
from dataclasses import dataclass

from outlast.protocol.hangs import Finding
from outlast.system import processes

# Heartbeats and loggers in the background stay below these.
_CPU_SHARE = 0.1
_BYTES_PER_S = 32 * 2**10
# Parts of the names of the kernel's functions in which a thread waits for no device or peer.
_IDLE_WAITS = "nanosleep", "futex", "pause", "sigsuspend", "sigtimedwait"


@dataclass(frozen=True, slots=True)
class Usage:
    """Totals so far, and the main thread's present state."""

    time: float
    own_cpu_s: float
    descendants_cpu_s: float
    moved_bytes: int
    main_thread_bytes: int
    state: str
    waits_outside: bool  # For a file, a socket or a process.


def compare(before: Usage, after: Usage) -> Finding:
    spent_s = after.time - before.time
    if after.state == "T":
        return "stopped"
    if after.descendants_cpu_s - before.descendants_cpu_s > _CPU_SHARE * spent_s:
        return "working"
    if after.moved_bytes - before.moved_bytes > _BYTES_PER_S * spent_s:
        return "working"
    # On a crowded machine, a thread that is always ready to run may get very little.
    if (
        after.own_cpu_s - before.own_cpu_s > _CPU_SHARE * spent_s
        or before.state == after.state == "R"
    ):
        return "computing"
    trickles = after.main_thread_bytes != before.main_thread_bytes
    return "blocked" if trickles or after.waits_outside else "idle"


def measure(process: processes.Process) -> Usage:
    """A child's totals go to its parent when it is reaped, so short-lived ones count too."""
    folder = f"/proc/{process.pid}"
    below = [f"/proc/{each.pid}" for each in processes.Walk(process.pid, lambda _: False).found]
    own_s, reaped_s = _cpu_s(folder)
    threads = [f"{folder}/task/{name}" for name in processes.listing(f"{folder}/task")]
    wait = processes.text(f"{folder}/wchan").strip("0")  # It is 0 if it runs, or is not shown.
    return Usage(
        time.monotonic(),
        own_s,
        reaped_s + sum(sum(_cpu_s(each)) for each in below),
        sum(map(_moved_bytes, [folder, *below])),
        _moved_bytes(f"{folder}/task/{process.pid}"),
        _state(folder),
        any(_state(each) == "D" for each in [*threads, *below])
        or bool(wait and not any(name in wait for name in _IDLE_WAITS)),
    )


def _stat(folder: str) -> list[str]:
    return processes.text(f"{folder}/stat").rpartition(")")[2].split()


def _state(folder: str) -> str:
    return "".join(_stat(folder)[:1])


def _cpu_s(folder: str) -> tuple[float, float]:
    """Its own, and that of the children that it has reaped."""
    ticks, hertz = [int(field) for field in _stat(folder)[11:15]], os.sysconf("SC_CLK_TCK")
    return sum(ticks[:2]) / hertz, sum(ticks[2:]) / hertz


def _moved_bytes(folder: str) -> int:
    """Mapped files show only in the counts of storage, and pipes only in those of calls."""
    counts = dict(line.split(": ") for line in processes.text(f"{folder}/io").splitlines())
    return sum(int(counts.get(name, 0)) for name in ("rchar", "wchar", "read_bytes", "write_bytes"))
