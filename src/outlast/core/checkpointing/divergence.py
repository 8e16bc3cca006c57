"""Notices fields that differ between ranks, by comparing the checksums that workers send."""

from dataclasses import dataclass, field

from outlast.core.context import Context
from outlast.protocol.messages import Digests, FieldsDiffer
from outlast.protocol.values import StateVersion

_STEPS_KEPT = 256


@dataclass(slots=True)
class _Step:
    first_worker: str
    digests: Digests = field(default_factory=dict)
    compared: bool = False


class DivergenceDetector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._steps: dict[StateVersion, _Step] = {}
        self._differing: dict[tuple[int, int], set[str]] = {}  # By term and generation.
        self._lone_first_steps: set[StateVersion] = set()

    def add(self, worker: str, stamp: StateVersion, digests: Digests) -> None:
        step = self._steps.setdefault(stamp, _Step(worker))
        step.compared |= worker != step.first_worker
        if stamp.step == 1:
            (self._lone_first_steps.discard if step.compared else self._lone_first_steps.add)(stamp)
        self.announce(stamp, merge(step.digests, digests))
        if len(self._steps) > _STEPS_KEPT:
            del self._steps[next(iter(self._steps))]

    def announce(self, stamp: StateVersion, fields: set[str]) -> None:
        """Tells the workers of that generation to save these fields for each rank."""
        if not fields:
            return
        known = self._differing.setdefault((stamp.term, stamp.generation), set())
        if news := sorted(fields - known):
            known.update(news)
            for worker in self._context.membership.workers.values():
                self._context.tell(worker, FieldsDiffer(stamp, news))

    @property
    def has_doubts(self) -> bool:
        return bool(self._differing or self._lone_first_steps)

    def doubts(self, stamp: StateVersion) -> bool:
        """Whether one rank's state of this step cannot stand for another's.

        An optimizer has no state before the first step. So if only one rank has finished that
        step, nothing shows yet that the others would have the same.
        """
        return (stamp.term, stamp.generation) in self._differing or stamp in self._lone_first_steps

    def begin(self) -> None:
        """A generation starts. What its predecessors found is in the state that it is given."""
        self._differing.clear()
        self._lone_first_steps.clear()


def merge(known: Digests, digests: Digests) -> set[str]:
    """Adds one rank's digests to those known. Returns the fields in which they disagree."""
    differing = (key for key, digest in digests.items() if known.setdefault(key, digest) != digest)
    return {key.partition("/")[0] for key in differing}
