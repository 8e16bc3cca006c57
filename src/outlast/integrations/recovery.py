"""Lets a framework's training lose at most one step when a worker fails."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from outlast.integrations.run import RunClient


@dataclass(frozen=True, slots=True)
class Restored:
    step: int
    shared: Any  # What ``build`` returned, with its tensors on the CPU.
    ranks: list[dict[str, Any]]  # By old rank: what each gave to ``before_update`` in that step.


class Recovery:
    """Serves one training in which every rank holds the whole model and optimizer, as under DDP.

    When a worker fails, a survivor's last commit is copied into its agent's memory, and all workers
    restart. The same copy is also made now and then, in case no worker survives. Every rank makes
    the same calls in the same order.
    """

    def __init__(self, run: RunClient) -> None:
        """The default process group must exist, unless there is one worker."""
        raise NotImplementedError

    def restore(self) -> Restored | None:
        """The snapshot in memory, if this training has one newer than its latest checkpoint."""
        raise NotImplementedError

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around the training. An exception leaves it only once the last commit is safe."""
        raise NotImplementedError
        yield

    def before_update(self, own: dict[str, Any]) -> None:
        """Call it after the backward pass, before anything changes the weights or the optimizer.

        ``own`` is what only this rank knows of the state at the end of this step, such as its
        random state. It is all-gathered, so a survivor holds a dead rank's too. Each value is
        pickled, and is sent only if it has changed. From here to ``commit`` nothing can be saved.
        """
        raise NotImplementedError

    def commit(self, step: int, build: Callable[[], Any]) -> None:
        """The update is done. Until the next ``before_update``, ``build`` may be called.

        It returns the replicated state of ``step`` as any picklable tree with tensors. It may run
        on another thread, in the middle of the next step or of an evaluation, so it must use no
        collective. It may read the live weights and the optimizer's tensors. Whatever else changes
        before the next update must have been copied by now.

        A step may be committed again, after another ``before_update``, say once it is evaluated.
        """
        raise NotImplementedError


def random_state() -> dict[str, Any]:
    """Python's, NumPy's and torch's generators, and the current GPU's, as keys for ``own``."""
    raise NotImplementedError


def set_random_state(saved: dict[str, Any]) -> None:
    """Takes a dict that holds the keys of ``random_state``, and ignores its other keys."""
    raise NotImplementedError
