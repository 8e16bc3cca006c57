"""Decides from the ranks' timings when to divide the micro-batches otherwise."""

import operator
import statistics
from collections import deque
from collections.abc import Sequence

from outlast.worker.invariant import plans

EVIDENCE_STEPS = 5  # A new division must have been better in each of these last steps.
REST_STEPS = 20  # After a change, which restarts the loader's processes.
_GAIN = 0.1
_GAIN_S = 0.005  # Less than this is scheduling noise.


class Balancer:
    """All ranks give it the same timings, and so come to the same costs."""

    def __init__(self, size: int) -> None:
        self.costs = self._even = (1.0,) * size
        self._recent: deque[Sequence[float]] = deque(maxlen=EVIDENCE_STEPS)
        self._resting = 1  # The first step is slow on a replacement, but not on its peers.

    def add(self, seconds: Sequence[float], micro_batches: int) -> None:
        """``seconds`` are by rank, for one micro-batch."""
        if self._resting:
            self._resting -= 1
            return
        self._recent.append(seconds)
        if len(self._recent) < EVIDENCE_STEPS or not 1 < len(seconds) < micro_batches:
            return
        now = self._lengths(self.costs, micro_batches)
        if self.costs != self._even and all(
            map(operator.le, self._lengths(self._even, micro_batches), now)
        ):
            self._adopt(self._even)
            return
        needed = [min(length * (1 - _GAIN), length - _GAIN_S) for length in now]
        if micro_batches / sum(1 / each for each in seconds) > needed[-1]:
            return  # Not even a perfect division would gain enough.
        measured = tuple(map(statistics.median, zip(*self._recent, strict=True)))
        if all(map(operator.le, self._lengths(measured, micro_batches), needed)):
            self._adopt(measured)

    def _lengths(self, costs: tuple[float, ...], micro_batches: int) -> list[float]:
        """How long the recent steps would have taken, divided by these costs."""
        counts = list(map(len, plans.divide(micro_batches, costs).shares))
        return [max(map(operator.mul, counts, seconds)) for seconds in self._recent]

    def _adopt(self, costs: tuple[float, ...]) -> None:
        self.costs, self._resting = costs, REST_STEPS
        self._recent.clear()
