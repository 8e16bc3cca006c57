"""Tracks the processes of a job that we did not start."""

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

    A process stays a member once it has been seen, even if its parent exits. The caller and its
    ancestors are never members.
    """

    def __init__(
        self, roots: Iterable[Process], *, groups: bool = True, whole_namespace: bool = False
    ) -> None:
        """``whole_namespace`` adds what was started in a root's container from outside."""
        self.roots = list(roots)
        self._groups = groups
        self._known = {identity(root) for root in self.roots}
        self._led_groups: dict[int, int] = {}  # Groups and sessions, with their leader's start.
        self._shared_groups = {
            root.group: root for root in self.roots if groups and root.group != root.pid
        }
        inits = [root for root in self.roots if whole_namespace and root.is_init()]
        self._namespaces = {_namespace(root) for root in inits} - {None, _namespace(None)}
        self.members: list[Process] = []
        self.refresh()

    def refresh(self) -> list[Process]:
        """Reads the process table, and returns the living members, oldest first."""
        table = {process.pid: process for process in processes.every_process()}
        caller = table[processes.own_pid()]
        self._forget_emptied(table, caller)
        children: dict[int, list[Process]] = {}
        for process in table.values():
            children.setdefault(process.parent, []).append(process)
        found: dict[int, Process] = {}
        while pending := [
            p for p in table.values() if p.pid not in found and self._is_member(p, table)
        ]:
            while pending:
                process = pending.pop()
                found[process.pid] = process
                self._known.add(identity(process))
                if self._groups and process.pid == process.group != caller.group:
                    self._led_groups[process.pid] = process.started
                if process.pid != caller.pid:
                    pending += [c for c in children.get(process.pid, []) if c.pid not in found]
        self._known = {identity(process) for process in found.values()}
        spared = _self_and_ancestors(caller, table)
        living = [p for p in found.values() if p.pid not in spared and not p.zombie]
        self.members = sorted(living, key=lambda process: (process.started, process.pid))
        return self.members

    def kill(self) -> list[Process]:
        """Returns the survivors."""
        deadline = time.monotonic() + KILL_CHECK_S
        # Stop them all before killing any. Otherwise a process could fork between our scan and its
        # death, and its orphan would no longer be found below it.
        frozen: set[tuple[int, int]] = set()
        while time.monotonic() < deadline - KILL_CHECK_S / 2 and (
            running := [p for p in self.refresh() if identity(p) not in frozen]
        ):
            for process in running:
                process.signal(signal.SIGSTOP)
                frozen.add(identity(process))
        while self.refresh():
            for process in self.members:
                process.signal(signal.SIGKILL)
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return self.members

    def describe(self) -> str:
        """The members as indented lines, as of the last ``refresh``."""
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

    def _is_member(self, process: Process, table: dict[int, Process]) -> bool:
        if (
            identity(process) in self._known
            or {process.group, process.session} & self._led_groups.keys()
        ):
            return True
        if root := self._shared_groups.get(process.group):
            # The root shares this group with whoever started it, and with that process's other
            # children. Only orphans younger than the root count as the job's. If the caller is in
            # the group too, ``_forget_emptied`` has dropped it, and none count.
            parent = table.get(process.parent)
            orphan = parent is None or parent.group != process.group
            if orphan and process.pid != process.group and process.started >= root.started:
                return True
        return bool(self._namespaces) and _namespace(process) in self._namespaces

    def _forget_emptied(self, table: dict[int, Process], caller: Process) -> None:
        """Forgets groups with no members, because the kernel may then reuse their numbers."""
        used = {n for p in table.values() for n in (p.group, p.session)} - {
            0,
            caller.group,
            caller.session,
        }
        self._led_groups = {
            pid: started
            for pid, started in self._led_groups.items()
            if pid in used and (pid not in table or table[pid].started == started)
        }
        self._shared_groups = {
            pid: root
            for pid, root in self._shared_groups.items()
            if pid in used and (pid not in table or table[pid].started <= root.started)
        }


def identity(process: Process) -> tuple[int, int]:
    return process.pid, process.started


def describe_all(found: list[Process]) -> str:
    names = ", ".join(f"{process.pid} ({process.name})" for process in found[:16])
    return names + (f" and {len(found) - 16} more" if len(found) > 16 else "")


def _self_and_ancestors(process: Process | None, table: dict[int, Process]) -> set[int]:
    pids = set()
    while process is not None and process.pid not in pids:
        pids.add(process.pid)
        process = table.get(process.parent)
    return pids


def _namespace(process: Process | None) -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{process.pid if process else 'self'}/ns/pid")
    return None
