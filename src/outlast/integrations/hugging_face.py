"""The callback for the Hugging Face ``Trainer``."""

import functools
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.integrations import run, settings
from outlast.integrations.recipes import Role, Setting, SettingsByName, TrainingRecipe
from outlast.integrations.schedule import SaveSchedule
from outlast.protocol.entries import RetentionHint
from outlast.protocol.values import Cadence
from outlast.system.requirements import require_supported
from outlast.worker.heartbeat import heartbeat

_STATE = "trainer_state.json"
_ADVICE = "Without GPUs, pass use_cpu=True to TrainingArguments."
_NO_WEIGHTS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args).*|.*\.(json|txt|md)"
)
# The TrainingArguments that shape the result. The schedule is a function, which is not saved.
_ARGUMENTS = {
    Role.RESTORED: "learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon",
    Role.APPLIED: (
        "per_device_train_batch_size gradient_accumulation_steps lr_scheduler_type"
        " lr_scheduler_kwargs warmup_steps warmup_ratio max_grad_norm label_smoothing_factor"
        " neftune_noise_alpha bf16 fp16 seed data_seed dataloader_drop_last group_by_length"
        " train_sampling_strategy"
    ),
    Role.LENGTH: "max_steps num_train_epochs",
}


class HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Makes ``trainer.train()`` resume the run, save at a stop, and move its checkpoints there.

    Pass it in ``Trainer(callbacks=[...])``. For ``trainer.add_callback``, give it the ``trainer``.
    A training that the script has ended early stays ended, unless ``resume_after_early_stop``.
    Outside an Outlast run it does nothing.
    """

    def __init__(
        self, trainer: Trainer | None = None, *, resume_after_early_stop: bool = False
    ) -> None:
        if trainer is not None and not isinstance(trainer, Trainer):
            raise UsageError(f"trainer must be a Trainer, and is a {type(trainer).__name__}")
        self._resume_after_early_stop = resume_after_early_stop
        self._training: _Training | None = None
        if trainer is not None:
            self._attach(trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Finds the Trainer on the stack, to wrap its ``train``.

        No hook is given the Trainer, and none is called early enough in ``train`` to resume.
        """
        for frame, _line in traceback.walk_stack(sys._getframe()):
            if isinstance(trainer := frame.f_locals.get("self"), Trainer):
                self._attach(trainer)
                return

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training is not None:
            self._training.move_to_end()
        elif run.is_attached():
            raise UsageError(
                "HuggingFaceCallback has no access to its Trainer, so it cannot resume. Pass it in"
                " Trainer(callbacks=[...]), or use"
                " trainer.add_callback(HuggingFaceCallback(trainer))."
            )

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        heartbeat()

    on_substep_end = on_prediction_step

    def _attach(self, trainer: Trainer) -> None:
        if not run.is_attached():
            return
        require_supported("HuggingFaceCallback", "torch", "transformers", "accelerate")
        train = trainer.train

        @functools.wraps(train)
        def train_in_run(resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
            self._training = _Training(
                trainer, resume_after_early_stop=self._resume_after_early_stop
            )
            return self._training.train(
                lambda checkpoint: train(checkpoint, *rest, **options), resume_from_checkpoint
            )

        trainer.train = train_in_run


class _Training(TrainerCallback):  # type: ignore[misc]
    """One call of ``train``. It runs as the last callback, so it sees what the others decided."""

    def __init__(self, trainer: Trainer, *, resume_after_early_stop: bool) -> None:
        self._trainer, args = trainer, trainer.args
        self._resume_after_early_stop = resume_after_early_stop
        if args.save_only_model:
            raise UsageError("a run cannot resume without the optimizer: unset save_only_model")
        _disable_jit_checkpoints(trainer)
        _allow_loading_to_numbered_cpus()
        self._run = run.RunClient(args.world_size, _ADVICE, args.output_dir)
        self._run.mark_trained()
        self._recipe = TrainingRecipe(self._run)
        self._schedule = SaveSchedule(self._run, Cadence(), 0)
        self._saved_step = 0
        self._best_step: int | None = None
        self._logged: tuple[int, dict[str, Any]] = 0, {}
        self._stepped = False
        self._finished = False  # The checkpoint that it resumes from was of a finished training.
        self._was_at_last_step = False  # That checkpoint was of its own launch's last step.
        self._save_at_epoch_end = False

    def train(self, train: Callable[[Any], Any], checkpoint: Any) -> Any:
        """The script's own ``checkpoint`` is used only if the run has none yet."""
        if entry := self._run.latest():
            checkpoint = self._run.fetch(entry, _STATE)
            self._saved_step, self._best_step = entry.step, (entry.wish or RetentionHint()).best
            self._recipe.resume(checkpoint, self._run.locate(entry))
            self._was_at_last_step, stopped_early = _how_it_ended(checkpoint)
            self._finished = stopped_early and not self._resume_after_early_stop
        trainer = self._trainer
        self._recipe.add(
            _settings_of(trainer) | settings.of_data(self._run, [trainer.train_dataset])
        )
        trainer.add_callback(self)
        load_best = trainer._load_best_model
        trainer._load_best_model = lambda: self._load_best(load_best)
        try:
            result = train(checkpoint)
        finally:
            trainer.remove_callback(self)
            trainer._load_best_model = load_best
        self._run.close()
        return result

    def move_to_end(self) -> None:
        handler = self._trainer.callback_handler  # A new list: the old one is being iterated.
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._saved_step and not state.global_step:
            raise UsageError(
                f"the run is at step {self._saved_step}, and {type(self._trainer).__name__}.train"
                " starts from step 0: it must pass resume_from_checkpoint on to Trainer.train"
            )
        step = self._saved_step = state.global_step
        self._schedule = SaveSchedule(self._run, self._run.checkpoint_every or Cadence(), step)
        stopped_early = self._finished
        self._finished |= step >= state.max_steps > 0
        # With a length in epochs, more data raises max_steps. That does not count as a request to
        # train on.
        was_finished = self._was_at_last_step and not self._recipe.length_changed
        self._recipe.check_changes(
            finished=self._finished or was_finished, overshot=step > state.max_steps
        )
        if stopped_early:
            self._run.explain_early_stop(step)
        self._set_best_path(state)
        if self._finished:  # The Trainer would make one more step before it checked the flag.
            control.should_training_stop = True
            self._trainer.get_batch_samples = lambda *_: ([], None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._stepped:
            self._stepped = True
            # The Trainer reads the random state from it as late as the first step.
            self._run.drop_download()
            self._run.log(state.global_step, {})
        control.should_save |= self._run.should_stop() or self._schedule.is_due(state.global_step)
        if self._run.is_stopping() and state.global_step < state.max_steps:
            control.should_training_stop = False  # All ranks leave at the agreed step instead.
        if state.epoch.is_integer() or control.should_training_stop or control.should_epoch_stop:
            # Save at the epoch's end instead. A resume from here would skip it, and its evaluation.
            self._save_at_epoch_end, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        wanted, self._save_at_epoch_end = control.should_save or self._save_at_epoch_end, False
        control.should_save = wanted and state.global_step > self._saved_step
        if self._finished:
            control.should_log = control.should_evaluate = False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:  # The summary.
            return
        step, earlier = self._logged
        self._logged = state.global_step, (earlier if step == state.global_step else {}) | logs
        if state.global_step > self._saved_step:
            self._run.log(*self._logged)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = self._saved_step = state.global_step
        folder = os.path.join(args.output_dir, f"checkpoint-{step}")
        if state.best_global_step == step:
            self._best_step = step
        if in_run := self._best_step is not None:  # The run's folder may move, so none is stored.
            state.best_model_checkpoint = None
        # The script may have set this flag only because of the stop signal. A resume must not take
        # it for an early stop.
        if stopping := self._run.is_stopping():
            _control(state.stateful_callbacks)["should_training_stop"] = False
        if args.should_save and (in_run or stopping) and os.path.isdir(folder):
            state.save_to_json(os.path.join(folder, _STATE))
        self._trainer._finish_current_push()  # It may be reading the folder.
        limit = args.save_total_limit
        retention = RetentionHint(limit if limit and limit > 0 else None, self._best_step)
        metrics = self._logged[1] if self._logged[0] == step else {}
        self._recipe.write(folder)
        self._run.upload(
            step, metrics, retention, folder, functools.partial(_require_complete, folder)
        )
        self._schedule.note_save(step)
        self._set_best_path(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        vars(self._trainer).pop("get_batch_samples", None)
        if self._best_step is not None:
            entry = self._run.find(self._best_step)
            state.best_model_checkpoint = entry and self._run.locate(entry)

    def _set_best_path(self, state: Any) -> None:
        """Sets the best's path, without which the Trainer skips it. It may still be uploading."""
        if self._best_step is not None:
            state.best_model_checkpoint = self._run.destination(self._best_step)

    def _load_best(self, load: Callable[[], None]) -> None:
        """Loads the run's best checkpoint, or else the one that the script's own names."""
        if self._best_step is not None:
            try:
                if (entry := self._run.find(self._best_step)) is None:
                    raise CheckpointError("the run does not have it any more")
                self._run.check(entry)
                self._trainer.state.best_model_checkpoint = self._run.fetch(entry, _STATE)
            except Unreadable:
                raise
            except CheckpointError as error:
                raise UsageError(
                    "load_best_model_at_end cannot load the best checkpoint, of step"
                    f" {self._best_step}: {error}. Restore it and launch again, or unset"
                    " load_best_model_at_end to end with the last weights."
                ) from None
        load()


def _settings_of(trainer: Trainer) -> SettingsByName:
    found = settings.of_configurations(trainer.model) | settings.of_parameters(trainer.model)
    found |= settings.of_attributes(trainer.args, _ARGUMENTS)
    if trainer.optimizer is not None:  # The script's own, which the arguments do not describe.
        return found | settings.of_optimizers([trainer.optimizer], [])
    optimizer = settings.plain(trainer.args.optim).removesuffix("_fused")
    return found | {"optim": Setting(optimizer, Role.STRUCTURAL)}


def _require_complete(folder: str, names: set[str]) -> None:
    if _STATE not in names or all(map(_NO_WEIGHTS.fullmatch, names)):
        lacking = "weights" if _STATE in names else _STATE
        raise UsageError(
            f"the Trainer has saved no {lacking} in {folder}, so the run could not resume from it"
        )


def _how_it_ended(folder: str) -> tuple[bool, bool]:
    """Whether training had reached its last step, and whether a callback had ended it before."""
    with open(os.path.join(folder, _STATE)) as file:
        state = json.load(file)
    at_end = state["global_step"] >= state["max_steps"]
    control = _control(state.get("stateful_callbacks", {}))
    return at_end, bool(control.get("should_training_stop")) and not at_end


def _control(stateful_callbacks: dict[str, Any]) -> Any:
    """The flags of ``TrainerControl``, as they are saved."""
    return stateful_callbacks.get("TrainerControl", {}).get("args", {})


def _disable_jit_checkpoints(trainer: Trainer) -> None:
    """Turns off ``enable_jit_checkpoint``, under which ranks save and exit at different steps."""
    for callback in list(trainer.callback_handler.callbacks):
        if manager := getattr(callback, "jit_manager", None):
            trainer.remove_callback(callback)
            signal.signal(signal.SIGTERM, manager._original_sigterm_handler)


@functools.cache
def _allow_loading_to_numbered_cpus() -> None:
    """On several CPU workers, transformers 4 loads the optimizer to ``cpu:0``, unknown to torch."""
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
    )
