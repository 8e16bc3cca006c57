"""What a run has decided about its bad steps.

A decision is journaled, and every later group is handed all of them. So a step that is made again
from an older state gets the same treatment, even where its cause would not recur. These values are
stored: a field may be added with a default, but never renamed or given a new meaning.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from outlast.protocol.values import Value

Cause = Literal["nonfinite", "spike", "weights", "memory", "unloadable", "operator"]
Action = Literal[
    "redo",  # The step is made once more, to tell a machine's error from the data's.
    "cleared",  # Made again, it was fine. So a machine of ``ranks`` has erred.
    "skip",  # The step's data is passed over, and changes no weight.
    "split",  # From this step on, each micro-batch is halved ``splits`` times.
    "omit",  # From this step on, the run goes without ``samples``.
    "stop",  # The job fails, for ``reason``. This one does not bind a later job.
]


class Decision(Value):
    """``step`` counts from 1: it is the run's number of steps once that step is done."""

    step: int
    action: Action
    cause: Cause
    steps: int = 1  # How many steps in a row it covers.
    splits: int = 0
    samples: tuple[int, ...] = ()  # Indices into the dataset.
    ranks: tuple[int, ...] = ()  # Where the cause showed.
    detail: str = ""
    field: str = ""  # The ``Data`` that ``samples`` belong to.
    update: int = 0  # If an optimizer steps several times between two commits: which time.
    attempt: int = 0  # How often the step had been redone before.
    streak: int = 0  # How many bad steps it makes since the last update.
    reason: str = ""

    @property
    def last_step(self) -> int:
        return self.step + self.steps - 1

    def outlasts_rewind(self, step: int) -> bool:
        """After a rewind, the guard judges the later steps anew."""
        return self.step <= step or self.cause == "operator"

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for one decision, whichever rank tells of it and however often it is replayed."""
        omitted = self.samples if self.action == "omit" else ()
        where = self.step, self.steps, self.update
        return *where, self.action, self.cause, self.splits, omitted, self.attempt


def merge(proposals: Sequence[Decision], world_size: int) -> Decision:
    """One decision from those that the ranks of a group have proposed, in the order of ranks.

    Spoiled weights explain whatever else has gone wrong. Otherwise the earliest step counts, and
    the trouble in any other will show again. What shows on all ranks points at none of them.
    """
    first = min(
        proposals, key=lambda d: (d.cause != "weights", d.step, d.update, d.action != "stop")
    )
    alike = [each for each in proposals if each.key == first.key]
    ranks = sorted({rank for each in alike for rank in each.ranks})
    samples = first.samples
    if first.cause in ("nonfinite", "spike"):
        world_size = len(alike) if len(alike) > 1 else world_size  # Others were interrupted first.
        samples = tuple(dict.fromkeys(sample for each in alike for sample in each.samples))
    return replace(
        first,
        ranks=() if len(ranks) == world_size > 1 else tuple(ranks),
        samples=samples,
        streak=max(each.streak for each in alike),
    )
