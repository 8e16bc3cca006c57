"""The agent's connection to its fork server, and killing what a worker leaves behind."""

import asyncio
import contextlib
import os
import resource
import secrets
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable

from outlast.agent.launch import Route
from outlast.agent.logs.output import Output
from outlast.forkserver.protocol import (
    INTERPRETER,
    Fork,
    Forked,
    Reaped,
    Replayed,
    Reply,
    Request,
    Started,
)
from outlast.protocol.framing import Frames, frame
from outlast.system import processes
from outlast.system.processes import Process, Walk

KILL_CHECK_S = 5.0
_TAGS = 2**32


class ForkServer:
    def __init__(
        self, environment: dict[str, str], label: list[str], *, quiet: bool = False
    ) -> None:
        """Starts the server at once, so that it imports torch during the rendezvous."""
        self._loop = asyncio.get_running_loop()
        processes.adopt_orphans()  # If the server dies, its descendants become ours.
        self._channel, theirs = socket.socketpair()
        route = Route(console=not quiet)  # Imports may print warnings.
        self.output = Output(os.devnull, route, route)
        stdout, stderr = self.output.descriptors
        with theirs, open(stdout, "wb"), open(stderr, "wb"):
            self._process = subprocess.Popen(
                [*INTERPRETER, "serve", str(theirs.fileno()), str(os.getpid()), *label],
                env=os.environ | environment,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel.setblocking(False)
        self._frames: Frames[Reply] = Frames(Reply)
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._proc_pid: int | None = None
        self._first_tag = (secrets.randbits(24) + 1) * _TAGS
        self._tags_given = 0
        # The tags that are in use, each with its worker's pid.
        self._live_tags: dict[int, int | None] = {}
        self._sessions: deque[int] = deque(maxlen=1024)
        self.alive = True
        self._listeners: dict[str, Callable[[Forked | Reaped], None]] = {}
        self.on_death: Callable[[], None] = lambda: None
        self.on_replayed: Callable[[Replayed], None] = lambda _: None
        self._loop.add_reader(self._channel, self._receive)

    def limit_files(self, limits: tuple[int, int]) -> None:
        resource.prlimit(self._process.pid, resource.RLIMIT_NOFILE, limits)

    def new_tag(self) -> int:
        self._tags_given += 1
        self._live_tags[self._first_tag + self._tags_given] = None
        return self._first_tag + self._tags_given

    def note_pid(self, tag: int, pid: int) -> None:
        if processes.own_pid() == os.getpid():  # Otherwise /proc has other numbers.
            self._live_tags[tag] = pid
            self._sessions.append(pid)

    def fork(
        self, request: Fork, descriptors: list[int], listener: Callable[[Forked | Reaped], None]
    ) -> None:
        self._listeners[request.worker] = listener
        self.send(request, descriptors)

    def send(self, request: Request, descriptors: list[int] | None = None) -> None:
        """Queues a request. The descriptors are closed once they are sent."""
        self._outbox.append((frame(request), descriptors or []))
        self._flush()

    async def kill_descendants(self, tag: int, deadline: Callable[[], float]) -> list[Process]:
        """Ends a dead worker's descendants: SIGTERM, and SIGKILL at the deadline.

        Returns those that survive even that.
        """
        warned: set[tuple[int, int]] = set()
        pause_s, killing_since = 0.0005, None
        try:
            while self.alive and self._proc_pid is not None:
                walk = Walk(
                    self._proc_pid, lambda process: self._belongs_to_another_worker(process, tag)
                )
                if not walk.found and walk.settled:
                    break
                now = self._loop.time()
                if killing_since is None and now >= deadline():
                    pause_s, killing_since = 0, now
                if killing_since is not None and now - killing_since > KILL_CHECK_S:
                    return walk.found
                for process in walk.found:
                    if killing_since is not None:
                        process.signal(signal.SIGKILL)
                    elif (process.pid, process.started) not in warned:
                        process.signal(signal.SIGTERM)
                        process.signal(signal.SIGCONT)
                warned = {(process.pid, process.started) for process in walk.found}
                await asyncio.sleep(pause_s)
                pause_s = min(pause_s * 2 or 0.0001, 0.05 if killing_since is None else 0.001)
            return []
        finally:
            self._live_tags.pop(tag, None)

    def find(self, pid: int) -> Process | None:
        """The descendant that has this pid in our namespace."""
        found = Walk(self._proc_pid, lambda _: False).found if self._proc_pid else []
        return next((process for process in found if process.inner_pid() == pid), None)

    def behind_shells(self, pid: int | None) -> list[Process]:
        """If the worker is a shell, returns the topmost processes below it that are not shells."""
        worker = self.find(pid) if pid else None
        if worker is None or not worker.is_shell():
            return []
        shells, found = {worker.pid}, []
        for process in Walk(worker.pid, lambda _: False).found:  # Parents come before children.
            if process.parent in shells and process.is_shell():
                shells.add(process.pid)
            elif process.parent in shells:
                found.append(process)
        return found

    def close(self) -> list[Process]:
        """Kills the server and all its descendants. Returns the survivors."""
        survivors = []
        if self.alive and self._proc_pid is not None:
            survivors = processes.kill_below(self._proc_pid, lambda _: False, lambda: None)
        self._disconnect()
        self._process.kill()
        self._process.wait()
        # The server's descendants are our children now. Spare any other child, such as one that we
        # inherited from a shell that ran `exec outlast`.
        orphans = processes.kill_below(
            processes.own_pid(),
            lambda p: not self._is_ours(p),
            self.reap_orphans,
            0 if survivors else 5,
        )
        return survivors or orphans

    def reap_orphans(self) -> None:
        """As a subreaper or as PID 1, we inherit children that nobody else will wait for."""
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if child.si_pid == self._process.pid and self._process.returncode is None:
                    self._process.wait()
                else:
                    os.waitpid(child.si_pid, 0)

    def _belongs_to_another_worker(self, process: Process, own_tag: int) -> bool:
        tag = process.tag()
        if tag is not None and tag in self._live_tags:
            return tag != own_tag
        others = (pid for other, pid in self._live_tags.items() if other != own_tag)
        return process.session in others

    def _is_ours(self, process: Process) -> bool:
        tag = process.tag()
        tagged = tag is not None and self._first_tag < tag <= self._first_tag + self._tags_given
        return tagged or process.session in self._sessions

    def _flush(self) -> None:
        while self._outbox:
            data, descriptors = self._outbox.popleft()
            try:
                sent = socket.send_fds(self._channel, [data], descriptors)
            except BlockingIOError:
                self._outbox.appendleft((data, descriptors))
                self._loop.add_writer(self._channel, self._flush)
                return
            except OSError:  # It is dead, which the reader will find.
                sent = len(data)
            for fd in descriptors:
                os.close(fd)
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))
        if self.alive:
            self._loop.remove_writer(self._channel)

    def _receive(self) -> None:
        try:
            data = self._channel.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._disconnect()
            self.on_death()
            return
        self._frames.feed(data)
        while (reply := self._frames.pop()) is not None:
            if isinstance(reply, Started):
                self._proc_pid = reply.proc_pid
            elif isinstance(reply, Replayed):
                self.on_replayed(reply)
            elif isinstance(reply, Forked):
                self._listeners[reply.worker](reply)
            else:
                self._listeners.pop(reply.worker)(reply)

    def _disconnect(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._channel)
            self._loop.remove_writer(self._channel)
            self._channel.close()
            self._flush()
