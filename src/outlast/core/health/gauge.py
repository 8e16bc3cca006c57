"""Tells from readings of what is left, of memory or of a disk, when it is about to run out.

It gives one alarm for each episode. A job that has peaks near its limit all the time would have an
episode at each, so the calm that must part two of them grows.
"""

import itertools
import math
from collections import deque
from typing import Literal

_TREND_BELOW = 0.25  # Of the total. With more left, a steep fall is mostly a job that settles in.
_SPANS = 2, 40  # In readings. A trend has shown in each of three such spans in a row.
_HORIZON_SPANS = 10
_FIRST_CALM_S = 10.0
_CALM_GROWTH = 8
_MAX_CALM_S = 86_400.0
_WORSE_AFTER_S = 600.0


class Gauge:
    def __init__(self) -> None:
        self.is_low = False
        self._readings: deque[int] = deque(maxlen=3 * max(_SPANS) + 1)
        self._tight_at = -math.inf
        self._calm_s = 0.0  # That must pass before a new episode.
        self._alarm = -math.inf, 0  # The last one's time, and what was left.

    def forget_trend(self) -> None:
        self._readings.clear()

    def rearm(self) -> None:
        """It has run out, so the alarms were right, and the next must not be held back."""
        self._calm_s = min(self._calm_s, _FIRST_CALM_S)

    def read(
        self, now: float, left_bytes: int, total_bytes: int, floor_bytes: float
    ) -> Literal["low", "over"] | None:
        """Call it about once a second. With less than ``floor_bytes``, it is low at any pace."""
        self._readings.append(left_bytes)
        calm_s = now - self._tight_at
        falls = left_bytes < _TREND_BELOW * total_bytes and self._falls_by(left_bytes - floor_bytes)
        if left_bytes < floor_bytes or falls:
            self._tight_at = now
            alarm_at, alarm_bytes = self._alarm
            if calm_s >= self._calm_s and not self.is_low:
                self._calm_s = min(_CALM_GROWTH * self._calm_s, _MAX_CALM_S) or _FIRST_CALM_S
            elif 2 * left_bytes >= alarm_bytes or now - alarm_at < _WORSE_AFTER_S:
                return None
            self.is_low, self._alarm = True, (now, left_bytes)
            return "low"
        if self.is_low and left_bytes < 1.25 * floor_bytes:
            self._tight_at = now
        elif self.is_low and calm_s >= _FIRST_CALM_S:
            self.is_low = False
            return "over"
        return None

    def _falls_by(self, spare_bytes: float) -> bool:
        """Whether a steady fall will soon have used that up. One large allocation is no trend."""
        for span in _SPANS:
            ends = list(self._readings)[::-span][:4]
            falls = [before - after for after, before in itertools.pairwise(ends)]
            if len(falls) == 3 and _HORIZON_SPANS * min(falls) > max(spare_bytes, 0):
                return True
        return False
