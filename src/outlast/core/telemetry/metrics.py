"""Averages the metrics over the ranks, off the training path, and thins them to a curve."""

import math

from outlast.protocol.messages import Heartbeat
from outlast.protocol.metrics import storable
from outlast.protocol.records import Progressed
from outlast.protocol.values import Metrics

MIN_INTERVAL_S = 0.5
MAX_INTERVAL_S = 30.0
INTERVAL_SHARE = 0.01  # Of the time so far: a short run gets a fine curve, a long one a small log.


def interval_s(age_s: float) -> float:
    """Between two records of a kind that comes by the clock."""
    return min(max(age_s * INTERVAL_SHARE, MIN_INTERVAL_S), MAX_INTERVAL_S)


class StepMetrics:
    """One step's metrics, as its ranks deliver them."""

    def __init__(self) -> None:
        self.ranks = 0
        self._sums: dict[str, float] = {}
        self._given: Metrics = {}

    def add(self, recorded: dict[str, float], given: Metrics, ranks: int = 1) -> None:
        self.ranks += ranks
        self._given.update(given)
        for name, value in recorded.items():
            self._sums[name] = self._sums.get(name, 0.0) + value

    def result(self) -> Metrics:
        means = {name: storable(total / self.ranks) for name, total in self._sums.items()}
        return means | self._given


class Curve:
    """Thins a run's steps to the records of its loss curve."""

    def __init__(self, now: float) -> None:
        self._began = now
        self._logged_at = -math.inf
        self._world_size = 0
        self._open: dict[int, StepMetrics] = {}
        self._unlogged: Progressed | None = None

    def begin(self, world_size: int) -> None:
        self._world_size = world_size
        self._open.clear()

    def add(self, heartbeat: Heartbeat, now: float) -> Progressed | None:
        """Takes the steps in it, and returns a record if one is due."""
        first = None
        for step, recorded, given in heartbeat.recorded:
            metrics = self._open.setdefault(step, StepMetrics())
            metrics.add(recorded, given, heartbeat.summed.get(step, 1))
            if metrics.ranks == self._world_size:
                self._unlogged = Progressed(step, self._open.pop(step).result())
                if self._logged_at == -math.inf:  # The curve starts at the first step.
                    self._logged_at, first = now, self.flush()
        if self._unlogged is None or now - self._logged_at < interval_s(now - self._began):
            return first
        self._logged_at = now
        return self.flush()

    def flush(self) -> Progressed | None:
        record, self._unlogged = self._unlogged, None
        return record
