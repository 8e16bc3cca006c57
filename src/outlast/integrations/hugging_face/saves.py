"""What follows a step or an epoch: the Trainer's log, evaluation and save, and the run's saves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from outlast.integrations import patching
from outlast.integrations.hugging_face import private, progress, search
from outlast.integrations.hugging_face.checkpoints import Checkpoints
from outlast.integrations.hugging_face.progress import Progress, Stage
from outlast.integrations.hugging_face.snapshots import Commits
from outlast.integrations.run import RunClient
from outlast.integrations.schedule import SaveSchedule
from outlast.protocol.values import Cadence
from outlast.worker.state.mutations import MutationDetector

Method = Callable[..., Any]


class _EvaluationInterrupted(BaseException):
    pass


class Saves:
    """Its public methods that take a method are wrappers of the Trainer's."""

    def __init__(
        self,
        trainer: Trainer,
        run: RunClient,
        checkpoints: Checkpoints,
        commits: Commits,
        *,
        is_due: bool,
        finished: bool,
    ) -> None:
        self._trainer, self._run, self._checkpoints = trainer, run, checkpoints
        self._commits, self._progress = commits, commits.progress
        self._write: Method = trainer._save_checkpoint
        cadence = run.checkpoint_every or Cadence()
        self._schedule = SaveSchedule(run, cadence, checkpoints.saved_step)
        self._first_step: int = trainer.state.global_step
        self._logged: tuple[int, dict[str, Any]] = 0, {}
        self._is_due = is_due
        self._stopping = False  # All ranks have agreed to stop here.
        self._evaluated_since_save = False
        self._evaluated_weights: MutationDetector | None = None  # Set during an evaluation.
        self._ended_by_evaluation = finished

    def end_step(self, control: Any, *, is_due: bool) -> None:
        state = self._trainer.state
        self._stopping = self._run.should_stop()
        self._is_due |= self._schedule.is_due(state.global_step) or is_due
        if self._run.is_stopping() and state.global_step < state.max_steps:
            control.should_training_stop = False  # All ranks leave at the agreed step instead.
        if self._progress.ends_epoch(control):
            # One checkpoint then also holds the epoch's end, and its evaluation.
            self._progress.save_at_epoch_end, control.should_save = control.should_save, False

    def is_unsaved(self) -> bool:
        step: int = self._trainer.state.global_step
        return step > self._checkpoints.saved_step or self._evaluated_since_save

    def follow_up(
        self,
        follow_up: Method,
        loss: torch.Tensor,
        _grad_norm: Any,
        model: Any,
        trial: Any,
        epoch: int,
        *rest: Any,
        **options: Any,
    ) -> None:
        """Around the Trainer's logging, evaluation and saving, after a step and after an epoch."""
        trainer, now = self._trainer, self._progress
        self._save_arguments = model, trial
        options["learning_rate"] = now.learning_rate
        with (
            patching.wrapped(trainer, "_evaluate", self._evaluate),
            patching.wrapped(trainer, "_save_checkpoint", self._write_checkpoint),
        ):
            follow_up(loss, now.grad_norm, model, trial, epoch, *rest, **options)
        control, at_epoch_end = trainer.control, now.stage is Stage.EPOCH_ENDED
        is_last = epoch + 1 >= trainer.state.num_train_epochs
        ends_training = at_epoch_end and (control.should_training_stop or is_last)
        wanted = self._stopping or (self.is_unsaved() and (self._is_due or ends_training))
        if wanted and (at_epoch_end or not now.ends_epoch(control)):
            self._save()
        self._commits.catch_up(waits=False)
        if ends_training:
            self._run.wait_for_files()

    def on_log(self, call: Method, args: Any, state: Any, control: Any, logs: Any) -> Any:
        control, self._commits.is_behind = call(args, state, control, logs), True
        if "train_runtime" not in logs:  # The summary.
            step, earlier = self._logged
            self._logged = state.global_step, (earlier if step == state.global_step else {}) | logs
            if state.global_step > self._checkpoints.saved_step or (
                state.global_step == self._first_step
            ):
                self._run.log(*self._logged)
        return control

    def on_prediction_step(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        control = call(args, state, control)
        if self._evaluated_weights and not self._stopping and self._run.should_stop():
            self._stopping = True
            # A script may swap other weights in to evaluate them, and must get to swap them out.
            if not any(self._run.gather(bool(self._evaluated_weights.changed(wait_for_gpu=True)))):
                raise _EvaluationInterrupted
        return control

    def on_save(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        control = self._trainer.control = call(args, state, control)
        self._upload(None, may_be_best=True)
        return control

    def _evaluate(self, evaluate: Method, *rest: Any, **options: Any) -> Any:
        """At a stop, saves the state from before the evaluation, so that a resume repeats it."""
        trainer, commits = self._trainer, self._commits
        commits.guard.examine_weights(trainer.state.global_step)
        commits.catch_up()
        before, own, logged = commits.capture(), commits.own(), len(trainer.state.log_history)
        if not self._stopping:
            self._evaluated_weights = MutationDetector(commits.weights(), [], [])
            try:
                metrics = evaluate(*rest, **options)
            except _EvaluationInterrupted:
                del trainer.state.log_history[logged:]
                progress.restore_callbacks(trainer, before.callbacks)
                progress.restore_sums(trainer, own)
                commits.loader.restore(own)
                before.restore(trainer)
            except Exception as error:
                if search.is_pruning(error):
                    self._save_pruned()
                raise
            else:
                commits.is_behind = self._evaluated_since_save = True
                ended = trainer.control.should_training_stop
                self._ended_by_evaluation |= ended and not before.control["should_training_stop"]
                return metrics
            finally:
                self._evaluated_weights = None
        self._save(before)
        raise AssertionError("a save at a stop ends the worker")

    def _save_pruned(self) -> None:
        """So that the next launch need not train the trial again."""
        self._trainer.control.should_training_stop = self._ended_by_evaluation = True
        self._save()
        self._run.close()

    def _save(self, resume_from: Progress | None = None) -> None:
        """A checkpoint that the Trainer has not asked for."""
        trainer, args = self._trainer, self._trainer.args
        self._commits.guard.examine_weights(trainer.state.global_step)
        was_saved = trainer.state.global_step == self._checkpoints.saved_step
        self._progress.in_output_dir = args.save_strategy != "no" and (
            self._stopping or self._is_due or (was_saved and self._progress.in_output_dir)
        )
        with self._checkpoints.writing(in_output_dir=self._progress.in_output_dir):
            self._write(*self._save_arguments)
        handler = trainer.callback_handler
        trainer.control = type(handler).on_save(handler, args, trainer.state, trainer.control)
        self._upload(resume_from, may_be_best=self._is_due)

    def _write_checkpoint(self, write: Method, *rest: Any, **options: Any) -> None:
        self._commits.guard.examine_weights(self._trainer.state.global_step)
        self._commits.catch_up()
        self._progress.in_output_dir = True
        with self._checkpoints.writing(in_output_dir=True):
            write(*rest, **options)

    def _upload(self, resume_from: Progress | None, *, may_be_best: bool) -> None:
        state, commits = self._trainer.state, self._commits
        step, in_output_dir = state.global_step, self._progress.in_output_dir
        saved = dataclasses.replace(resume_from or commits.capture(), in_output_dir=in_output_dir)
        # The script may have set this flag only because of the stop signal. A resume must not take
        # it for an early stop.
        if self._run.is_stopping() and not self._ended_by_evaluation and step < state.max_steps:
            saved.control["should_training_stop"] = False
            if control := state.stateful_callbacks.get("TrainerControl"):
                control["args"]["should_training_stop"] = False
        folder = self._checkpoints.folder(step)
        progress.write(folder, saved, self._run.rank, commits.own())
        if commits.carries_gradients:
            self._write_gradients(folder)
        metrics = self._logged[1] if self._logged[0] == step else {}
        self._checkpoints.upload(metrics, in_output_dir=in_output_dir, may_be_best=may_be_best)
        self._schedule.note_save(step)
        self._is_due = self._evaluated_since_save = False
        commits.is_behind = True

    def _write_gradients(self, folder: str) -> None:
        if not private.is_replicated(self._trainer):
            self._run.warn(
                "the stream's pass ends inside an accumulation, and a resume from the checkpoint"
                " there would leave its last batches out. Use transformers 5, which steps on them."
            )
        elif self._run.rank == 0:  # They have been all-reduced.
            progress.write_gradients(folder, self._trainer)
