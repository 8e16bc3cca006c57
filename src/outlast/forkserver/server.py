"""Forks workers, reaps them and their orphans, and kills them all when the agent dies.

It starts no thread and touches no GPU, so that it is safe to fork. It lives in a session of its
own and blocks the stop signals, so that whatever ends the agent leaves it alive to clean up.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
from collections import deque
from collections.abc import Iterator

from outlast.forkserver import replay
from outlast.forkserver.protocol import (
    Fork,
    Forked,
    Preload,
    Reaped,
    Replay,
    Replayed,
    Reply,
    Request,
    Signal,
    Started,
)
from outlast.forkserver.script import shadowed
from outlast.protocol.framing import Frames, frame
from outlast.system import processes

_STOP_SIGNALS = {
    signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
}  # fmt: skip


class Server:
    def __init__(self, channel: socket.socket, agent_pid: int) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS) - _STOP_SIGNALS
        self._channel = channel
        self._agent_pid = agent_pid
        self._frames: Frames[Request] = Frames(Request)
        self._descriptors: deque[int] = deque()
        self._workers: dict[int, str] = {}
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.preloaded = False

    def serve(self) -> Fork:
        """Returns only in a new worker."""
        processes.adopt_orphans()
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._send(Started(processes.own_pid()))
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._wakeup[0], select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                if fd == self._wakeup[0]:
                    os.read(fd, 4096)
                    self._reap()
                elif request := self._receive():
                    return request

    def _receive(self) -> Fork | None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._channel, 2**16, 16)
        except ConnectionError:
            data, descriptors = b"", []
        if not data:
            processes.kill_below(processes.own_pid(), lambda _: False, self._reap)
            os._exit(0)
        self._descriptors += descriptors
        self._frames.feed(data)
        while (request := self._frames.pop()) is not None:
            if isinstance(request, Preload):
                self._preload(request)
            elif isinstance(request, Replay):
                self._replay(request)
            elif isinstance(request, Signal):
                self._signal(request)
            elif self._fork(request):
                return request
        return None

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        # We cannot watch the channel while we import. There is no child to clean up yet, so it is
        # enough to die with the agent.
        processes.die_with_parent(self._agent_pid)
        gc.disable()
        yield
        gc.freeze()  # Collections in a worker would copy all these pages, and take long.
        gc.enable()
        processes.die_with_parent(None)

    def _preload(self, request: Preload) -> None:
        # After an error nothing counts as preloaded. The script will meet it in its own traceback.
        with self._importing(), contextlib.suppress(Exception):
            importlib.import_module(request.modules[0])
            variables = set(os.environ)  # As the script would find them after its own import.
            for module in request.modules[1:]:
                importlib.import_module(module)
            for name in os.environ.keys() - variables:
                del os.environ[name]
            self.preloaded = not shadowed(request.search_path)

    def _replay(self, request: Replay) -> None:
        with self._importing():
            reply = Replayed(*replay.run(request))
        self.preloaded = not shadowed(request.search_path)
        self._send(reply)

    def _signal(self, request: Signal) -> None:
        for pid, worker in self._workers.items():  # Not reaped, so the pid is still the worker's.
            if worker == request.worker:
                with contextlib.suppress(OSError):
                    send = processes.signal_main_thread if request.main_thread else os.kill
                    send(pid, request.number)

    def _fork(self, request: Fork) -> bool:
        """Returns whether this is the child."""
        output, errors = self._descriptors.popleft(), self._descriptors.popleft()
        server_pid = os.getpid()
        processes.set_tag(request.tag)  # Before the fork, so that no one sees the child untagged.
        try:
            pid = os.fork()
        except OSError as error:
            os.write(errors, f"outlast: cannot fork: {error.strerror}\n".encode())
            self._send(Reaped(request.worker, 1))
        else:
            if pid == 0:
                self._become_worker(server_pid, output, errors)
                return True
            self._workers[pid] = request.worker
            self._send(Forked(request.worker, pid))
        processes.set_tag(None)
        os.close(output)
        os.close(errors)
        return False

    def _become_worker(self, server_pid: int, output: int, errors: int) -> None:
        os.setsid()
        processes.die_with_parent(server_pid)
        os.dup2(output, 1)
        os.dup2(errors, 2)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._channel.close()
        for fd in (output, errors, *self._wakeup, *self._descriptors):
            os.close(fd)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if worker := self._workers.pop(reaped[0], None):
                    self._send(Reaped(worker, os.waitstatus_to_exitcode(reaped[1])))

    def _send(self, reply: Reply) -> None:
        with contextlib.suppress(ConnectionError):  # The next read finds the agent gone.
            self._channel.sendall(frame(reply))
