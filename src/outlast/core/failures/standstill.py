"""Weighs the evidence on a job that stands still: does it hang, or is some rank at slow work?"""

from dataclasses import dataclass, field
from typing import Literal

from outlast.core.failures.hang_limits import MARGIN
from outlast.core.nodes import Worker
from outlast.protocol.hangs import DATA_PLACES, Finding, Whereabouts
from outlast.protocol.messages import Heartbeat

# An excuse is a reason to think that it may be at work, and earns the long limit.
Sign = Literal["work", "excuse", "none"]

_WORK_LIMITS = 6  # An endless loop can look like work, so even work ends after so many long limits.


@dataclass(slots=True)
class Standstill:
    step: int
    began_at: float
    excused_at: float
    worked_at: float
    asked: set[Worker] = field(default_factory=set)  # Their agents are examining them.
    culprit: Worker | None = None  # All others wait for it, and its last examination had no sign.
    frozen: Worker | None = None  # The culprit, if its heartbeats have stopped too.

    def note(self, worker: Worker, sign: Sign, now: float) -> None:
        self.culprit = worker if sign == "none" else None
        if sign != "none":
            self.excused_at = now
        if sign == "work":
            self.worked_at = now

    def short_deadline(self, limit_s: float) -> float:
        """Work that has gone on for long may have long gaps too."""
        return self.excused_at + max(limit_s, MARGIN * (self.excused_at - self.began_at))

    def long_deadline(self, limit_s: float) -> float:
        return min(self.worked_at + limit_s, self.began_at + _WORK_LIMITS * limit_s)


def weigh(finding: Finding, heartbeat: Heartbeat, *, silent: bool, chores_expected: bool) -> Sign:
    """``chores_expected`` says that the script may have given this rank a task of its own."""
    seen = heartbeat.whereabouts or Whereabouts()
    if silent:  # It has not left the call that it was in, or that came next.
        seen = Whereabouts(seen.place)
    if finding == "stopped":
        return "none"
    if finding == "working" or (seen.moving and not heartbeat.waiting):
        return "work"
    waits_busily = finding == "computing" and (seen.spinning or heartbeat.gpu_stalled)
    at_rest = finding == "idle" or waits_busily
    in_step = seen.place in ("step", "between steps", *DATA_PLACES)
    return "none" if at_rest and in_step and not chores_expected else "excuse"
