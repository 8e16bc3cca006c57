"""Whether a failure is worth another try, and when a node has failed too often."""

from collections import deque
from dataclasses import dataclass

from outlast.core.membership.nodes import Worker

FRUITLESS_RESTARTS = 3


@dataclass(frozen=True, slots=True)
class Verdict:
    allowed: bool
    reason: str


def spent(limit: int) -> str:
    """Why there is no restart beyond ``limit``."""
    return f"all {limit} restarts are used" if limit else "--max-restarts is 0"


class RestartBudget:
    """``--max-restarts``. Unset, an elastic job restarts for as long as that gets it further."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._furthest_step = 0
        self._step_at_failure = 0
        self._fruitless = 0
        self._wave: tuple[int, float] | None = None  # The generation and time of its first failure.

    def note_step(self, step: int) -> None:
        self._furthest_step = max(self._furthest_step, step)

    def note_progress(self) -> None:
        """Progress that has no step."""
        self._fruitless = 0

    @property
    def furthest_step(self) -> int:
        return self._furthest_step

    def judge(
        self, used: int, worker: Worker | None, *, elastic: bool, generation: int, now: float
    ) -> Verdict:
        """Decides on the restart that would follow ``used`` earlier ones."""
        if self._limit is not None or not elastic:
            limit = self._limit or 0
            if used < limit:
                return Verdict(True, f"restart {used + 1} of {limit}")
            return Verdict(False, spent(limit))
        # Workers that die together are one failure.
        if (
            self._wave is None
            or self._wave[0] != generation
            or (worker is not None and worker.spawned_at >= self._wave[1])
        ):
            self._wave = generation, now
            # Its peers' progress is no credit to a worker that raises before its first step.
            stillborn = worker is not None and not worker.stepped and worker.left_with is not None
            if self._furthest_step > self._step_at_failure and not stillborn:
                self._fruitless = 0
            self._fruitless += 1
            self._step_at_failure = self._furthest_step
        if self._fruitless > FRUITLESS_RESTARTS:
            return Verdict(False, f"{FRUITLESS_RESTARTS} restarts brought no progress")
        return Verdict(True, f"restart {used + 1}")


class Blocklist:
    """Leaves out a node that keeps failing, for twice as long each time."""

    STRIKES = 3
    MEMORY_S = 3600.0
    FIRST_S = 10.0
    LONGEST_S = 1800.0

    def __init__(self) -> None:
        self._strikes: dict[str, deque[float]] = {}

    def strike(self, key: str, now: float) -> None:
        strikes = self._strikes.setdefault(key, deque(maxlen=16))
        while strikes and strikes[0] < now - self.MEMORY_S:
            strikes.popleft()
        if not strikes or now - strikes[-1] > 0.05:  # Workers that die together are one failure.
            strikes.append(now)

    def strikes(self, key: str) -> int:
        return len(self._strikes.get(key, ()))

    def until(self, key: str) -> float:
        """When the node may work again."""
        excess = self.strikes(key) - self.STRIKES
        if excess < 0:
            return float("-inf")
        return self._strikes[key][-1] + min(self.FIRST_S * 2.0**excess, self.LONGEST_S)
