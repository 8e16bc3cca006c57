"""What one snapshot costs the training, as the steps' own durations show it.

Staging and copying run behind the training. On a GPU node with idle cores and a fast network they
cost next to nothing, and where they compete for the CPU or the link they cost all of their time.
Only the steps can tell which it is: those that a snapshot overlaps are compared with the others.
"""

import bisect
import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass

HISTORY_STEPS = 1000
_MIN_CLEAN_STEPS = 5
_BESIDE = 64
_SAMPLES = 48
_RECENT_SAMPLES = 4
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True, slots=True)
class Taken:
    step: int
    busy_s: float  # How long it took to stage and to copy. It cannot have cost more.
    typical: bool  # It found its buffers ready, and was not written to storage.


@dataclass(frozen=True, slots=True)
class Measurement:
    clean_steps: int
    samples: int
    cost_s: float | None  # Of one snapshot, plus the standard error.


class StepHistory:
    """The latest steps of one process group, and the snapshots among them."""

    def __init__(self) -> None:
        self.steps: deque[tuple[int, float]] = deque(maxlen=HISTORY_STEPS)  # With their seconds.
        self.taken: deque[Taken] = deque(maxlen=HISTORY_STEPS + 1)

    def step_s(self) -> float:
        """The median of the latest few."""
        return statistics.median(each[1] for each in itertools.islice(reversed(self.steps), 25))

    def measure(self, until_step: float) -> Measurement:
        """The steps after ``until_step`` are left out: a snapshot may be under way in them."""
        step_s, taken = self.step_s(), list(self.taken)
        starts = [each.step for each in taken]
        clean: list[tuple[int, float]] = []
        overlapped: dict[int, list[float]] = {}  # By the snapshot's index.
        for step, seconds in self.steps:
            # Workers check their state more closely around each step that is a power of two.
            if step > until_step or 1 in (step.bit_count(), (step - 1).bit_count()):
                continue
            index = bisect.bisect_left(starts, step) - 1
            if index >= 0 and step - starts[index] <= reach(taken[index].busy_s, step_s):
                overlapped.setdefault(index, []).append(seconds)
            else:
                clean.append((step, seconds))
        samples = []
        for index, durations in overlapped.items():
            gap = starts[index + 1] - starts[index] if index + 1 < len(starts) else math.inf
            snapshot = taken[index]
            if snapshot.typical and len(durations) == min(reach(snapshot.busy_s, step_s), gap):
                samples.append((snapshot, durations))
        if len(clean) < _MIN_CLEAN_STEPS or not samples:
            return Measurement(len(clean), len(samples), None)
        cost_s, error_s = _excess(samples[-_SAMPLES:], clean)
        # Many samples give a small error, but hide it for long when snapshots begin to cost more.
        recent_s, recent_error_s = _excess(samples[-_RECENT_SAMPLES:], clean)
        cost_s = max(cost_s + error_s, recent_s - error_s - recent_error_s)
        return Measurement(len(clean), len(samples), cost_s)


def _excess(
    samples: list[tuple[Taken, list[float]]], all_clean: list[tuple[int, float]]
) -> tuple[float, float]:
    """By how much a snapshot's steps take longer than clean ones, and the standard error of that.

    A machine's speed drifts, so only the clean steps among and beside the samples count.
    """
    first, last = (bisect.bisect_left(all_clean, (samples[i][0].step, 0)) for i in (0, -1))
    clean = [seconds for _, seconds in all_clean[max(first - _BESIDE, 0) : last + _BESIDE]]
    usual_s = statistics.median(clean)
    noise_s = _MAD_TO_DEVIATION * statistics.median(abs(each - usual_s) for each in clean)
    # Far more than it can have cost is an evaluation, or some other pause.
    excesses = sorted(
        min(sum(steps) - len(steps) * usual_s, taken.busy_s + 3 * noise_s * math.sqrt(len(steps)))
        for taken, steps in samples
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
