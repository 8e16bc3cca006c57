"""``Guard``."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from outlast.errors import UsageError
from outlast.protocol.values import GuardFields


@dataclass(frozen=True, slots=True)
class Guard:
    """What a bad step gets. These defaults apply when no guard is given.

    A step whose gradients are not finite is made again. If they stay so, ``nonfinite`` says whether
    to ``"skip"`` its batch or to ``"stop"`` the run, and ``"ignore"`` does not look. With
    ``spike``, a step is redone and skipped if its gradient norm is that many standard deviations
    above the recent ones. Up to ``skip_samples`` samples that cannot be loaded are left out.
    """

    nonfinite: Literal["skip", "stop", "ignore"] = "skip"
    spike: float | None = None
    skip_samples: int = 0

    def __post_init__(self) -> None:
        spike, samples = self.spike, self.skip_samples
        if self.nonfinite not in ("skip", "stop", "ignore"):
            raise UsageError(
                f'nonfinite must be "skip", "stop" or "ignore", and is {self.nonfinite!r}'
            )
        is_number = isinstance(spike, int | float) and not isinstance(spike, bool)
        if spike is not None and not (is_number and 0 < spike < math.inf):
            raise UsageError(
                f"spike must be a positive number of standard deviations, and is {spike!r}"
            )
        if not isinstance(samples, int) or isinstance(samples, bool) or samples < 0:
            raise UsageError(f"skip_samples must be a whole number from 0 up, and is {samples!r}")


def checked(guard: object) -> Guard:
    """The ``guard=`` argument of ``@elastic`` or of a callback."""
    if guard is not None and not isinstance(guard, Guard):
        raise UsageError(f"guard must be an outlast.Guard, and is {guard!r}")
    return guard or Guard()


def overridden(guard: Guard, fields: GuardFields) -> Guard:
    """With what ``--guard`` says in place of the script's own."""
    changes: dict[str, Any] = dict(fields)
    return replace(guard, **changes)
