"""Agrees with all ranks on a step at which to save or to quiesce.

The ranks are at different steps, and keep moving while the coordinator asks. So each worker's
control thread answers ``ProposeStep`` with its step, and holds back the next commit until
``DecideStep`` comes. The decision is the greatest step plus one, which no rank can have passed.
Training waits only if a rank reaches its next commit within that round trip.
"""

from collections.abc import Collection

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.messages import DecideStep, ProposeStep, Purpose, StepCadence, StepHeld

EXPIRES_S = 2.0  # A worker that keeps the GIL cannot answer, and must not hold up the others.


class StepAgreement:
    """Serves one generation."""

    def __init__(self, context: Context, members: Collection[Worker]) -> None:
        self._context = context
        self._members = members
        self._wanted: list[Purpose] = []
        self._cadence: StepCadence | None = None  # Of snapshots, if it is to change.
        self._proposal = 0
        self._unanswered: set[Worker] = set()
        self._furthest = 0
        self.quiescing = False  # All ranks have been given a step at which to leave.
        self._expiry = context.deadline()

    def want(self, purpose: Purpose) -> None:
        if purpose not in self._wanted and not self.quiescing:
            self._wanted.append(purpose)

    def change_cadence(self, cadence: StepCadence) -> None:
        """All ranks must change at one step, or a snapshot would wait for ever for some parts."""
        if not self.quiescing:
            self._cadence = cadence

    def on_held(self, worker: Worker, held: StepHeld) -> None:
        if held.proposal != self._proposal or worker not in self._unanswered:
            return
        self._unanswered.remove(worker)
        self._furthest = max(self._furthest, held.step)
        if not self._unanswered:
            self._decide(self._furthest + 1)
            self.quiescing = "quiesce" in self._wanted
            self._wanted, self._cadence = [], None

    def advance(self) -> None:
        context = self._context
        if not (self._wanted or self._cadence):
            return
        if not self._unanswered:
            self._proposal += 1
            self._unanswered = set(self._members)
            proposal = ProposeStep(context.generation, self._proposal, "quiesce" in self._wanted)
            for worker in self._members:
                context.tell(worker, proposal)
        if self._expiry.waited(EXPIRES_S):
            self._decide(None)
            self._unanswered.clear()

    def _decide(self, step: int | None) -> None:
        self._expiry.cancel()
        decision = DecideStep(self._context.generation, step, self._wanted, self._cadence)
        for worker in self._members:
            self._context.tell(worker, decision)
