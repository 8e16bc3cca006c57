"""The evidence that tells a hang from slow work, and what a run has learned about the two."""

from typing import Literal

from outlast.protocol.values import Value

Place = Literal[
    "step",
    "between steps",
    "barrier",
    "compiler",
    "data",  # It loads samples itself.
    "loader",  # It waits for its loader's processes.
    "evaluation",
    "save",
]
DATA_PLACES: tuple[Place, ...] = ("data", "loader")

# What the kernel shows of a worker and its descendants over a few seconds.
Finding = Literal[
    "stopped",  # As by SIGSTOP.
    "idle",  # It sleeps, or waits for a lock.
    "blocked",  # It waits for a file, a socket or a process.
    "computing",  # It uses a CPU, which a busy wait does too.
    "working",  # Data moves, or a descendant uses a CPU.
]


class Whereabouts(Value):
    """What a worker's stack shows while it makes no progress."""

    place: Place = "step"
    moving: bool = False  # It has been at many instructions, and has not come to rest.
    spinning: bool = False  # It goes round a ``while`` loop that does next to nothing.


class HangLessons(Value):
    """They are journaled: a field may be added with a default, but never renamed."""

    short_s: float = 0  # The least that each limit must be, after pauses that were no hangs.
    long_s: float = 0
    killed_step: int | None = None  # Where the last kill was, and how long it was waited for.
    killed_after_s: float = 0
    killed_between_steps: bool = False
