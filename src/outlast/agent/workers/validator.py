"""Runs one validation at a time, each in a process of its own beside the workers."""

import asyncio
import os
from collections.abc import Callable

import msgspec

from outlast.agent.launch import WorkerPlan
from outlast.agent.run_paths import RunPaths
from outlast.agent.workers.child import ChildProcess
from outlast.agent.workers.fork_client import ForkServer
from outlast.forkserver.protocol import Program
from outlast.protocol.report_messages import Validate, Validated
from outlast.protocol.values import ExitStatus
from outlast.system import processes, syscalls


class Validator:
    """The program gets a checkpoint's path, and a file whose task it replaces with the result."""

    def __init__(self, program: Program, forks: ForkServer, say: Callable[[str], None]) -> None:
        self._program = program
        self._forks = forks
        self._say = say
        self._child: ChildProcess | None = None
        self._lock = asyncio.Lock()

    def cancel(self) -> None:
        if self._child is not None:
            self._child.end(None, 0)

    async def run(self, command: Validate, paths: RunPaths) -> Validated:
        self.cancel()
        async with self._lock:
            task_fd = syscalls.memfd_create("outlast-validation")
            try:
                os.write(task_fd, msgspec.json.encode(command))
                return await self._run(command, paths, task_fd)
            finally:
                os.close(task_fd)

    async def _run(self, command: Validate, paths: RunPaths, task_fd: int) -> Validated:
        child = self._child = ChildProcess(f"validation-{os.urandom(4).hex()}", self._forks)
        arguments = (
            paths.storage.locate(command.folder),
            f"/proc/{processes.own_pid()}/fd/{task_fd}",
        )
        plan = WorkerPlan(argv=[*self._program.argv, *arguments])
        child.start(self._program, plan, f"{paths.logs}/validation.log", None)
        in_time, _ = await asyncio.wait([child.status], timeout=command.task.timeout_s)
        child.end(None, 0)
        exit_status = await child.wait_for_exit(lambda: False)
        for process in await child.kill_descendants():
            self._say(process.survival_warning())
        self._child = None
        try:
            return msgspec.json.decode(os.pread(task_fd, 2**22, 0), type=Validated)
        except msgspec.MsgspecError:
            if not in_time:
                problem = f"it took longer than {command.task.timeout_s:g} s"
                return Validated(command.call, "validation_timeout", problem=problem)
            return Validated(
                command.call, "validation_failed", problem=_cause(exit_status), retryable=True
            )


def _cause(exit_status: ExitStatus) -> str:
    if exit_status.signal is not None:
        return f"its process was killed by {exit_status.signal}"
    return f"its process exited with code {exit_status.exit_code}, and gave no result"
