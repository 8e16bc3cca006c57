"""A scheduler's time limit: stopping the job before it, and having the job requeued.

A scheduler ends all nodes once one exits. So the coordinator alone deals with it, and requeues
after its last write and before it dismisses the nodes.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from outlast.core import actions as a
from outlast.core.job import Job
from outlast.protocol.agent_messages import Drain
from outlast.system.executor import SerialExecutor

ASK_EVERY_S = 60.0  # A limit can be changed while the job runs.
_LOOK_EVERY_S = 0.5

Cause = Literal["command", "time", "warning", "signal", "node"]  # "node": it failed through one.


@dataclass(frozen=True, slots=True)
class TimeLimit:
    left_s: float
    margin_s: float  # With this much left, the job is to stop.


@dataclass(frozen=True, slots=True)
class StopCause:
    cause: Cause
    saves: bool  # The job is known to save at a stop, and to resume.
    nothing_saved: bool  # It is known to have made no checkpoint since it was started.
    quarantined: tuple[str, ...] = ()  # The machines that a requeued job is to avoid.


class Scheduler(Protocol):
    """The batch scheduler that runs the job. Its methods block."""

    stops_any_script: bool  # The user has asked for a stop before the limit.

    def time_limit(self) -> TimeLimit | None:
        """Returns None if there is no limit. Raises ``OSError`` if it cannot tell."""

    def requeue_if_needed(self, stop: StopCause) -> str:
        """Requeues the job, if the stop calls for that. Returns a line for the console."""


class TimeLimitWatcher:
    """Runs in the coordinator, so that only one node talks to the scheduler."""

    def __init__(
        self, scheduler: Scheduler, job: Job, say: Callable[[str], None], *, takeover: bool
    ) -> None:
        self._scheduler = scheduler
        self._job = job
        self._say = say
        self._takeover = takeover
        self._first = job.catalog.latest()
        self._cause: Cause | None = None
        self._ends_at, self._margin_s = math.inf, 0.0
        self._warned = False

    def on_event(self, event: a.Event) -> None:
        """Call before the job handles the event.

        Only ``outlast stop`` overrides an earlier cause.
        """
        match event:
            case a.StopAsked(reason=""):
                self._cause = "command"
            case a.Received(message=Drain() as drain) if self._job.outcome.result is None:
                self._cause = "warning" if drain.signal == "SIGUSR1" else "signal"

    async def watch(self, handle: Callable[[a.Event], None]) -> None:
        """Stops the job in time. Runs until it is cancelled."""
        loop, job = asyncio.get_running_loop(), self._job
        executor, asked_at, began_in_time = SerialExecutor("outlast-scheduler"), -math.inf, False
        try:
            while True:
                await asyncio.sleep(_LOOK_EVERY_S)
                if not job.takes_requests or not self._saves:
                    continue
                if loop.time() - asked_at >= ASK_EVERY_S or self._due(began_in_time):
                    # Always ask before stopping: the limit may have been raised.
                    await self._refresh_limit(executor)
                    asked_at = loop.time()
                left_s = self._ends_at - loop.time()
                began_in_time |= self._is_stopping_for_limit and left_s > 0
                if not self._due(began_in_time):
                    continue
                if job.outcome.result is None:
                    self._cause = "time"
                    reason = f"the time limit is {max(left_s, 0):.0f} s away"
                    handle(a.StopAsked("SIGTERM", "", False, reason))
                else:  # End the stop now. If the scheduler kills us first, nobody requeues the job.
                    self._say("the time limit is here: ending the workers, saved or not")
                    handle(a.StopAsked("SIGTERM", "", True, "the time limit is here"))
                    return
        finally:
            await executor.finish(0)

    async def requeue_if_needed(self) -> None:
        """Requeues a job that has ended, if need be. Call it once all its saves are durable."""
        job, cause = self._job, self._cause or "signal"
        if job.failed_for_a_node and cause != "command":
            cause = "node"
        elif job.outcome.failed or job.outcome.finished:
            return
        machines = tuple(dict.fromkeys(entry.machine for entry in job.quarantine))
        stop = StopCause(cause, self._saves, self._has_saved_nothing, machines)
        executor = SerialExecutor("outlast-scheduler")
        self._say(await executor.run(lambda: self._scheduler.requeue_if_needed(stop)))
        await executor.finish(0)

    @property
    def _saves(self) -> bool:
        """A script that does not save may still finish in its last minutes, so it is left alone."""
        settings = self._job.settings
        told = settings.stop_signal or settings.checkpoint_dir or self._scheduler.stops_any_script
        return bool(told) or self._job.keeps_checkpoints

    @property
    def _has_saved_nothing(self) -> bool:
        """Whether nothing is new in any place where the job is known to save."""
        job, unchanged = self._job, []
        if job.keeps_checkpoints:
            first, latest = self._first, job.catalog.latest()
            unchanged.append((first and first.name) == (latest and latest.name))
        if job.settings.checkpoint_dir is not None:
            unchanged.append(job.script_saved_nothing)
        return bool(unchanged) and all(unchanged) and not self._takeover

    @property
    def _is_stopping_for_limit(self) -> bool:
        stopped = self._job.outcome.stopped
        return stopped and self._cause in ("time", "warning")

    def _due(self, began_in_time: bool) -> bool:
        left_s = self._ends_at - asyncio.get_running_loop().time()
        if self._job.outcome.decided:
            return began_in_time and self._is_stopping_for_limit and left_s <= 0
        step = self._job.furthest_step
        nothing_to_save = step is not None and step <= (self._first.step if self._first else 0)
        return self._saves and left_s <= self._margin_s / (2 if nothing_to_save else 1)

    async def _refresh_limit(self, executor: SerialExecutor) -> None:
        try:
            time_limit = await executor.run(self._scheduler.time_limit)
        except OSError as error:  # Keep the last known limit.
            if not self._warned:
                self._say(f"WARNING: cannot learn the job's time limit: {error}")
            self._warned = True
            return
        now = asyncio.get_running_loop().time()
        if time_limit is not None:
            self._ends_at, self._margin_s = now + time_limit.left_s, time_limit.margin_s
        elif not self._is_stopping_for_limit:
            self._ends_at = math.inf
