"""The options of a stop, its result, and its timer."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from outlast.verification.checks.inspection import Progress
from outlast.verification.verdict import Verification

POLL_S = 0.1
_REPORT_EVERY_S = 10.0


class StopOutcome(IntEnum):
    STOPPED = 0
    NOT_RUNNING = 3
    EXITED_EARLY = 4
    WRONG_WORKERS = 5
    TIMED_OUT = 6
    NO_NEW_CHECKPOINT = 7
    DAMAGED = 8
    SURVIVORS = 9


@dataclass(frozen=True, kw_only=True)
class StopResult:
    """What ``outlast.stop`` returns. It is true if ``exit_code`` is 0.

    ``outcome`` is the exit code's name, in lower case. ``checkpoint`` is a path that has been
    verified and holds the stopped job's work; None means that nothing was proven.
    """

    exit_code: int
    outcome: str
    message: str
    checkpoint: str | None = None
    step: int | None = None
    verification: Verification | None = None
    signalled: tuple[int, ...] = ()  # Pids. Outlast's own runs signal their workers themselves.
    killed: bool = False
    survivors: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return self.exit_code == 0


def result(
    outcome: StopOutcome, message: str, verification: Verification | None = None
) -> StopResult:
    proven = verification if verification and outcome is StopOutcome.STOPPED else None
    return StopResult(
        exit_code=int(outcome),
        outcome=outcome.name.lower(),
        message=message,
        checkpoint=proven.path if proven else None,
        step=proven.step if proven else None,
        verification=verification,
    )


@dataclass(frozen=True, kw_only=True)
class StopOptions:
    signal: str
    workers: int | None
    match: re.Pattern[str] | None
    discovery_timeout_s: float
    timeout_s: float
    kill_after_s: float | None
    checkpoint_dir: str | None
    no_checkpoint: bool
    say: Callable[[str], None]
    verify: Callable[[Callable[[Progress | None], Verification]], Verification]  # Shows progress.


class WaitTimer:
    """Times a wait, and reports on it. ``--kill-after`` takes the place of ``--timeout``."""

    def __init__(self, options: StopOptions) -> None:
        self._say = options.say
        self._began = self._reported_at = time.monotonic()
        self._reported = ""
        self.limit_s = options.timeout_s if options.kill_after_s is None else options.kill_after_s

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def expired(self) -> bool:
        return self.elapsed_s >= self.limit_s

    def report(self, state: str) -> None:
        """Reports the state: within a second of a change, and now and then if it stays the same."""
        now = time.monotonic()
        if now - self._reported_at >= (_REPORT_EVERY_S if state == self._reported else 1):
            self._reported, self._reported_at = state, now
            self._say(f"waiting ({self.elapsed_s:.0f} s of {self.limit_s:g}): {state}")
