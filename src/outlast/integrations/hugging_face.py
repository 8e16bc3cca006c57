"""The callback for the Hugging Face ``Trainer``."""

import functools
import json
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from outlast.core.catalog import Wish
from outlast.errors import UsageError
from outlast.integrations import run
from outlast.worker.probe import heartbeat

_STATE = "trainer_state.json"
_ADVICE = "Without GPUs, pass use_cpu=True to TrainingArguments."


class HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Makes ``trainer.train()`` resume the run, save at a stop, and move its checkpoints there.

    Pass it in ``Trainer(callbacks=[...])``. For ``trainer.add_callback``, give it the ``trainer``.
    A training that the script has ended early stays ended, unless ``resume_after_early_stop``.
    Outside a run of Outlast's it does nothing.
    """

    def __init__(
        self, trainer: Trainer | None = None, *, resume_after_early_stop: bool = False
    ) -> None:
        if trainer is not None and not isinstance(trainer, Trainer):
            raise UsageError(f"trainer must be a Trainer, and is a {type(trainer).__name__}")
        self._trains_on = resume_after_early_stop
        self._training: _Training | None = None
        if trainer is not None:
            self._adopt(trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """No hook is given the Trainer, and none comes early enough in ``train`` to resume."""
        for frame, _line in traceback.walk_stack(sys._getframe()):
            if isinstance(trainer := frame.f_locals.get("self"), Trainer):
                self._adopt(trainer)
                return

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training is not None:
            self._training.go_last()
        elif run.is_there():
            raise UsageError(
                "HuggingFaceCallback has not met its Trainer, and so could not resume. Pass it in"
                " Trainer(callbacks=[...]), or use"
                " trainer.add_callback(HuggingFaceCallback(trainer))."
            )

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    on_substep_end = on_prediction_step

    def _adopt(self, trainer: Trainer) -> None:
        if not run.is_there():
            return
        train = trainer.train

        @functools.wraps(train)
        def train_in_run(resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
            self._training = _Training(trainer, trains_on=self._trains_on)
            return self._training.train(
                lambda checkpoint: train(checkpoint, *rest, **options), resume_from_checkpoint
            )

        trainer.train = train_in_run


class _Training(TrainerCallback):  # type: ignore[misc]
    """One call of ``train``. It is the last callback, so that all others have had their say."""

    def __init__(self, trainer: Trainer, *, trains_on: bool) -> None:
        self._trainer, args = trainer, trainer.args
        self._trains_on = trains_on
        if args.save_only_model:
            raise UsageError("a run cannot resume without the optimizer: unset save_only_model")
        _retire_jit_checkpoints(trainer)
        self._run = run.Run(args.world_size, _ADVICE, args.output_dir)
        self._run.claim()
        self._saved_step = 0
        self._best: int | None = None
        self._best_place: str | None = None
        self._logged: tuple[int, dict[str, Any]] = 0, {}
        self._stepped = False
        self._finished = False  # Already, when the checkpoint that it resumes from was saved.
        self._save_at_epoch_end = False

    def train(self, train: Callable[[Any], Any], checkpoint: Any) -> Any:
        """The script's own ``checkpoint`` is for a run that has none yet."""
        if entry := self._run.latest():
            checkpoint = self._run.fetch(entry, _STATE)
            self._saved_step, self._best = entry.step, (entry.wish or Wish()).best
            self._finished = not self._trains_on and _stopped_early(checkpoint)
            if self._finished:
                self._run.pass_over(entry.step)
        self._trainer.add_callback(self)
        try:
            result = train(checkpoint)
        finally:
            self._trainer.remove_callback(self)
        self._run.close()
        return result

    def go_last(self) -> None:
        handler = self._trainer.callback_handler  # A new list: the old one is being iterated.
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._saved_step and not state.global_step:
            raise UsageError(
                f"the run is at step {self._saved_step}, and {type(self._trainer).__name__}.train"
                " starts from step 0: it must pass resume_from_checkpoint on to Trainer.train"
            )
        self._saved_step = state.global_step
        self._finished |= state.global_step >= state.max_steps > 0
        if self._finished:  # The Trainer would take one more step before it looked.
            control.should_training_stop = True
            self._trainer.get_batch_samples = lambda *_: ([], None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._stepped:
            self._stepped = True
            self._run.drop_download()  # Only the first step reads the random state.
            self._run.log(state.global_step, {})
        control.should_save |= self._run.should_stop()
        if self._run.is_stopping() and state.global_step < state.max_steps:
            control.should_training_stop = False  # All ranks leave at the agreed step instead.
        if state.epoch.is_integer() or control.should_training_stop or control.should_epoch_stop:
            # A resume would skip what the end of the epoch brings, such as an evaluation.
            self._save_at_epoch_end, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        wanted, self._save_at_epoch_end = control.should_save or self._save_at_epoch_end, False
        control.should_save = wanted and state.global_step > self._saved_step
        if self._finished:
            control.should_log = control.should_evaluate = False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:  # The summary, after which the Trainer loads the best model.
            self._offer_best(args, state)
            return
        step, earlier = self._logged
        self._logged = state.global_step, (earlier if step == state.global_step else {}) | logs
        if state.global_step > self._saved_step:
            self._run.log(*self._logged)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = self._saved_step = state.global_step
        folder = os.path.join(args.output_dir, f"checkpoint-{step}")
        if state.best_global_step == step:
            self._best = step
        if moves := state.best_model_checkpoint == folder:
            state.best_model_checkpoint = None
        if stopping := self._run.is_stopping():  # The script may be ending only because of that.
            _control(state.stateful_callbacks)["should_training_stop"] = False
        if args.should_save and (moves or stopping):
            state.save_to_json(os.path.join(folder, _STATE))
        self._trainer._finish_current_push()  # It may be reading the folder.
        limit = args.save_total_limit
        wish = Wish(limit if limit and limit > 0 else None, self._best)
        self._run.take(step, self._logged[1] if self._logged[0] == step else {}, wish, folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        vars(self._trainer).pop("get_batch_samples", None)
        state.best_model_checkpoint = self._best_place or state.best_model_checkpoint

    def _offer_best(self, args: Any, state: Any) -> None:
        if self._best is None:
            return
        if (entry := self._run.find(self._best)) is None:
            warnings.warn(f"the best checkpoint, of step {self._best}, is gone", stacklevel=1)
            return
        state.best_model_checkpoint = self._best_place = self._run.locate(entry)
        if args.load_best_model_at_end:
            state.best_model_checkpoint = self._run.fetch(entry, _STATE)


def _stopped_early(folder: str) -> bool:
    """Whether a callback had ended training before its last step."""
    with open(os.path.join(folder, _STATE)) as file:
        state = json.load(file)
    control = _control(state.get("stateful_callbacks", {}))
    return bool(control.get("should_training_stop")) and state["global_step"] < state["max_steps"]


def _control(stateful_callbacks: dict[str, Any]) -> Any:
    """The flags of ``TrainerControl``, as they are saved."""
    return stateful_callbacks.get("TrainerControl", {}).get("args", {})


def _retire_jit_checkpoints(trainer: Trainer) -> None:
    """``enable_jit_checkpoint`` has each rank save and leave at a moment of its own."""
    for callback in list(trainer.callback_handler.callbacks):
        if manager := getattr(callback, "jit_manager", None):
            trainer.remove_callback(callback)
            signal.signal(signal.SIGTERM, manager._original_sigterm_handler)
