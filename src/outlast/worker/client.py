"""The requests and replies that workers of every kind exchange with their agent."""

import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

from outlast.protocol.local_messages import (
    BufferGranted,
    BuffersPrepared,
    FromOwnWorker,
    Signalled,
    ToOwnWorker,
)
from outlast.protocol.messages import (
    DecideStep,
    Digests,
    Heartbeat,
    ProposeStep,
    Purpose,
    Restore,
    StepCadence,
    StepHeld,
)
from outlast.protocol.values import ExceptionInfo, StateVersion
from outlast.worker import signals

T = TypeVar("T")


class AgentConnection(Protocol):
    """An ``AgentLink``, or the ``LocalAgent`` that replaces it under plain ``python``."""

    run_dir: str

    def send(self, message: FromOwnWorker) -> None: ...

    def leave(self, error: ExceptionInfo) -> None: ...

    def publish_step(self, step: int) -> None: ...

    def publish_digests(self, version: StateVersion, digests: Digests) -> None: ...

    def listen(self, handler: Callable[[ToOwnWorker], None]) -> None: ...


class AgentClient:
    """Receives messages on the control thread, and lets the other threads wait for them.

    It also does the worker's part in agreeing on a step. On ``ProposeStep`` it reports its step,
    and does not pass the next step boundary until ``DecideStep`` arrives. The coordinator picks a
    step beyond all that were reported, so no rank can have passed it yet.

    It starts to listen at once, so a subclass sets its own attributes before calling ``__init__``.
    """

    def __init__(self, agent: AgentConnection) -> None:
        self.agent = agent
        self.send = agent.send
        self.step = 0  # The number of the last step boundary that was passed.
        self.broken = False  # The process group was interrupted. Only an elastic worker's can be.
        self.on_command: Callable[[ToOwnWorker], None] = lambda _: None  # For all other messages.
        self._changed = threading.Condition()  # Guards all state, the subclass's too.
        self._replies: dict[type, Any] = {}
        self._waiting = False
        self._held = False
        self._plans: dict[int, set[Purpose]] = {}  # What to do at each step that was agreed on.
        self._cadence: StepCadence | None = None  # Of snapshots.
        self._next_cadence: dict[int, StepCadence] = {}  # By the step at which it begins.
        self._timed: list[tuple[int, float]] = []
        self._last_timed: tuple[int, float] | None = None  # A step, and when it ended.
        agent.listen(self._receive)

    def pass_boundary(self) -> set[Purpose]:
        """Counts a step. Returns what all ranks have agreed to do at its end."""
        with self._changed:
            if self._held:
                self._wait(lambda: not self._held)
            self.step += 1
            purposes = self._plans.pop(self.step, set())
            cadence = self._cadence = self._next_cadence.pop(self.step, self._cadence)
            if cadence is not None and (self.step - cadence.after) % cadence.steps == 0:
                purposes.add("snapshot")
            return purposes

    def time_step(self, step: int) -> None:
        """Rank 0 calls it as each step ends, so that the coordinator sees what snapshots cost."""
        with self._changed:
            last, now = self._last_timed, time.monotonic()
            if last is not None and step == last[0] + 1:
                self._timed.append((step, now - last[1]))
            if last is None or step != last[0]:
                self._last_timed = step, now

    def plan(self, step: int, *purposes: Purpose) -> bool:
        """Schedules these for the end of a step. Returns False if that step has already ended."""
        with self._changed:
            if step > self.step:
                self._plans.setdefault(step, set()).update(purposes)
            return step > self.step

    def request(self, message: FromOwnWorker, reply_type: type[T]) -> T:
        """Sends a request that is always answered, and waits for the reply."""
        self.send(message)
        with self._changed:
            self._changed.wait_for(lambda: reply_type in self._replies)
            reply: T = self._replies.pop(reply_type)
            return reply

    def extend_heartbeat(self, beat: Heartbeat) -> Heartbeat:
        """Also forwards the stop signals that have arrived since the last heartbeat."""
        while signals.received:
            self.send(Signalled(signals.received.popleft()))
        with self._changed:
            timed, self._timed = self._timed, []
        return msgspec.structs.replace(beat, waiting=beat.waiting or self._waiting, timed=timed)

    def check_interruption(self) -> None:
        """Raises if the worker should leave its process group."""

    def _wait(self, done: Callable[[], bool], timeout_s: float | None = None) -> bool:
        """Heartbeats show this wait, so that the worker is not blamed for a hang."""
        self._waiting = True
        try:
            return self._changed.wait_for(done, timeout_s)
        finally:
            self._waiting = False

    def _receive(self, message: ToOwnWorker) -> None:
        with self._changed:
            self._handle(message)
            self._changed.notify_all()

    def _handle(self, message: ToOwnWorker) -> None:
        """Runs on the control thread, with the lock held. It must not block."""
        match message:
            case ProposeStep():
                self._held = True
                self.send(StepHeld(message.proposal, self.step))
            case DecideStep():
                self._held = False
                self._on_step_decided(message.step, message.purposes)
                if message.step is not None and message.snapshots is not None:
                    self._next_cadence[message.step] = message.snapshots
            case BufferGranted() | BuffersPrepared() | Restore():
                self._replies[type(message)] = message
            case _:
                self.on_command(message)

    def _on_step_decided(self, step: int | None, purposes: list[Purpose]) -> None:
        """``step`` is None if the proposal expired."""
        if step is not None:
            self.plan(step, *purposes)
