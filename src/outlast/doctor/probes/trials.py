"""Starts the processes that try torch, since a broken driver can hang or crash any of them."""

import asyncio
import contextlib
import os
import sys
from typing import IO

import msgspec

from outlast.doctor.messages import Trial, Trials, TryTorch
from outlast.doctor.redaction import explain
from outlast.net.endpoints import interface_of
from outlast.system import syscalls

_MAIN = "outlast.doctor.probes.trial_main"
_DEATH_S = 5.0  # A process that is stuck in the driver may outlive SIGKILL.


async def try_torch(request: TryTorch, limit_s: float) -> Trials:
    each = (_run(request, index, limit_s) for index in range(request.processes))
    async with asyncio.TaskGroup() as tasks:
        running = [tasks.create_task(trial) for trial in each]
    return Trials([task.result() for task in running])


async def _run(request: TryTorch, index: int, limit_s: float) -> Trial:
    interface = interface_of(request.address)
    environment = ({"GLOO_SOCKET_IFNAME": interface} if interface else {}) | os.environ
    # With -P, a folder here that is named like a package does not shadow it.
    command = [sys.executable, "-P", "-m", _MAIN, str(os.getpid()), str(index)]
    with (
        open(syscalls.memfd_create("trial"), "rb") as told,
        open(syscalls.memfd_create("log"), "rb") as log,
    ):
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                msgspec.json.encode(request),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=told,
                stderr=log,
                env=environment,
            )
        except OSError as error:
            return Trial(problem=explain(error))
        try:
            code = await asyncio.wait_for(process.wait(), limit_s)
            ending = f"was killed by signal {-code}" if code < 0 else f"exited {code}"
            problem = f"the process {ending}: {_last_line(log) or 'it printed nothing'}"
        except TimeoutError:
            problem = f"it had not ended after {limit_s:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.kill()
                await asyncio.wait_for(process.wait(), _DEATH_S)
        trial = msgspec.json.decode(_last_line(told) or "{}", type=Trial)
    if trial.stage == "done" or trial.problem:
        return trial
    return msgspec.structs.replace(trial, problem=explain(RuntimeError(problem)))


def _last_line(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]
