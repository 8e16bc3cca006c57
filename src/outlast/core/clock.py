"""The core's time. It reads no real clock: each event comes with the time."""


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self.slept_s = 0.0
        self.running: set[Deadline] = set()

    def postpone(self, seconds: float) -> None:
        """Moves every deadline, because the coordinator was suspended for that long."""
        self.slept_s += seconds

    def next_deadline(self) -> float | None:
        self.running = {deadline for deadline in self.running if not deadline.expired}
        return min((deadline.time for deadline in self.running), default=None)


class Deadline:
    """A timer that one object owns. The job gets a ``Tick`` when it expires.

    It stays expired until it is cancelled or set again.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._time: float | None = None  # Less the time that the coordinator has slept.

    @property
    def time(self) -> float:
        return float("inf") if self._time is None else self._time + self._clock.slept_s

    @property
    def expired(self) -> bool:
        return self.time <= self._clock.now

    def set(self, time: float) -> None:
        self._time = time - self._clock.slept_s
        self._clock.running.add(self)

    def cancel(self) -> None:
        self._time = None
        self._clock.running.discard(self)

    def waited(self, seconds: float) -> bool:
        """Whether ``seconds`` have passed since the first such call after a ``cancel``."""
        if self._time is None:
            self.set(self._clock.now + seconds)
        self._clock.running.add(self)  # A sleep can move an expired deadline into the future.
        return self.expired

    def reached(self, time: float) -> bool:
        """Whether ``time`` has come. If not, the job gets a ``Tick`` when it does."""
        self.set(time)
        return self.expired
