"""Enters the epoch of a resume again, and does what was left to do after its last step.

That happens in the Trainer's first call for batches, the first place where its loop has begun.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer

from outlast.integrations.hugging_face import loader, private, progress
from outlast.integrations.hugging_face.progress import Stage
from outlast.integrations.hugging_face.snapshots import Commits
from outlast.integrations.hugging_face.start import Start


class Resumption:
    def __init__(
        self,
        trainer: Trainer,
        start: Start,
        commits: Commits,
        stack: contextlib.ExitStack,
        *,
        finished: bool,
    ) -> None:
        """``finished`` says that no step is left."""
        self._trainer, self._start, self._commits, self._stack = trainer, start, commits, stack
        self._finished = finished
        self.is_pending = start.folder is not None or finished
        self.batches: Iterator[Any] | None = None  # The rest of the epoch.
        self._control_at_epoch_end: dict[str, bool] | None = None  # If the epoch had no rest.

    def epoch_had_ended(self) -> bool:
        """An epoch that ended only because the training did goes on, if the training does."""
        saved = self._commits.progress
        if self._start.progress is None:
            return self._finished
        cut_short = saved.control.get("should_training_stop") and not saved.had_last_step
        return saved.stage is Stage.EPOCH_ENDED and (self._finished or not cut_short)

    def run(self, end_step: Callable[[], Any]) -> bool:
        """Returns whether the epoch goes on. ``end_step`` calls the callbacks' ``on_step_end``."""
        trainer, start, saved = self._trainer, self._start, self._commits.progress
        had_ended, self.is_pending = self.epoch_had_ended(), False
        if start.progress is not None:
            self._restore()
        trainer.control.should_training_stop = self._finished
        if had_ended:
            saved.stage = Stage.EPOCH_ENDED
        elif start.progress is not None:
            if saved.stage is Stage.UPDATED:
                end_step()
            saved.stage = Stage.STEP_ENDED
            loop = private.loop_variables(trainer)
            arguments = [loop[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval")]
            loss = private.running_loss(trainer)
            trainer._maybe_log_save_evaluate(loss, None, *arguments, loop["start_time"])
        if had_ended or saved.ends_epoch(trainer.control):
            self._control_at_epoch_end = dict(vars(trainer.control))
            trainer.control.should_epoch_stop = True
            self._stack.enter_context(private.no_warning_of_empty_epoch())
            return False
        resume = getattr(type(trainer), "get_resumed_dataloader", Trainer)
        skips = not (trainer.args.ignore_data_skip or private.is_custom(resume))
        if start.progress and saved.steps_in_epoch and skips:
            place = saved.epoch, saved.steps_in_epoch, trainer.args.gradient_accumulation_steps
            self.batches = self._commits.loader.reopen(*place)
        return True

    def end_epoch(self, control: Any) -> bool:
        """Returns whether the callbacks have had this epoch's end in an earlier launch.

        The Trainer takes an epoch with no batch for the end of the data, which this undoes.
        """
        resumed, self._control_at_epoch_end, self.batches = self._control_at_epoch_end, None, None
        vars(control).update(resumed or {})
        return resumed is not None and self._commits.progress.stage is Stage.EPOCH_ENDED

    def _restore(self) -> None:
        trainer, start, saved = self._trainer, self._start, self._commits.progress
        assert start.folder is not None
        if saved.epoch or self.epoch_had_ended() or saved.had_last_step:
            loader.start_persistent_processes(trainer.callback_handler.train_dataloader)
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for key in saved.eval_loaders if trainer.eval_dataset is not None else ():
            if key in named or not named:
                evaluated = trainer.get_eval_dataloader(key if named else None)
                loader.start_persistent_processes(evaluated)
        type(trainer)._load_rng_state(trainer, start.folder)  # For devices other than CUDA's.
        self._commits.restore_own(start.first, start.own)
        progress.restore_gradients(start.folder, trainer)
        saved.restore(trainer)
