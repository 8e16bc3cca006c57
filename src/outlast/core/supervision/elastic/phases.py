"""The phases of an elastic job's workers. Each carries what is true only while it lasts.

::

    Regrouping --> Training --> Quiescing (by agreement) ---+--> Regrouping
                       |            |                       |
                       +------------+--> Interrupted -------+

``Restarting`` and ``Released`` are final, except that a job that is ending does not restart.
"""

from dataclasses import dataclass

from outlast.core.clock import Deadline
from outlast.core.supervision.generation import Generation


@dataclass(slots=True)
class Regrouping:
    """No worker trains. The state is saved if need be, and then a new generation is formed."""

    below_minimum: bool = False  # Too few workers are left, and no more are on their way.


@dataclass(slots=True)
class Training:
    """The generation is whole. Its members may have returned from the function, but none broke."""

    generation: Generation
    admit: Deadline  # For the rest of the newcomers, once the first is ready.
    newcomers: int = 0


@dataclass(slots=True)
class Quiescing:
    """The members are leaving at a step that they agreed on, and the first has left."""


@dataclass(slots=True)
class Interrupted:
    """The process group is broken, and the members that still train have been told to leave it."""

    come_back: Deadline
    answers: Deadline  # To ``HandOver``, once the late ones have been ``asked``.
    asked: bool = False


@dataclass(slots=True)
class Restarting:
    """These processes cannot form another group, so all will be replaced."""

    culprit: Deadline


@dataclass(slots=True)
class Released:
    """The workers have been told to leave the ``@elastic`` function for good."""


GroupPhase = Regrouping | Training | Quiescing | Interrupted | Restarting | Released


def is_stepping(phase: GroupPhase) -> bool:
    """Whether the generation is whole, and every member of it has made a step."""
    return isinstance(phase, Training) and not phase.generation.before_first_step


def is_below_minimum(phase: GroupPhase) -> bool:
    return isinstance(phase, Regrouping) and phase.below_minimum
