"""A reporting worker's talk with the coordinator, and its share in stopping the job."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Literal

import msgspec

from outlast.protocol.entries import CatalogEntry
from outlast.protocol.messages import (
    DecideStep,
    Heartbeat,
    ProposeStep,
    SaveEvery,
    Signalled,
    StepHeld,
    ToOwnWorker,
)
from outlast.protocol.report_messages import (
    BarrierPassed,
    BarrierReached,
    CatalogReply,
    Halt,
    QueryCatalog,
    Registered,
    Stopping,
)
from outlast.protocol.values import Cadence
from outlast.worker import heartbeat, signals
from outlast.worker.link import AgentLink


class Channel:
    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self.send = link.send
        self._changed = threading.Condition()
        self._calls = itertools.count()
        self._passed: BarrierPassed | None = None
        self._answers: dict[int, list[CatalogReply]] = {}
        self._waiting = False
        self._boundaries = 0  # Calls of should_stop.
        self._holding = False
        self._stop_at: int | None = None
        self._told_to_stop = False
        self.checkpoint_every: Cadence | None = None  # Known once any question is answered.
        link.listen(self._on_message)
        self._for_good = contextlib.ExitStack()
        self._for_good.enter_context(signals.noted())
        heartbeat.vitals.enrich = self._enrich
        heartbeat.start(link)
        self.send(Registered())

    def pass_barrier(self, arrived: BarrierReached) -> BarrierPassed:
        self.send(arrived)
        with self._changed:
            self._wait(lambda: self._passed is not None)
            passed, self._passed = self._passed, None
        assert passed is not None
        heartbeat.heartbeat()
        return passed

    def ask(
        self,
        what: Literal["latest", "now", "committed", "validated"],
        timeout_s: float | None = None,
    ) -> list[CatalogEntry] | None:
        """Returns None at the timeout."""
        call = next(self._calls)
        with self._changed:
            answers = self._answers[call] = []
            self.send(QueryCatalog(call, what))
            whole = self._wait(lambda: bool(answers) and not answers[-1].more, timeout_s)
            del self._answers[call]
        if not whole:
            self.send(QueryCatalog(call, "nothing"))
        return [entry for answer in answers for entry in answer.entries] if whole else None

    def should_stop(self) -> bool:
        heartbeat.heartbeat()
        with self._changed:
            if self._holding:
                self._wait(lambda: not self._holding)
            self._boundaries += 1
            return self._stop_at is not None and self._boundaries >= self._stop_at

    def is_stopping(self) -> bool:
        """As far as this rank has heard. Unlike with ``should_stop``, ranks may differ."""
        return self._told_to_stop

    def _wait(self, done: Callable[[], bool], timeout_s: float | None = None) -> bool:
        self._waiting = True
        try:
            return self._changed.wait_for(done, timeout_s)
        finally:
            self._waiting = False

    def _enrich(self, pulse: Heartbeat) -> Heartbeat:
        while signals.received:
            self.send(Signalled(signals.received.popleft()))
        if self._answers:  # Waiting for a validation, or for a checkpoint's check, is no hang.
            heartbeat.heartbeat()
        return msgspec.structs.replace(pulse, waiting=pulse.waiting or self._waiting)

    def _on_message(self, message: ToOwnWorker) -> None:
        with self._changed:
            self._told_to_stop |= isinstance(message, ProposeStep | Stopping)
            match message:
                case BarrierPassed():
                    self._passed = message
                case CatalogReply():
                    self._answers.get(message.call, []).append(message)
                case ProposeStep():
                    self._holding = True
                    self.send(StepHeld(message.proposal, self._boundaries))
                case DecideStep():
                    self._holding, self._stop_at = False, message.step
                case SaveEvery():
                    self.checkpoint_every = message.cadence
                case Stopping():
                    signals.pass_to_script(message.signal)
                case Halt():
                    signals.die_unless_handled(message.signal)
            self._changed.notify_all()
