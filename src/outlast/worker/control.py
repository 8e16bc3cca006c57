"""Where the control thread, which hears the agent, meets the thread that trains."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar

from outlast.errors import Regroup
from outlast.protocol.messages import (
    BufferGranted,
    BuffersPrepared,
    DecideStep,
    Digests,
    FastestRate,
    FieldsDiffer,
    FromOwnWorker,
    InitGroup,
    Interrupt,
    ProposeStep,
    Purpose,
    QueryState,
    Release,
    SaveFinished,
    StageSnapshot,
    StepHeld,
    StoreCall,
    StoreReply,
    ToOwnWorker,
)
from outlast.protocol.values import ExceptionInfo, StateVersion

T = TypeVar("T")
Operation = Literal["set", "get", "add", "check", "compare_set", "delete", "count"]


class AgentConnection(Protocol):
    run_dir: str

    def send(self, message: FromOwnWorker) -> None: ...

    def leave(self, error: ExceptionInfo) -> None: ...

    def publish_step(self, step: int) -> None: ...

    def publish_digests(self, stamp: StateVersion, digests: Digests) -> None: ...

    def listen(self, handler: Callable[[ToOwnWorker], None]) -> None: ...


class Control:
    def __init__(
        self,
        agent: AgentConnection,
        break_group: Callable[[], None],
        serve: Callable[[StageSnapshot | QueryState], None],
        differ: Callable[[FieldsDiffer], None],
    ) -> None:
        """``serve`` gets a thread of its own for each order. ``differ`` must not block."""
        self.agent = agent
        self.send = agent.send
        self._break_group = break_group
        self._serve = serve
        self._differ = differ
        self._changed = threading.Condition()
        self._orders: deque[InitGroup | Release] = deque()
        self._answers: dict[object, Any] = {}
        self._calls = itertools.count()
        self._plans: dict[int, set[Purpose]] = {}
        self._holding = False
        self._leave_at: int | None = None
        self.form: InitGroup | None = None
        self.step = 0
        self.broken = False  # Set before the group is broken: what ends after it proves nothing.
        self.waiting = False
        self.fastest = 0.0
        agent.listen(self._on_message)

    @property
    def interrupted(self) -> bool:
        return self._leave_at is not None and self.step >= self._leave_at

    def next_order(self) -> InitGroup | Release:
        """Waits for as long as the coordinator does, and every wait of the coordinator ends."""
        with self._changed:
            self._wait(lambda: bool(self._orders))
            return self._orders.popleft()

    def pass_boundary(self) -> set[Purpose]:
        """Counts a commit. Returns what all ranks have agreed to do at this one."""
        with self._changed:
            if self._holding:
                self._wait(lambda: not self._holding or self._leave_at is not None)
            self.step += 1
            return self._plans.pop(self.step, set())

    def plan(self, step: int, purpose: Purpose) -> bool:
        """Returns False if that step has been committed."""
        with self._changed:
            if step > self.step:
                self._plans.setdefault(step, set()).add(purpose)
            return step > self.step

    def forget_saved(self, stamp: StateVersion) -> None:
        """This state is about to be saved again."""
        with self._changed:
            self._answers.pop(stamp, None)

    def await_saved(self, stamp: StateVersion) -> SaveFinished | None:
        """Returns None if the group breaks up first."""
        with self._changed:
            self._wait(lambda: stamp in self._answers or self.broken)
            saved: SaveFinished | None = self._answers.pop(stamp, None)
            return saved

    def ask(self, question: FromOwnWorker, kind: type[T]) -> T:
        """Asks the agent, which always answers."""
        self.send(question)
        with self._changed:
            self._changed.wait_for(lambda: kind in self._answers)
            answer: T = self._answers.pop(kind)
            return answer

    def call_store(
        self,
        form: InitGroup,
        operation: Operation,
        keys: list[str],
        values: list[bytes],
        timeout_s: float,
    ) -> list[bytes] | None:
        """Returns None at the timeout. Raises ``Regroup`` once that generation is over."""
        call = next(self._calls)
        if self.form is form and not self.broken:
            self.send(StoreCall(form.generation, call, operation, keys, values))
        if operation == "set":
            return []
        self.await_unless_broken(form, lambda: call in self._answers, timeout_s)
        answer: list[bytes] | None = self._answers.pop(call, None)
        return answer

    def await_unless_broken(
        self, form: InitGroup, done: Callable[[], bool], timeout_s: float | None = None
    ) -> None:
        """Whoever makes ``done`` true calls ``wake``."""
        with self._changed:
            self._changed.wait_for(
                lambda: done() or self.form is not form or self.broken, timeout_s
            )
            if self.form is not form or self.broken:
                raise Regroup

    def break_group(self, form: InitGroup | None) -> None:
        """Unless that generation is over."""
        with self._changed:
            if self.form is form and not self.broken:
                self.broken = True
                self._break_group()
                self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _wait(self, done: Callable[[], bool]) -> None:
        self.waiting = True
        try:
            self._changed.wait_for(done)
        finally:
            self.waiting = False

    def _on_message(self, message: ToOwnWorker) -> None:
        if isinstance(
            message, StageSnapshot | QueryState
        ):  # It may wait for an answer that we must hear.
            threading.Thread(target=self._serve, args=(message,), daemon=True).start()
            return
        if isinstance(message, FieldsDiffer):
            self._differ(message)
            return
        with self._changed:
            match message:
                case InitGroup():
                    self.form, self.step = message, message.step
                    self._leave_at, self.broken, self._holding = None, False, False
                    self._plans.clear()
                    self._answers = {k: v for k, v in self._answers.items() if isinstance(k, type)}
                    self._orders.append(message)
                case Release():
                    self._orders.append(message)
                case Interrupt():
                    self._interrupt(message)
                case ProposeStep():
                    self._holding = True
                    self.send(StepHeld(message.proposal, self.step))
                case DecideStep():
                    self._holding = False
                    if message.step is not None:
                        self._plans.setdefault(message.step, set()).update(message.purposes)
                case SaveFinished():
                    self._answers = {
                        k: v for k, v in self._answers.items() if type(k) is not StateVersion
                    }
                    self._answers[message.stamp.state] = message
                case StoreReply():
                    self._answers[message.call] = message.values
                case BufferGranted() | BuffersPrepared():
                    self._answers[type(message)] = message
                case FastestRate():
                    self.fastest = message.rate
                    return
            self._changed.notify_all()

    def _interrupt(self, interrupt: Interrupt) -> None:
        form = self.form
        if self._leave_at is None or interrupt.after_step < self._leave_at:
            self._leave_at = interrupt.after_step

        def break_if_due() -> None:
            with self._changed:
                if self.interrupted:
                    self.break_group(form)

        if interrupt.grace_s:
            timer = threading.Timer(interrupt.grace_s, break_if_due)
            timer.daemon = True
            timer.start()
        else:
            break_if_due()
