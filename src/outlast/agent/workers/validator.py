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
from outlast.system import processes


class Validator:
    """The program gets the checkpoint's path, and a file with the task, to put its result in."""

    def __init__(self, program: Program, forks: ForkServer, say: Callable[[str], None]) -> None:
        self._program = program
        self._forks = forks
        self._say = say
        self._child: ChildProcess | None = None
        self._turn = asyncio.Lock()

    def cancel(self) -> None:
        if self._child is not None:
            self._child.end(None, 0)

    async def run(self, order: Validate, places: RunPaths) -> Validated:
        self.cancel()
        async with self._turn:
            slate = os.memfd_create("outlast-validation")
            try:
                os.write(slate, msgspec.json.encode(order))
                return await self._run(order, places, slate)
            finally:
                os.close(slate)

    async def _run(self, order: Validate, places: RunPaths, slate: int) -> Validated:
        child = self._child = ChildProcess(f"validation-{os.urandom(4).hex()}", self._forks)
        paths = places.storage.locate(order.folder), f"/proc/{processes.own_pid()}/fd/{slate}"
        plan = WorkerPlan(argv=[*self._program.argv, *paths])
        child.start(self._program, plan, f"{places.logs}/validation.log", None)
        in_time, _ = await asyncio.wait([child.status], timeout=order.task.timeout_s)
        child.end(None, 0)
        death = await child.death(lambda: False)
        for process in await child.sweep():
            self._say(process.survival_warning())
        self._child = None
        try:
            return msgspec.json.decode(os.pread(slate, 2**22, 0), type=Validated)
        except msgspec.MsgspecError:
            if not in_time:
                problem = f"it took longer than {order.task.timeout_s:g} s"
                return Validated(order.call, "validation_timeout", problem=problem)
            return Validated(order.call, "validation_failed", problem=_cause(death), retryable=True)


def _cause(death: ExitStatus) -> str:
    if death.signal is not None:
        return f"its process was killed by {death.signal}"
    return f"its process exited with code {death.exit_code}, and gave no result"
