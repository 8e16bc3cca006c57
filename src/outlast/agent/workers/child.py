"""One worker or validation, as its agent sees it: from its fork until nothing of it is left."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import signal
from collections.abc import Callable

from outlast.agent.launch import WorkerPlan
from outlast.agent.logs.output import Output
from outlast.agent.workers import activity
from outlast.agent.workers.fork_client import ForkServer
from outlast.core.failures import root_cause
from outlast.forkserver.protocol import Fork, Forked, Program, Reaped, Signal
from outlast.net.links import SocketLink
from outlast.protocol.agent_messages import Examined, Survivor
from outlast.protocol.hangs import Place
from outlast.protocol.local_messages import ToOwnWorker
from outlast.protocol.messages import Digests, Quiesced
from outlast.protocol.report_messages import Halt
from outlast.protocol.values import ExceptionInfo, ExitStatus, StateVersion
from outlast.system import processes, syscalls
from outlast.worker.link import (
    AGENT_VARIABLE,
    DUMP_AND_PAUSE_SIGNAL,
    DUMP_SIGNAL,
    PAGE_BYTES,
    STEP,
    read_digests,
)

# How long a worker's descendants get after it exits by itself. After a crash a replacement is
# waiting for them, so that time is short.
CRASH_GRACE_S = 1.0
EXIT_GRACE_S = 5.0
_DRAIN_S = 1.0  # Spent in full only if the log's storage stalls, or a descendant floods it.
_DUMP_S = 2.0
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class ChildProcess:
    def __init__(self, name: str, forks: ForkServer, local_rank: int = 0, rank: int = 0) -> None:
        self._loop = asyncio.get_running_loop()
        self._forks = forks
        self.id = name
        self.local_rank = local_rank
        self.rank = rank
        self.secret = secrets.token_hex(16)
        self.tag = forks.new_tag()
        self.pid: int | None = None
        self.link: SocketLink | None = None
        self.output: Output | None = None
        self.status: asyncio.Future[int] = self._loop.create_future()
        self.dying = False
        self.has_stepped = False
        # What a new coordinator needs to know.
        self.member = False
        self.quiesced: Quiesced | None = None
        self.takes_snapshots = False  # Outside any @elastic function.
        self.released = False
        self._page = syscalls.memfd_create("outlast-worker")
        os.ftruncate(self._page, PAGE_BYTES)
        self._error: ExceptionInfo | None = None
        self._error_file: str | None = None
        self._attached_pid: int | None = None
        self._provoked = False
        self._is_command = False
        self._wrapped: list[processes.Process] = []
        self._grace_s = 0.0
        self._signalled: set[int] = set()
        self._kill_timer: asyncio.TimerHandle | None = None

    @property
    def page_path(self) -> str:
        return f"/proc/{processes.own_pid()}/fd/{self._page}"

    @property
    def survivor(self) -> Survivor:
        return Survivor(self.id, self.local_rank, self.rank, self.member, self.quiesced)

    @property
    def stop_requested(self) -> bool:
        return self._kill_timer is not None

    @property
    def signalled(self) -> bool:
        return bool(self._signalled)

    @property
    def killed_after_grace(self) -> bool:
        killed = signal.SIGKILL in self._signalled and self.status.result() == -signal.SIGKILL
        return killed and self._grace_s > 0

    def start(self, program: Program, plan: WorkerPlan, log_path: str, address: str | None) -> None:
        self.output = Output(log_path, plan.stdout, plan.stderr, self.rank)
        self._error_file, self._is_command = plan.error_file, program.kind == "command"
        variables = plan.environment | {AGENT_VARIABLE: address and f"{address}/{self.secret}"}
        environment = {
            os.fsencode(name): None if value is None else os.fsencode(value)
            for name, value in variables.items()
        }
        argv = [os.fsencode(argument) for argument in plan.argv]
        fork = Fork(self.id, self.tag, program.kind, argv, environment)
        self._forks.fork(fork, self.output.descriptors, self._on_fork_reply)

    def attach(self, link: SocketLink, pid: int) -> None:
        self.link, self._attached_pid = link, pid

    def send(self, message: ToOwnWorker) -> None:
        if self.link is not None:
            self.link.send(message)

    def note_error(self, error: ExceptionInfo) -> None:
        if self._error is None:
            self._error = error
            # An exception that our signal set off is no failure of the worker's.
            self._provoked = bool(self._signalled)

    def end(self, name: str | None, grace_s: float) -> None:
        """Sends the signal ``name``, if any, and SIGKILL once ``grace_s`` has passed.

        A later call can bring the deadline forward, but never put it off.
        """
        self.dying = True
        if self.output is None and not self.status.done():  # It was never started.
            self._provoked = True
            self.status.set_result(-signal.SIGTERM)
        if name is not None and not self.status.done():
            # A shell does not forward signals, so also signal the programs that it runs.
            self._wrapped = self._forks.behind_shells(self.pid) if self._is_command else []
            self._signal(signal.Signals[name])
            for process in self._wrapped:
                process.signal(signal.Signals[name])
            self._forks.send(Signal(self.id, signal.SIGCONT))
            self.send(Halt(name))
        deadline = self._loop.time() + grace_s
        if self._kill_timer is None or deadline < self._kill_timer.when():
            if self._kill_timer is not None:
                self._kill_timer.cancel()
            self._grace_s = grace_s
            self._kill_timer = self._loop.call_at(deadline, self._signal, signal.SIGKILL)

    async def wait_for_exit(self, out_of_memory: Callable[[], bool]) -> ExitStatus:
        """Waits for the process to exit. Its descendants may live on until ``kill_descendants``."""
        status = await self.status
        self.dying = True
        output = self.output
        await until(lambda: output is None or output.drained, _DRAIN_S)
        if self.link is not None:
            await until(self.link.has_read_all, _DRAIN_S)
        error = self._error or self._recorded_error()
        by_us = -status in self._signalled
        provoked = self._provoked or (
            error is None and bool(self._signalled) and (by_us or status > 0)
        )
        (step,) = STEP.unpack(os.pread(self._page, STEP.size, 0))
        return ExitStatus(
            exit_code=max(status, 0),
            signal=_signal_name(-status) if status < 0 else None,
            error=error,
            step=step - 1 if step else None,
            log_path=output.log_path if output else "",
            log_tail=output.tail() if output and status else "",
            out_of_memory=status == -signal.SIGKILL and not by_us and out_of_memory(),
            provoked=provoked,
        )

    def last_digests(self) -> list[tuple[StateVersion, Digests]]:
        return read_digests(self._page)

    async def kill_descendants(self) -> list[processes.Process]:
        """Ends its descendants, and returns those that survive."""
        own_deadline = self._loop.time() + (CRASH_GRACE_S if self.status.result() else EXIT_GRACE_S)
        planned = self.stop_requested and self._error is None

        def deadline() -> float:
            given = self._kill_timer.when() if self._kill_timer else own_deadline
            return given if planned else min(given, own_deadline)

        try:
            while self._loop.time() < deadline() and any(p.is_running() for p in self._wrapped):
                await asyncio.sleep(0.02)
            return await self._forks.kill_descendants(self.tag, deadline)
        finally:
            if self._kill_timer is not None:
                self._kill_timer.cancel()
            if self.link is not None:
                self.link.abort()
            os.close(self._page)
            self._page = -1

    async def stack(self) -> str:
        """The main thread's Python stack, also if the process is stopped or keeps the GIL."""
        process = self._attached_process()
        if process is None:
            return "(no stack: this process does not run Outlast's probe)"
        stopped = process.state == "T"
        os.ftruncate(self._page, PAGE_BYTES)
        self._signal_attached(process, DUMP_AND_PAUSE_SIGNAL if stopped else DUMP_SIGNAL)
        if stopped:
            self._signal_attached(process, signal.SIGCONT)
        text, deadline = "", self._loop.time() + _DUMP_S
        while self._loop.time() < deadline:
            await asyncio.sleep(0.05)
            if self._page < 0:
                break
            before, text = text, os.pread(self._page, 2**17, PAGE_BYTES).decode(errors="replace")
            if text and text == before:
                break
        # Stop it again. Its handler is paused, and the second signal ends that pause whenever the
        # process is continued.
        if stopped:
            self._signal_attached(process, signal.SIGSTOP)
            self._signal_attached(process, DUMP_SIGNAL)
        frames = [match.groups() for match in map(_FRAME.match, text.splitlines()) if match]
        frames = [frame for frame in frames if "/outlast/forkserver/" not in frame[0]]
        lines = [f'File "{file}", line {line}, in {name}' for file, line, name in reversed(frames)]
        lines = lines or ["(no stack: it did not answer, and may be stuck in the kernel)"]
        return "\n".join(lines + ["(the process is stopped, as by SIGSTOP)"] * stopped)

    async def examine(self, seconds: float, place: Place | None) -> Examined:
        """Watches it for that long. One that cannot be seen gets the benefit of the doubt."""
        process = self._attached_process()
        before = process and activity.measure(process)
        await asyncio.sleep(seconds)
        if not (process and before and process.is_running()):
            return Examined(self.id, "blocked")
        return Examined(self.id, activity.compare(before, activity.measure(process), place))

    def _on_fork_reply(self, reply: Forked | Reaped) -> None:
        if isinstance(reply, Forked):
            self.pid = reply.pid
            self._forks.note_pid(self.tag, reply.pid)
        else:
            self.status.set_result(reply.status)

    def _attached_process(self) -> processes.Process | None:
        if self._attached_pid is None or self.link is None or self.link.gone.is_set():
            return None
        return self._forks.find(self._attached_pid)

    def _signal_attached(self, process: processes.Process, number: int) -> None:
        if self._attached_pid == self.pid:
            self._forks.send(Signal(self.id, number, main_thread=number >= signal.SIGRTMIN))
        else:  # The worker is a wrapper script around it.
            process.signal(number)

    def _signal(self, number: int) -> None:
        if not self.status.done():
            self._signalled.add(number)
            self._forks.send(Signal(self.id, number))

    def _recorded_error(self) -> ExceptionInfo | None:
        if self._error_file is None or not self.status.result():
            return None
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            with open(self._error_file, errors="replace") as file:
                message = json.loads(file.read(2**20))["message"]
            summary, stack = str(message["message"]), str(message["extraInfo"]["py_callstack"])
            return ExceptionInfo(
                summary.strip()[:2000] or "(no message)",
                stack[-32_000:],
                root_cause.lost_peer(summary),
            )
        return None


async def until(condition: Callable[[], bool], timeout_s: float) -> bool:
    """Polls a condition that another thread makes true, and that is usually true already."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_s
    while not condition() and loop.time() < deadline:
        await asyncio.sleep(0.001)
    return condition()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
