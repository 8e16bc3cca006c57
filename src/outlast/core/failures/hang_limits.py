"""How long a job may stand still when no ``--hang-timeout`` is given.

The short limit is for a rank that all others wait for, and that nothing excuses. The long limit is
for any other standstill without a sign of work.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from outlast.core.actions import RememberHangs
from outlast.core.context import Context
from outlast.protocol.hangs import HangLessons
from outlast.protocol.records import HangLimitsSet

MARGIN = 3  # A limit is this many times the longest that was no hang.
_STEPS = 15
_WORTH_LOGGING = 0.2


class HangLimits:
    def __init__(self, context: Context, lessons: HangLessons) -> None:
        self._context = context
        self.lessons = lessons
        self.step_s: float | None = None  # The median, so that no save or compile counts.
        self._steps_s: deque[float] = deque(maxlen=_STEPS)
        self._logged: tuple[float | None, float] | None = None

    @property
    def short_s(self) -> float | None:
        """None until a step has been timed, and where a kill might end the job."""
        settings, restarts = self._context.settings, self._context.restarts
        is_spent = settings.max_restarts is not None and restarts >= settings.max_restarts
        if self.step_s is None or is_spent:
            return None
        floor_s = settings.hang_floor_s
        return max(floor_s, math.ceil(MARGIN * self.step_s), self.lessons.short_s)

    @property
    def long_s(self) -> float:
        floor_s = self._context.settings.elastic_hang_timeout_s
        return max(floor_s, self.lessons.long_s, self.short_s or 0)

    def long_s_at(self, step: int) -> float:
        """A standstill that comes back after a kill may have been no hang, and gets more time."""
        again = step == self.lessons.killed_step
        return max(self.long_s, 2 * self.lessons.killed_after_s * again)

    def note_steps(self, seconds: Iterable[float]) -> None:
        self._steps_s.extend(seconds)
        self.step_s = statistics.median_low(self._steps_s)

    def note_pause(self, seconds: float, unexcused_s: float) -> None:
        """A standstill has ended by itself."""
        lessons = self.lessons
        if (short_s := math.ceil(MARGIN * unexcused_s)) > (self.short_s or math.inf):
            lessons = replace(lessons, short_s=short_s)
        if (long_s := math.ceil(MARGIN * seconds)) > self.long_s:
            lessons = replace(lessons, long_s=long_s)
        if lessons != self.lessons:
            self._logged = None
            self._learn(lessons)

    def note_kill(self, step: int, after_s: float, *, between_steps: bool) -> None:
        between_steps |= self.lessons.killed_between_steps
        kill = {"killed_step": step, "killed_after_s": after_s}
        self._learn(replace(self.lessons, **kill, killed_between_steps=between_steps))

    def log_if_changed(self) -> None:
        given_s = self._context.settings.hang_timeout_s
        limits = (None, given_s) if given_s else (self.short_s, self.long_s)
        if self._logged is None or not all(
            math.isclose(now_s or 0, before_s or 0, rel_tol=_WORTH_LOGGING)
            for now_s, before_s in zip(limits, self._logged, strict=True)
        ):
            self._logged = limits
            self._context.log(HangLimitsSet(*limits, learned=not given_s))

    def _learn(self, lessons: HangLessons) -> None:
        self.lessons = lessons
        self._context.actions.append(RememberHangs(lessons))
