"""How long a request may take, and for how long one that fails is tried again.

obstore's own retries serve only for the parts of an upload. They keep the first signature, and
leave out conflicts, and conditional writes and ends of uploads whose connection breaks.
"""

import contextlib
import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from outlast.errors import describe
from outlast.storage.base import PATIENCE_S, Unavailable

T = TypeVar("T")
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
_QUIET_S = 5.0  # A shorter wait is not worth a line.
_ANNOUNCE_EVERY_S = 60.0
_random = random.SystemRandom()  # A script seeds the global one, and alike on all ranks.
_announced_at = -math.inf


@dataclass(frozen=True, slots=True)
class Limits:
    silence_s: float  # One try ends when nothing has come for this long.
    patience_s: float  # No try begins later than this after the first.
    announces: bool = True


PATIENT = Limits(silence_s=30.0, patience_s=PATIENCE_S)


def persist(attempt: Callable[[], T], limits: Limits) -> T:
    """Calls ``attempt`` again while it raises ``Unavailable``."""
    began, pause_s = time.monotonic(), _FIRST_PAUSE_S
    failed = False
    while True:
        try:
            return attempt()
        except Unavailable as error:
            now = time.monotonic()
            if not failed:  # The first try may have been an upload that went well for long.
                began, failed = max(began, now - limits.silence_s), True
            if (left_s := began + limits.patience_s - now) <= 0:
                raise
            if limits.announces and now - began >= _QUIET_S:
                _announce(f"{describe(error)}; trying again for up to {left_s:.0f} s", now)
        time.sleep(min(pause_s * _random.uniform(0.5, 1), left_s))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _announce(text: str, now: float) -> None:
    global _announced_at
    if now - _announced_at >= _ANNOUNCE_EVERY_S:
        _announced_at = now
        with contextlib.suppress(OSError):
            os.write(2, f"outlast: WARNING: {text}\n".encode(errors="backslashreplace"))


class UploadPace:
    """How long one part of an upload may take.

    The client cannot tell a slow upload from a stalled one, since its read timeout runs while it
    sends. So the limit starts short, which gets over a stall soon, and follows the link's speed.
    """

    _FACTOR = 4

    def __init__(self) -> None:
        self.timeout_s = self._shortest_s = PATIENT.silence_s

    def on_timeout(self, timeout_s: float) -> None:
        """``timeout_s`` is the limit that the upload began with. Several may fail together."""
        longest_s = self._shortest_s * self._FACTOR**2
        self.timeout_s = max(self.timeout_s, min(timeout_s * self._FACTOR, longest_s))

    def on_success(self, timeout_s: float, part_s: float) -> None:
        if part_s < timeout_s / self._FACTOR**2:
            self.timeout_s = max(timeout_s / self._FACTOR, self._shortest_s)
