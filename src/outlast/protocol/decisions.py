"""What a run has decided about its bad steps.

A decision is journaled, and every later group is handed all of them. So a step that is made again
from an older state gets the same treatment, even where its cause would not recur. These values are
stored: a field may be added with a default, but never renamed or given a new meaning.
"""

from typing import Literal

from outlast.protocol.values import Value

Cause = Literal["nonfinite", "spike", "memory", "unloadable", "operator"]
Action = Literal[
    "redo",  # The step is made once more, to tell a machine's error from the data's.
    "cleared",  # Made again, it was fine. So a machine of ``ranks`` has erred.
    "skip",  # The step's data is passed over, and changes no weight.
    "split",  # From this step on, each micro-batch is halved ``splits`` times.
    "omit",  # The step goes without ``samples``.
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

    @property
    def last_step(self) -> int:
        return self.step + self.steps - 1

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for one decision, whichever rank tells of it and however often it is replayed."""
        omitted = self.samples if self.action == "omit" else ()
        return self.step, self.steps, self.action, self.cause, self.splits, omitted
