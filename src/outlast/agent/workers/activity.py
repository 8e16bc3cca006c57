"""Whether a process and its descendants are at work, as far as ``/proc`` shows."""

import contextlib
import os
import re
import time
from dataclasses import dataclass

from outlast.protocol.hangs import DATA_PLACES, Finding, Place
from outlast.system import processes

# Heartbeats and loggers in the background stay below these.
_CPU_SHARE = 0.1
_BYTES_PER_S = 32 * 2**10
# Parts of the names of the kernel's functions in which a thread waits for no device or peer.
_IDLE_WAITS = "nanosleep", "futex", "pause", "sigsuspend", "sigtimedwait"
# Those in which a loader's processes wait for each other, or are stopped. A poll may be for a
# server too, which shows in a connection.
_LOADER_WAITS = "poll", "select", "pipe_read", "do_wait", "more_packets", "signal"
_LAST_SERVER_PORT = 9999  # Process groups connect to higher ports.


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
    wakes: int | None  # Of the main thread, if it is in an idle wait.
    descendants_wakes: dict[str, int]  # Likewise, by their folders.
    may_fetch: bool  # Some thread of them all may be waiting for storage or for a server.


def compare(before: Usage, after: Usage, place: Place | None) -> Finding:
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
    if place in DATA_PLACES:
        return "idle" if _is_deadlocked(before, after, place) else "blocked"
    trickles = after.main_thread_bytes != before.main_thread_bytes
    return "blocked" if trickles or after.waits_outside else "idle"


def _is_deadlocked(before: Usage, after: Usage, place: Place | None) -> bool:
    """Tells a dead loader from slow storage. One that sleeps and wakes is trying again."""
    if before.may_fetch or after.may_fetch or before.descendants_wakes != after.descendants_wakes:
        return False
    # A rank that waits for its loader's processes wakes now and then, to see if they are alive.
    return place == "loader" or (after.wakes is not None and before.wakes == after.wakes)


def measure(process: processes.Process) -> Usage:
    """A child's totals go to its parent when it is reaped, so short-lived ones count too."""
    folder = f"/proc/{process.pid}"
    below = [f"/proc/{each.pid}" for each in processes.Walk(process.pid, lambda _: False).found]
    own_s, reaped_s = _cpu_s(folder)
    on_disk = any(_state(each) == "D" for each in [*_threads(folder), *below])
    alive = [each for each in below if _state(each) != "Z"]
    return Usage(
        time.monotonic(),
        own_s,
        reaped_s + sum(sum(_cpu_s(each)) for each in below),
        sum(map(_moved_bytes, [folder, *below])),
        _moved_bytes(f"{folder}/task/{process.pid}"),
        _state(folder),
        on_disk or bool(_wait(folder) and not _waits_in(folder, _IDLE_WAITS)),
        _wakes(folder),
        {each: wakes for each in alive if (wakes := _wakes(each)) is not None},
        on_disk or _may_fetch(folder, alive),
    )


def _may_fetch(folder: str, below: list[str]) -> bool:
    """A forked loader has its rank's connections too, so only those count that it has made."""
    threads = [folder, *(thread for each in below for thread in _threads(each))]
    if not all(_waits_in(each, (*_IDLE_WAITS, *_LOADER_WAITS)) for each in threads):
        return True
    ports, own = _remote_ports(folder), _open_files(folder)
    if any(ports[each] <= _LAST_SERVER_PORT for each in own & ports.keys()):
        return True
    return any((_open_files(each) - own) & ports.keys() for each in below)


def _remote_ports(folder: str) -> dict[str, int]:
    """Of all TCP connections that the process can see, by the name that a descriptor links to."""
    tables = (processes.text(f"{folder}/net/{name}") for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    ports = {f"socket:[{row[9]}]": int(row[2].rpartition(":")[2], 16) for row in rows}
    return {name: port for name, port in ports.items() if port}


def _open_files(folder: str) -> set[str]:
    names = set()
    for number in processes.listing(f"{folder}/fd"):
        with contextlib.suppress(OSError):
            names.add(os.readlink(f"{folder}/fd/{number}"))
    return names


def _threads(folder: str) -> list[str]:
    return [f"{folder}/task/{name}" for name in processes.listing(f"{folder}/task")]


def _wait(folder: str) -> str:
    """Empty if it runs, or the kernel does not show it."""
    return processes.text(f"{folder}/wchan").strip("0")


def _waits_in(folder: str, names: tuple[str, ...]) -> bool:
    wait = _wait(folder)
    return any(name in wait for name in names)


def _wakes(folder: str) -> int | None:
    found = re.search(
        r"^voluntary_ctxt_switches:\s*(\d+)", processes.text(f"{folder}/status"), re.M
    )
    return int(found[1]) if found and _waits_in(folder, _IDLE_WAITS) else None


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
