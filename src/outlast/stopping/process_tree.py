"""All the processes of a job that we did not start, followed as they come and go."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable

from outlast.system import processes
from outlast.system.processes import Process

KILL_CHECK_S = 5.0
_TREE_LINES = 60
_COMMAND_WIDTH = 120


class ProcessTree:
    """Some processes, their descendants, and the members of the groups and sessions they lead.

    Whoever has been seen once stays known, so a process that loses its parent is not lost. The
    caller, and what it descends from, never belong.
    """

    def __init__(
        self, roots: Iterable[Process], *, groups: bool = True, whole_namespace: bool = False
    ) -> None:
        """``whole_namespace`` adds what was started in a root's container from outside."""
        self.roots = list(roots)
        self._groups = groups
        self._known = {identity(root) for root in self.roots}
        self._led: dict[int, int] = {}  # Groups and sessions, with their leader's start.
        self._shared = {
            root.group: root for root in self.roots if groups and root.group != root.pid
        }
        inits = [root for root in self.roots if whole_namespace and root.is_init()]
        self._namespaces = {_namespace(root) for root in inits} - {None, _namespace(None)}
        self.members: list[Process] = []
        self.look()

    def look(self) -> list[Process]:
        """The living members, oldest first."""
        table = {process.pid: process for process in processes.every_process()}
        us = table[processes.own_pid()]
        self._forget_emptied(table, us)
        children: dict[int, list[Process]] = {}
        for process in table.values():
            children.setdefault(process.parent, []).append(process)
        found: dict[int, Process] = {}
        while pending := [p for p in table.values() if p.pid not in found and self._has(p, table)]:
            while pending:
                process = pending.pop()
                found[process.pid] = process
                self._known.add(identity(process))
                if self._groups and process.pid == process.group != us.group:
                    self._led[process.pid] = process.started
                if process.pid != us.pid:
                    pending += [c for c in children.get(process.pid, []) if c.pid not in found]
        self._known = {identity(process) for process in found.values()}
        spared = _lineage(us, table)
        living = [p for p in found.values() if p.pid not in spared and not p.zombie]
        self.members = sorted(living, key=lambda process: (process.started, process.pid))
        return self.members

    def kill(self) -> list[Process]:
        """Returns the survivors."""
        deadline = time.monotonic() + KILL_CHECK_S
        # Frozen first: a child that is forked and orphaned between two looks would be missed.
        frozen: set[tuple[int, int]] = set()
        while time.monotonic() < deadline - KILL_CHECK_S / 2 and (
            loose := [p for p in self.look() if identity(p) not in frozen]
        ):
            for process in loose:
                process.signal(signal.SIGSTOP)
                frozen.add(identity(process))
        while self.look():
            for process in self.members:
                process.signal(signal.SIGKILL)
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return self.members

    def tree(self) -> str:
        """As of the last look."""
        pids = {process.pid for process in self.members}
        pending = [(p, 1) for p in reversed(self.members) if p.parent not in pids]
        lines: list[str] = []
        while pending and len(lines) < _TREE_LINES:
            process, depth = pending.pop()
            command = " ".join(" ".join(process.command()).split()) or f"[{process.name}]"
            lines.append(f"{'  ' * depth}{process.pid} {command[:_COMMAND_WIDTH]}")
            pending += [(p, depth + 1) for p in reversed(self.members) if p.parent == process.pid]
        if pending:
            lines.append(f"  and {len(pids) - len(lines)} more")
        return "\n".join(lines)

    def _has(self, process: Process, table: dict[int, Process]) -> bool:
        if identity(process) in self._known or {process.group, process.session} & self._led.keys():
            return True
        if root := self._shared.get(process.group):
            # The group is also that of whoever started the job, and of that one's other children.
            parent = table.get(process.parent)
            orphan = parent is None or parent.group != process.group
            if orphan and process.pid != process.group and process.started >= root.started:
                return True
        return bool(self._namespaces) and _namespace(process) in self._namespaces

    def _forget_emptied(self, table: dict[int, Process], us: Process) -> None:
        """The kernel keeps a group's number from being used again only while it has members."""
        used = {n for p in table.values() for n in (p.group, p.session)} - {0, us.group, us.session}
        self._led = {
            pid: started
            for pid, started in self._led.items()
            if pid in used and (pid not in table or table[pid].started == started)
        }
        self._shared = {
            pid: root
            for pid, root in self._shared.items()
            if pid in used and (pid not in table or table[pid].started <= root.started)
        }


def identity(process: Process) -> tuple[int, int]:
    return process.pid, process.started


def name_all(found: list[Process]) -> str:
    names = ", ".join(f"{process.pid} ({process.name})" for process in found[:16])
    return names + (f" and {len(found) - 16} more" if len(found) > 16 else "")


def _lineage(process: Process | None, table: dict[int, Process]) -> set[int]:
    pids = set()
    while process is not None and process.pid not in pids:
        pids.add(process.pid)
        process = table.get(process.parent)
    return pids


def _namespace(process: Process | None) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{process.pid if process else 'self'}/ns/pid")
    return None
