"""What automatic and manual optimization have in common under a guard."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from outlast.integrations import patching
from outlast.integrations.ddp_state import DDPState
from outlast.integrations.guarding import BaseGuard
from outlast.integrations.lightning import hooks
from outlast.integrations.lightning.bad_steps.marks import Marks
from outlast.integrations.lightning.commits import Commits
from outlast.integrations.lightning.position import LoopPosition

Method = Callable[..., Any]


class Parts(NamedTuple):
    trainer: Any
    patches: hooks.Patches
    position: LoopPosition
    ddp: DDPState
    commits: Commits


class BadSteps(ABC):
    guard: BaseGuard

    def __init__(self, parts: Parts) -> None:
        self._parts, self._trainer = parts, parts.trainer
        trainer, strategy = parts.trainer, parts.trainer.strategy
        self._engine: Any = strategy.model if hooks.is_a(strategy, "DeepSpeedStrategy") else None
        self._scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
        self._marks = Marks(trainer)
        self._has_validated = False  # Since the mark, which would take its results back too.
        self._is_fetching = False
        self._rest_of_batch = contextlib.ExitStack()
        parts.patches.wrap(trainer.precision_plugin, "convert_input", self._convert_input)

    def train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> bool:
        """Returns whether a checkpoint is due."""
        self._is_fetching = True
        try:
            with self._rest_of_batch:
                advance(fetcher)
        finally:
            self._is_fetching = False
        return self._end_batch()

    def note_validation(self) -> None:
        self._has_validated = True

    def weights(self) -> list[torch.Tensor]:
        """The frozen ones too, since a script may freeze and thaw them at any time."""
        found = self._trainer.lightning_module.parameters()
        return [getattr(each, "ds_tensor", each).detach() for each in found]

    def mark(self) -> None:
        self._marks.mark()
        self._has_validated = False

    @abstractmethod
    def _admit(self, batch: Any) -> Any:
        """The loader has given this batch. Returns the one to go on with."""

    @abstractmethod
    def _end_batch(self) -> bool:
        """Its hooks have run. Returns whether a checkpoint is due."""

    def _convert_input(self, convert: Method, batch: Any) -> Any:
        """It is the first thing that Lightning does with a batch."""
        if self._is_fetching:
            self._is_fetching = False
            self.guard.follow(self._parts.position.watch)
            batch = self._admit(batch)
        return convert(batch)

    def _take_back_logs(self) -> None:
        if not self._has_validated:
            self._marks.rewind()

    def _hide_batch(self) -> None:
        """The script's hooks may need outputs that a skipped batch lacks, or sum up its NaN."""
        trainer, enter = self._trainer, self._rest_of_batch.enter_context
        for owner in (trainer.lightning_module, *trainer.callbacks):
            if hooks.is_active(owner, "on_train_batch_end"):
                enter(patching.replaced(owner, "on_train_batch_end", _do_nothing))
        # It would log the last step's values once more.
        enter(
            patching.replaced(trainer._logger_connector, "update_train_step_metrics", _do_nothing)
        )


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
