"""What one snapshot costs the training, as the steps' own durations show it.

Staging and copying run behind the training. On a GPU node with idle cores and a fast network they
cost next to nothing, and where they compete for the CPU or the link they cost all of their time.
Only the steps can tell which it is: those that a snapshot overlaps are compared with the others.
"""

import bisect
import math
import statistics
from collections import deque
from dataclasses import dataclass

HISTORY_STEPS = 1000
_MIN_CLEAN_STEPS = 5
_SAMPLES = 48
_RECENT_SAMPLES = 4
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True, slots=True)
class Taken:
    step: int
    busy_s: float  # How long it took to stage and to copy. It cannot have cost more.
    typical: bool  # It found its buffers ready, and was not written to storage.


class StepHistory:
    """The latest steps of one process group, and the snapshots among them."""

    def __init__(self) -> None:
        self.steps: deque[tuple[int, float]] = deque(maxlen=HISTORY_STEPS)  # With their seconds.
        self.taken: deque[Taken] = deque(maxlen=HISTORY_STEPS + 1)

    def step_s(self) -> float:
        """The median of the latest few."""
        return statistics.median(seconds for _, seconds in list(self.steps)[-25:])

    def measure(self, until_step: float) -> tuple[float | None, int]:
        """Returns a snapshot's cost plus its standard error, and how many steps were clean.

        The steps after ``until_step`` are left out, since a snapshot may be under way in them.
        """
        step_s, taken = self.step_s(), list(self.taken)
        starts = [each.step for each in taken]
        clean: list[float] = []
        overlapped: dict[int, list[float]] = {}  # By the snapshot's index.
        for step, seconds in (each for each in self.steps if each[0] <= until_step):
            index = bisect.bisect_left(starts, step) - 1
            if index >= 0 and step - starts[index] <= reach(taken[index].busy_s, step_s):
                overlapped.setdefault(index, []).append(seconds)
            else:
                clean.append(seconds)
        samples = []
        for index, durations in overlapped.items():
            gap = starts[index + 1] - starts[index] if index + 1 < len(starts) else math.inf
            busy_s = taken[index].busy_s
            if taken[index].typical and len(durations) == min(reach(busy_s, step_s), gap):
                samples.append((busy_s, durations))
        if len(clean) < _MIN_CLEAN_STEPS or not samples:
            return None, len(clean)
        cost_s, error_s = _excess(samples[-_SAMPLES:], clean)
        # Many samples give a small error, but hide it for long when snapshots begin to cost more.
        recent_s, recent_error_s = _excess(samples[-_RECENT_SAMPLES:], clean)
        return max(cost_s + error_s, recent_s - error_s - recent_error_s), len(clean)


def _excess(samples: list[tuple[float, list[float]]], clean: list[float]) -> tuple[float, float]:
    """By how much a snapshot's steps take longer than clean ones, and the standard error of that.

    A sample is the snapshot's ``busy_s``, and the durations of the steps that it overlapped.
    """
    usual_s = statistics.median(clean)
    noise_s = _MAD_TO_DEVIATION * statistics.median(abs(each - usual_s) for each in clean)
    # Far more than it can have cost is an evaluation, or some other pause.
    excesses = sorted(
        min(sum(steps) - len(steps) * usual_s, busy_s + 3 * noise_s * math.sqrt(len(steps)))
        for busy_s, steps in samples
    )
    if len(excesses) > 2:  # Clean steps have their outliers too, which the median leaves out.
        trimmed = math.ceil(len(excesses) / 16)
        excesses = excesses[trimmed:-trimmed]
    width = statistics.fmean(len(steps) for _, steps in samples)
    spread_s = max(statistics.pstdev(excesses), noise_s * math.sqrt(width))
    error_s = spread_s / math.sqrt(len(samples)) + width * noise_s / math.sqrt(len(clean))
    return statistics.fmean(excesses), error_s


def reach(busy_s: float, step_s: float) -> int:
    """How many steps a snapshot can slow. One rank's wait shows on the others a step later."""
    return math.ceil(busy_s / step_s) + 1
