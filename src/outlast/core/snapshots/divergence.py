"""Notices fields that differ between ranks, by comparing the checksums that workers send."""

from dataclasses import dataclass, field

import msgspec

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.messages import Digests, FieldsDiffer, Quiesced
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

    def add(self, worker: str, version: StateVersion, digests: Digests) -> None:
        step = self._steps.setdefault(version, _Step(worker))
        step.compared |= worker != step.first_worker
        if version.step == 1:
            (self._lone_first_steps.discard if step.compared else self._lone_first_steps.add)(
                version
            )
        self.announce(version, merge(step.digests, digests))
        if len(self._steps) > _STEPS_KEPT:
            del self._steps[next(iter(self._steps))]

    def announce(self, version: StateVersion, fields: set[str]) -> None:
        """Tells the workers of that generation to save these fields for each rank."""
        if not fields:
            return
        known = self._differing.setdefault((version.term, version.generation), set())
        if news := sorted(fields - known):
            known.update(news)
            for worker in self._context.membership.workers.values():
                self._context.tell(worker, FieldsDiffer(version, news))

    def mark_divided(self, quiesced: dict[Worker, Quiesced]) -> None:
        """A worker may have quiesced before it heard that its state differs from another's."""
        for worker, holds in quiesced.items() if self._differing or self._lone_first_steps else ():
            stands_in = holds.replica or not holds.divided
            if holds.version and stands_in and self._may_differ(holds.version):
                quiesced[worker] = msgspec.structs.replace(holds, divided=True, replica=None)

    def _may_differ(self, version: StateVersion) -> bool:
        """Whether one rank's state of this step cannot stand for another's.

        An optimizer has no state before the first step. So if only one rank has finished that
        step, nothing shows yet that the others would have the same.
        """
        differs = (version.term, version.generation) in self._differing
        return differs or version in self._lone_first_steps

    def begin(self) -> None:
        """A generation starts. What its predecessors found is in the state that it is given."""
        self._differing.clear()
        self._lone_first_steps.clear()


def merge(known: Digests, digests: Digests) -> set[str]:
    """Adds one rank's digests to those known. Returns the fields in which they disagree."""
    differing = (key for key, digest in digests.items() if known.setdefault(key, digest) != digest)
    return {key.partition("/")[0] for key in differing}
