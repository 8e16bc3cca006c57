"""Keeps a loop's last whole state for a failure or a stop, and saves it as a checkpoint."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

from outlast.core.checkpointing.retention import DEFAULT_KEEP
from outlast.errors import CheckpointError
from outlast.integrations.accelerate.evaluation_stop import EvaluationStop, HeldCommit
from outlast.integrations.accelerate.prepared import Prepared
from outlast.integrations.accelerate.resume import rank_file
from outlast.integrations.accelerate.turns import Record
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.protocol.entries import RetentionHint
from outlast.worker.pytorch import gpu
from outlast.worker.state.mutations import MutationDetector

_CHANGED = "the script has changed its weights since the update"
Check = Callable[[], str | None]  # Compares the script's large values, and names one that changed.


class Commits:
    """All ranks make the same calls."""

    def __init__(self, run: RunClient, prepared: Prepared, recipe: TrainingRecipe) -> None:
        self._run, self._prepared, self._recipe = run, prepared, recipe
        self.recovery = Recovery(run)
        if prepared.shards:
            self.recovery.use(prepared.shards)
        self._has_snapshots = prepared.is_replicated or prepared.shards is not None
        # A sharded ``save_state`` needs the process group, which an evaluation may be using.
        self._stop = EvaluationStop(run) if prepared.is_replicated else None
        self._recipe_text = ""
        self._exchanges = 0  # It tells the commits apart, alike on all ranks.
        self.own: Record = {}  # The record that was shared last.
        self._is_open = True  # The weights may change.
        self._has_updated = False

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Around the training."""
        self._recipe_text = self._recipe.text()
        with self.recovery.guard(), self._stop.watching() if self._stop else nullcontext():
            yield

    def before_update(self, own: Record | None) -> None:
        """``own`` is the record for the commit that follows the update, if it is known by now."""
        self.own, self._exchanges = own or self.own, self._exchanges + 1
        if self._has_snapshots and (own or not self._is_open):
            # Ranks that wait in this exchange can still vote for the last commit.
            self.recovery.before_update(self.own)
            if self._stop:
                self._stop.hold(None)
        self._is_open = self._has_updated = True

    def share(self, own: Record) -> None:
        """Gives all ranks this one's record for the next commit."""
        self.own, self._exchanges = own, self._exchanges + 1
        if self._has_snapshots:
            self.recovery.amend(own)

    def pass_over(self) -> None:
        """In place of ``commit``, on a rank whose record has turned out to be wrong."""
        self._is_open = False
        self.recovery.withdraw()

    def commit(self, step: int, check: Check, metrics: Record, *, is_last: bool) -> None:
        """Of the record that was shared last, unless a rank has found that it would not do."""
        if not self._has_snapshots:
            return
        if any(self.recovery.shared("problem")):
            if self._is_open:  # No commit follows this update, so a rescue need not wait.
                self.recovery.withdraw()
            return
        build, tensors = self._prepared.commit()
        weights = MutationDetector(tensors, [], [], aliases=False)

        def problem() -> str | None:
            """Only a side stream may wait for the GPU, and so see a write through ``.data``."""
            return _CHANGED if weights.changed(wait_for_gpu=True) else check()

        def checked_build() -> dict[str, Any]:
            if found := problem():
                raise CheckpointError(found)
            return build() | {"recipe": self._recipe_text}

        # ``Recovery`` watches the weights of the optimizers that it has seen step.
        unwatched = self._prepared.untrained(tensors) if self._has_updated else tensors
        self.recovery.commit(step, checked_build, watched=unwatched, is_last=is_last)
        self._is_open = False
        if self._stop:
            ready, own, metrics = gpu.mark(tensors[:1]), self.own, dict(metrics)

            def is_valid() -> bool:
                with gpu.side_stream(ready, "snapshot"):
                    return problem() is None

            def save_state(folder: str) -> None:
                with gpu.side_stream(ready, "snapshot"):
                    self._prepared.save(folder, build())
                    if weights.changed(wait_for_gpu=True):
                        raise CheckpointError(_CHANGED)

            save = functools.partial(self._write, step, own, metrics, save_state)
            self._stop.hold(HeldCommit(self._exchanges, is_valid, save))

    def save(self, step: int, own: Record, check: Check, metrics: Record) -> str | None:
        """Returns why it has not saved. At a stop, it raises ``Stop`` if it has."""
        with self._stop.paused() if self._stop else nullcontext():
            problems = self._run.gather(own["problem"] or check())
            if not any(problems):
                self._write(step, own, metrics, self._prepared.save)
        return next(filter(None, problems), None)

    def _write(
        self, step: int, own: Record, metrics: Record, save_state: Callable[[str], None]
    ) -> None:
        def write(folder: str) -> None:
            torch.save(own, rank_file(folder, self._run.rank))
            self._recipe.write(folder)
            save_state(folder)

        self._run.save(step, metrics, RetentionHint(DEFAULT_KEEP), write)
