"""Runs the checks when the agent starts and when the coordinator asks, and reports each result."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from outlast.agent.health import children, room
from outlast.agent.health.devices import LIMIT_S, DeviceChecks
from outlast.agent.launch import Launch
from outlast.agent.workers.fork_client import ForkServer
from outlast.protocol.agent_messages import Checked, CheckHealth
from outlast.protocol.health import Check, CheckResult
from outlast.system.executor import SerialExecutor

_ROOM_S = 30.0
_SLACK_S = 10.0
# So long after the start or a failure, new workers have been forked, and a recovery is mostly over.
_WORKERS_FIRST_S = 1.0
_SPAWN_S = 0.05  # The command to start a replacement follows the request for the checks.


class HealthService:
    def __init__(
        self,
        launch: Launch,
        forks: ForkServer,
        *,
        has_torch: bool,
        has_workers: Callable[[], bool],
        report: Callable[[Checked], None],
        run: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._launch = launch
        self._has_workers, self._report, self._run = has_workers, report, run
        self._devices = DeviceChecks(launch, forks, has_torch=has_torch)
        # The user's command has a fork server of its own, so that it runs while torch is imported.
        self.server = None
        if launch.health_check:
            self.server = ForkServer(launch.launcher.environment, ["--health-check"], quiet=True)
        self._running: dict[Check, int] = {}  # With the call that each will answer.
        self._due: dict[Check, int] = {}  # Asked for while they ran, so they must run again.
        self._failed: set[Check] = set()
        self._unsent: dict[Check, CheckResult] = {}
        self._connected = False

    @property
    def devices(self) -> str:
        return ",".join(self._devices.visible or ())

    @property
    def limit_s(self) -> float:
        """A request may have to wait for a check that is running."""
        return 2 * max(LIMIT_S, self._launch.health_check_timeout_s) + _SLACK_S

    @property
    def awaits_command(self) -> bool:
        return self.server is not None and "command" in {*self._running, *self._unsent}

    def start(self) -> None:
        self._start(["command", "disk", "memory"], 0)
        self._start(["nvml", "product"], 0, _WORKERS_FIRST_S)

    def on_asked(self, command: CheckHealth) -> None:
        self._start(command.checks, command.call, _SPAWN_S)

    def on_joined(self) -> None:
        self._connected = True
        while self._unsent:
            self._report(Checked(self._unsent.popitem()[1]))

    def on_coordinator_lost(self) -> None:
        """It may not have heard of a failed check, or not have got to judge it."""
        self._connected = False
        self._due.clear()
        self._running = dict.fromkeys(self._running, 0)
        self._start(self._failed - self._running.keys(), 0)

    def _start(self, checks: Iterable[Check], call: int, delay_s: float = 0) -> None:
        for check in checks:
            if check in self._running:
                self._due[check] = call
            else:
                self._running[check] = call
                self._run(self._check(check, delay_s))

    async def _check(self, check: Check, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        if self._running[check] and self._has_workers():
            await asyncio.sleep(_WORKERS_FIRST_S)
        self._running[check] = self._due.pop(check, self._running[check])
        try:
            result = await self._try(check)
        except OSError:  # Out of descriptors, for example. That says nothing about the node.
            result = CheckResult(check)
        call = self._running.pop(check)
        self._failed = self._failed | {check} if result.problem else self._failed - {check}
        if self._connected:
            self._report(Checked(result, call))
        else:
            self._unsent[check] = result
        if check in self._due:
            self._start([check], self._due.pop(check))

    async def _try(self, check: Check) -> CheckResult:
        launch = self._launch
        match check:
            case "product":
                return await self._devices.product()
            case "nvml":
                return await self._devices.nvml()
            case "disk" | "memory":
                return CheckResult(check, await room_problem(check))
            case "command" if self.server is not None and self.server.alive:
                command = launch.health_check, launch.health_check_timeout_s
                return CheckResult(check, await children.command_problem(self.server, *command))
        return CheckResult(check)


async def room_problem(check: Check) -> str:
    executor = SerialExecutor("outlast-health")
    problem = executor.run(room.disk_problem if check == "disk" else room.memory_problem)
    await executor.finish(0)
    if await children.ends_within(_ROOM_S, problem):
        return problem.result()
    return f"a look at its free {check} had not ended after {_ROOM_S:g} s"
