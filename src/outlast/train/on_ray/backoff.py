"""Slows down the starting of actors on a Ray node that loses them again and again."""

from collections import deque


class Backoff:
    """From its third loss in an hour, a node is left out for twice as long each time."""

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
        if not strikes or now - strikes[-1] > 0.05:  # Actors that die together are one loss.
            strikes.append(now)

    def until(self, key: str) -> float:
        """When the node may get an actor again."""
        excess = len(self._strikes.get(key, ())) - self.STRIKES
        if excess < 0:
            return float("-inf")
        return self._strikes[key][-1] + min(self.FIRST_S * 2.0**excess, self.LONGEST_S)
