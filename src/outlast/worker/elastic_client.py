"""An elastic worker's client: commands to join and leave groups, and the rendezvous store."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, Protocol

from outlast.errors import Regroup
from outlast.protocol.local_messages import FromOwnWorker, ToOwnWorker
from outlast.protocol.messages import (
    Abort,
    AbortPending,
    DecideUpdate,
    FastestRate,
    FieldsDiffer,
    HandOver,
    InitGroup,
    Interrupt,
    ProposeStep,
    QueryState,
    Release,
    SaveFinished,
    SnapshotStaged,
    StageSnapshot,
    StepCadence,
    StoreCall,
    StoreReply,
    UpdatePending,
)
from outlast.protocol.values import StateVersion
from outlast.worker.client import AgentClient, AgentConnection

Operation = Literal["set", "get", "add", "check", "compare_set", "delete", "count"]
_ASK_AGAIN_S = 0.25
_ASK_TO_ABORT_AGAIN_S = 1.0


class Groups(Protocol):
    """What a client does to the process groups. None of it blocks."""

    @property
    def uses_nccl(self) -> bool: ...

    def interrupt(self) -> None: ...

    def abort(self) -> None: ...


class ElasticClient(AgentClient):
    def __init__(
        self,
        agent: AgentConnection,
        groups: Groups,
        settled_step: Callable[[], int],
        serve: Callable[[StageSnapshot | QueryState | HandOver], None],
        on_fields_differ: Callable[[FieldsDiffer], None],
    ) -> None:
        """``serve`` gets a new thread for each command. The other callbacks must not block."""
        self.spec: InitGroup | None = None  # The newest generation.
        self.fastest_rate = 0.0
        self.broken_at: float | None = None
        self._groups = groups
        self._settled_step = settled_step
        self._may_abort = False
        self._asked_to_abort_at = 0.0
        self._serve = serve
        self._on_fields_differ = on_fields_differ
        self._commands: deque[InitGroup | Abort | Release] = deque()
        self._calls = itertools.count()
        self._store_replies: dict[int, list[bytes]] = {}
        self._saved: SaveFinished | None = None
        self._leave_at: int | None = None
        self._update: DecideUpdate | None = None
        self.staged_nonfinite = False  # A snapshot has found weights that are not finite.
        super().__init__(agent)
        self.send = self._send

    @property
    def interrupted(self) -> bool:
        """Whether the worker has been told to leave its group, and has reached the step for it."""
        return self._leave_at is not None and self.step >= self._leave_at

    def check_interruption(self) -> None:
        if self.broken:
            raise Regroup

    def next_command(self) -> InitGroup | Abort | Release:
        """Has no timeout, since every wait of the coordinator has one."""
        with self._changed:
            self._wait(lambda: bool(self._commands))
            return self._commands.popleft()

    def take_save_result(self, version: StateVersion) -> SaveFinished | None:
        """Returns and forgets the result of saving this version, if it has arrived."""
        with self._changed:
            if not self._has_save_result(version):
                return None
            saved, self._saved = self._saved, None
            return saved

    def await_save_result(self, version: StateVersion) -> SaveFinished:
        """Raises ``Regroup`` if the group breaks first."""
        with self._changed:
            self._wait(lambda: self._has_save_result(version) or self.broken)
            if (saved := self.take_save_result(version)) is None:
                raise Regroup
            return saved

    def await_update_decision(self, step: int) -> bool:
        """Asks again and again, since the coordinator may be the one that has failed."""
        spec = self.spec
        assert spec is not None
        self.break_group(spec)
        while self._update is None:
            self.send(UpdatePending(StateVersion(spec.term, spec.generation, step)))
            with self._changed:
                self._wait(lambda: self._update is not None, _ASK_AGAIN_S)
        return self._update.apply

    def call_store(
        self,
        spec: InitGroup,
        operation: Operation,
        keys: list[str],
        values: list[bytes],
        timeout_s: float,
    ) -> list[bytes] | None:
        """Returns None at the timeout. Raises ``Regroup`` once that generation is over."""
        call = next(self._calls)
        if self.is_current(spec):
            self.send(StoreCall(spec.generation, call, operation, keys, values))
        if operation == "set":
            return []
        self.await_unless_broken(spec, lambda: call in self._store_replies, timeout_s)
        return self._store_replies.pop(call, None)

    def is_current(self, spec: InitGroup | None) -> bool:
        """Whether that generation is the newest, and its group has not been broken."""
        return self.spec is spec and not self.broken

    def await_unless_broken(
        self, spec: InitGroup, done: Callable[[], bool], timeout_s: float | None = None
    ) -> None:
        """Raises ``Regroup`` once that generation is over. Call ``wake`` when ``done`` is true."""
        with self._changed:
            self._changed.wait_for(lambda: done() or not self.is_current(spec), timeout_s)
            if not self.is_current(spec):
                raise Regroup

    def break_group(self, spec: InitGroup | None) -> None:
        """Interrupts that generation's collectives, unless it is already over."""
        with self._changed:
            if self.is_current(spec):
                # The flag comes first. An aborted NCCL collective ends without an error, so the
                # training thread must find the flag set as soon as its wait returns.
                self.broken, self.broken_at = True, time.monotonic()
                self._groups.interrupt()
                self.ask_to_abort()
                self._changed.notify_all()

    def ask_to_abort(self) -> None:
        """Heartbeats call it too, since the coordinator may be the one that has failed."""
        with self._changed:
            spec, now = self.spec, time.monotonic()
            due = now >= self._asked_to_abort_at + _ASK_TO_ABORT_AGAIN_S
            if spec is None or not self._awaits_abort:
                return
            if spec.world_size == 1:
                self._allow_abort()
            elif due:
                self._asked_to_abort_at = now
                settled = StateVersion(spec.term, spec.generation, self._settled_step())
                self.send(AbortPending(settled))

    def await_abort_permission(self) -> None:
        """Waits, if an NCCL group is broken, until no peer can be misled by its abort."""
        with self._changed:
            while self._awaits_abort:
                self.ask_to_abort()
                self._changed.wait_for(lambda: not self._awaits_abort, _ASK_TO_ABORT_AGAIN_S)

    @property
    def _awaits_abort(self) -> bool:
        return self.broken and self._groups.uses_nccl and not self._may_abort

    def _allow_abort(self) -> None:
        self._may_abort = True
        self.break_group(self.spec)
        self._groups.abort()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _send(self, message: FromOwnWorker) -> None:
        if isinstance(message, SnapshotStaged) and not message.finite:
            self.staged_nonfinite = True
        self.agent.send(message)

    def _has_save_result(self, version: StateVersion) -> bool:
        return self._saved is not None and self._saved.version.state == version

    def _receive(self, message: ToOwnWorker) -> None:
        match message:
            case StageSnapshot() | QueryState() | HandOver():
                # Serving these may wait for a reply that only the control thread can receive.
                threading.Thread(target=self._serve, args=(message,), daemon=True).start()
            case FieldsDiffer():
                self._on_fields_differ(message)
            case FastestRate():
                self.fastest_rate = message.rate
            case _:
                super()._receive(message)

    def _handle(self, message: ToOwnWorker) -> None:
        super()._handle(message)
        match message:
            case InitGroup():
                self.spec, self.step = message, message.step
                self._leave_at, self._saved, self.broken, self._held = None, None, False, False
                self._update, self.broken_at = None, None
                self._may_abort, self._asked_to_abort_at = False, 0.0
                self._plans.clear()
                steps = message.snapshot_steps
                self._cadence, self._next_cadence = StepCadence(steps) if steps else None, {}
                self._timed, self._last_timed = [], None
                self._store_replies.clear()
                self._commands.append(message)
            case Abort() if not self._may_abort:
                self._allow_abort()
                self._commands.append(message)
            case Release():
                if self._awaits_abort:
                    self._allow_abort()
                self._may_abort = True
                self._commands.append(message)
            case Interrupt():
                self._interrupt(message)
            case SaveFinished():
                self._saved = message
            case DecideUpdate() if self._update is None:
                self._update = message
            case StoreReply():
                self._store_replies[message.call] = message.values
        if isinstance(message, Interrupt | ProposeStep) and self._leave_at is not None:
            self._held = False  # The group is about to end, so the decision may never come.

    def _interrupt(self, interrupt: Interrupt) -> None:
        spec = self.spec
        if self._leave_at is None or interrupt.after_step < self._leave_at:
            self._leave_at = interrupt.after_step

        def break_if_due() -> None:
            with self._changed:
                if self.interrupted:
                    self.break_group(spec)

        if interrupt.grace_s:
            timer = threading.Timer(interrupt.grace_s, break_if_due)
            timer.daemon = True
            timer.start()
        else:
            break_if_due()
