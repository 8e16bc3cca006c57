"""Runs a check's process through a fork server, so that nothing of it outlives the agent."""

import asyncio
import os
import signal
from typing import Any, TypeVar

import msgspec

from outlast.agent.launch import Route, WorkerPlan
from outlast.agent.workers.child import ChildProcess
from outlast.agent.workers.fork_client import ForkServer
from outlast.core.failures.symptoms import PREEMPTIONS
from outlast.forkserver.protocol import Program
from outlast.protocol.values import ExitStatus
from outlast.system import processes, syscalls

T = TypeVar("T")
_POLL_S = 0.25
_DEATH_S = 2.0  # A process that is stuck in a driver outlives SIGKILL.
_QUIET = Route(console=False)


async def ends_within(limit_s: float, work: asyncio.Future[Any]) -> bool:
    """Counts polls, and not seconds: a job that was suspended meanwhile has not hung."""
    for _ in range(max(round(limit_s / _POLL_S), 1)):
        if (await asyncio.wait([work], timeout=_POLL_S))[0]:
            return True
    return False


async def run(forks: ForkServer, program: Program, limit_s: float) -> ExitStatus:
    """Raises ``TimeoutError`` if it hangs. The limit begins once the server has forked it."""
    child = ChildProcess(f"check-{os.urandom(4).hex()}", forks)
    # With a safe path, a file in the working folder cannot shadow a module of a probe.
    variables: dict[str, str | None] = {"PYTHONSAFEPATH": "1"} if program.kind == "module" else {}
    plan = WorkerPlan(argv=program.argv, environment=variables, stdout=_QUIET, stderr=_QUIET)
    child.start(program, plan, os.devnull, None)
    while child.pid is None and forks.alive and not child.status.done():
        await asyncio.wait([child.status], timeout=_POLL_S)
    in_time = await ends_within(limit_s, child.status)
    child.end(None, 0)
    if await ends_within(_DEATH_S, child.status):
        status = await child.wait_for_exit(lambda: False)
        await child.kill_descendants()
        if in_time:
            return status
    raise TimeoutError


async def probe(forks: ForkServer, answer: type[T], limit_s: float, *arguments: str) -> T | None:
    """Runs ``outlast.probes``. None means that it has given no answer."""
    fd = syscalls.memfd_create("outlast-probe")
    try:
        argv = ["outlast.probes", f"/proc/{processes.own_pid()}/fd/{fd}", *arguments]
        await run(forks, Program("module", argv), limit_s)
        return msgspec.json.decode(os.pread(fd, 2**20, 0), type=answer)
    except msgspec.MsgspecError:
        return None
    finally:
        os.close(fd)


async def command_problem(forks: ForkServer, command: str, limit_s: float) -> str:
    """Runs the user's ``--health-check``."""
    try:
        status = await run(forks, Program("command", ["/bin/sh", "-c", command]), limit_s)
    except TimeoutError:
        return f"its --health-check had not ended after {limit_s:g} s" if forks.alive else ""
    # A scheduler that stops the job signals all its processes. A shell reports that as 128 + N.
    stop_codes = [128 + signal.Signals[name] for name in PREEMPTIONS]
    if status.clean or status.signal in PREEMPTIONS or status.exit_code in stop_codes:
        return ""
    how = f"was killed by {status.signal}" if status.signal else f"exited {status.exit_code}"
    last_line = status.log_tail.rpartition("\n")[2].strip()[:200]
    return f"its --health-check {how}{last_line and ': '}{last_line}"
