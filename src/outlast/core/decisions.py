"""The run's decisions about bad steps. Workers make them, and the coordinator keeps them."""

from collections.abc import Iterable

from outlast.core.actions import Remember
from outlast.core.context import Context
from outlast.protocol.decisions import Decision
from outlast.protocol.records import StepDecided


class Decisions:
    def __init__(self, context: Context, earlier: Iterable[Decision]) -> None:
        self._context = context
        self._known = {decision.key: decision for decision in earlier}
        self.all = tuple(self._known.values())  # In the order in which they were made.

    def add(self, decision: Decision) -> bool:
        """Returns whether it is new."""
        if decision.key in self._known:
            return False
        self._known[decision.key] = decision
        self.all += (decision,)
        self._context.actions.append(Remember(decision))
        self._context.log(StepDecided(decision))
        return True

    def rewind(self, step: int) -> None:
        """Forgets what the journal does when the run goes back to that step."""
        self.all = tuple(each for each in self.all if each.outlasts_rewind(step))
        self._known = {decision.key: decision for decision in self.all}
