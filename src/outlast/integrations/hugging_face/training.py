"""One call of ``Trainer.train`` in a run.

A step is followed by the callbacks, a log, an evaluation, a save and perhaps its epoch's end. The
progress is committed after each of these that happens. A resume enters the same epoch again, and
does what was left of them in the Trainer's first call for batches.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Trainer

from outlast.integrations.ddp_state import DDPState
from outlast.integrations.hugging_face import loader, logs, private, progress, snapshots
from outlast.integrations.hugging_face.checkpoints import Checkpoints
from outlast.integrations.hugging_face.progress import Progress, RankState, Stage
from outlast.integrations.hugging_face.start import Start
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.integrations.schedule import SaveSchedule
from outlast.protocol.values import Cadence
from outlast.worker.state.mutations import MutationDetector

_ADVICE = "Without GPUs, pass use_cpu=True to TrainingArguments."
_EVENTS = (
    "on_train_begin on_epoch_begin on_pre_optimizer_step on_step_end on_epoch_end on_log"
    " on_prediction_step on_save on_train_end"
)
Method = Callable[..., Any]


class _EvaluationInterrupted(BaseException):
    pass


class Training:
    """Wraps the Trainer's events, so that it can act both before and after all the callbacks."""

    def __init__(self, trainer: Trainer, *, resume_after_early_stop: bool) -> None:
        self._trainer, args = trainer, trainer.args
        private.disable_jit_checkpoints(trainer)
        private.allow_loading_to_numbered_cpus()
        self._run = run = RunClient(args.world_size, _ADVICE, args.output_dir)
        run.mark_trained()
        recipe, self._stack = TrainingRecipe(run), contextlib.ExitStack()
        self._checkpoints = Checkpoints(trainer, run, recipe)
        self._start = Start(
            trainer,
            run,
            recipe,
            self._checkpoints,
            self._stack,
            resume_after_early_stop=resume_after_early_stop,
        )
        self._recovery = Recovery(run) if snapshots.is_replicated(trainer) else None
        self._write: Method = trainer._save_checkpoint
        self._schedule = SaveSchedule(run, Cadence(), 0)
        self._progress = Progress()
        self._build: Callable[[], Any] = dict
        self._logged: tuple[int, dict[str, Any]] = 0, {}
        self._began_at = 0.0
        self._batches: Iterator[Any] | None = None  # The rest of the epoch that was resumed.
        self._control_at_epoch_end: dict[str, bool] | None = None  # If that epoch had no rest.
        self._resuming = False  # The first call for batches is still to come.
        self._finished = False  # No step was left at the start.
        self._stepped = False
        self._steps_have_effects = False  # More than the optimizer acts at the end of each step.
        self._random_before_update = torch.empty(0)
        self._uncommitted = False  # Something has happened since the last commit.
        self._evaluated_since_save = False
        self._evaluated_weights: MutationDetector | None = None  # Set during an evaluation.
        self._ended_by_evaluation = False
        self._stopping = False  # All ranks have agreed to stop here.
        self._save_is_due = False

    def train(self, train: Callable[[Any], Any], checkpoint: Any) -> Any:
        """The script's own ``checkpoint`` is used only if the run has none yet."""
        trainer = self._trainer
        methods: dict[str, Method] = {
            "get_batch_samples": self._fetch,
            "_maybe_log_save_evaluate": self._follow_up,
            "_evaluate": self._evaluate_on_start,
            "_load_rng_state": self._load_random_state,
            "_load_best_model": self._load_best,
            "_finalize_training": self._summarize,
        }
        with self._stack as stack:
            self._start.choose(self._recovery)
            for name in methods.keys() & dir(trainer):
                stack.enter_context(private.wrapped(trainer, name, methods[name]))
            for event in _EVENTS.split():
                wrapper = getattr(self, f"_{event}")
                stack.enter_context(private.wrapped(trainer.callback_handler, event, wrapper))
            if self._recovery:
                stack.enter_context(self._recovery.guard())
            result = train(self._start.folder or checkpoint)
        self._run.close()
        return result

    def _on_train_begin(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        trainer, start, run = self._trainer, self._start, self._run
        self._checkpoints.output_dir = trainer._get_output_dir(getattr(trainer, "_trial", None))
        self._finished = start.check()
        self._resuming = start.folder is not None or self._finished
        if start.folder is None:
            self._checkpoints.saved_step = state.global_step
        self._schedule = SaveSchedule(
            run, run.checkpoint_every or Cadence(), self._checkpoints.saved_step
        )
        saved = start.progress or Progress()
        with logs.continued(trainer, saved.logs, state.global_step):
            control = call(args, state, control)
        self._progress = dataclasses.replace(
            saved,
            batch=start.batch,
            steps_per_epoch=start.steps_per_epoch,
            logs=run.broadcast(logs.identify(trainer)),
        )
        self._began_at = time.monotonic() - saved.seconds
        self._loader = loader.LoaderPosition(trainer.callback_handler.train_dataloader)
        self._ddp = DDPState(trainer.model_wrapped, every_rank=True) if self._recovery else None
        self._snapshots = snapshots.Snapshots(trainer, start.recipe_files())
        reuses_processes = state.num_train_epochs > 1 or args.eval_strategy != "no"
        if self._loader.forgets_augmentations and reuses_processes:
            run.warn(
                "with dataloader_persistent_workers, a restart may draw random augmentations anew."
                " Unset it to get the same result as without a restart."
            )
        if self._recovery and (name := snapshots.unsuitable_optimizer(trainer)):
            self._recovery = None
            run.warn(f"with {name}, a failure costs the steps since the last checkpoint")
        return control

    def _on_epoch_begin(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        if not (self._resuming and self._epoch_had_ended()):
            control = call(args, state, control)
        self._loader.note_opening()
        return control

    def _load_random_state(self, load: Method, checkpoint: str) -> None:
        """The Trainer would load it after the first fetch, which may have drawn from it."""
        if self._start.progress is None:
            load(checkpoint)

    def _fetch(self, fetch: Method, batches: Iterator[Any], *rest: Any, **options: Any) -> Any:
        if self._resuming and not self._resume():
            return [], None
        self._loader.note_fetch()
        return fetch(batches if self._batches is None else self._batches, *rest, **options)

    def _epoch_had_ended(self) -> bool:
        """An epoch that ended only because the training did goes on, if the training does."""
        saved = self._progress
        if self._start.progress is None:
            return self._finished
        cut_short = saved.control.get("should_training_stop") and not self._had_last_step()
        return saved.stage is Stage.EPOCH_ENDED and (self._finished or not cut_short)

    def _had_last_step(self) -> bool:
        saved = self._progress
        return saved.steps_per_epoch is not None and saved.steps_in_epoch >= saved.steps_per_epoch

    def _resume(self) -> bool:
        """Does what was left to do after the last step. Returns whether the epoch goes on."""
        trainer, start, saved = self._trainer, self._start, self._progress
        had_ended, self._resuming = self._epoch_had_ended(), False
        if start.progress is not None:
            self._restore()
        trainer.control.should_training_stop = self._finished
        if had_ended:
            saved.stage = Stage.EPOCH_ENDED
        elif start.progress is not None:
            if saved.stage is Stage.UPDATED:
                trainer.control = self._end_step()
            saved.stage = Stage.STEP_ENDED
            loop = private.loop_variables(trainer)
            arguments = [loop[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval")]
            loss = private.running_loss(trainer)
            trainer._maybe_log_save_evaluate(loss, None, *arguments, loop["start_time"])
        control = trainer.control
        if (
            had_ended
            or control.should_training_stop
            or control.should_epoch_stop
            or self._had_last_step()
        ):
            self._control_at_epoch_end = dict(vars(control))
            control.should_epoch_stop = True
            self._stack.enter_context(private.no_warning_of_empty_epoch())
            return False
        resumes_itself = private.is_custom(
            getattr(type(trainer), "get_resumed_dataloader", Trainer)
        )
        if (
            start.progress
            and saved.steps_in_epoch
            and not trainer.args.ignore_data_skip
            and not resumes_itself
        ):
            accumulation = trainer.args.gradient_accumulation_steps
            self._batches = self._loader.reopen(saved.epoch, saved.steps_in_epoch, accumulation)
        return True

    def _restore(self) -> None:
        trainer, start, saved = self._trainer, self._start, self._progress
        if saved.epoch or self._epoch_had_ended() or self._had_last_step():
            loader.start_persistent_processes(trainer.callback_handler.train_dataloader)
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for key in saved.eval_loaders if trainer.eval_dataset is not None else ():
            if key in named or not named:
                evaluated = trainer.get_eval_dataloader(key if named else None)
                loader.start_persistent_processes(evaluated)
        type(trainer)._load_rng_state(trainer, start.folder)  # For devices other than CUDA's.
        self._loader.restore(start.own)
        if self._ddp:
            self._ddp.restore(start.first, start.own)
        progress.restore_sums(trainer, start.own)
        saved.restore(trainer)
        self._save_is_due = start.lost_a_save
        self._ended_by_evaluation = self._finished

    def _on_pre_optimizer_step(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        control = call(args, state, control)
        if not self._stepped:
            self._random_before_update = torch.get_rng_state()
        if self._recovery:
            self._recovery.before_update(self._own())
        return control

    def _on_step_end(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        now, loop = self._progress, private.loop_variables(self._trainer)
        now.stage, now.epoch = Stage.UPDATED, loop["epoch"]
        now.steps_in_epoch = loop["step"] // args.gradient_accumulation_steps + 1
        now.grad_norm, now.learning_rate = loop["grad_norm"], loop["learning_rate"]
        self._commit()
        if not self._stepped:
            self._note_first_step()
        return self._end_step(call)

    def _note_first_step(self) -> None:
        self._stepped = True
        events = "on_optimizer_step", "on_step_end"
        has_effects = any(map(private.is_custom, private.listeners(self._trainer, *events)))
        draws = not self._random_before_update.equal(torch.get_rng_state())
        self._steps_have_effects = any(self._run.gather(has_effects or draws))
        self._start.release()
        self._run.log(self._trainer.state.global_step, {})

    def _end_step(self, call: Method | None = None) -> Any:
        trainer, now = self._trainer, self._progress
        handler, state = trainer.callback_handler, trainer.state
        before = torch.get_rng_state() if self._steps_have_effects else None
        arguments = trainer.args, state, trainer.control
        control = call(*arguments) if call else type(handler).on_step_end(handler, *arguments)
        trainer.control, now.stage = control, Stage.STEP_ENDED
        self._stopping = self._run.should_stop()
        self._save_is_due |= self._schedule.is_due(state.global_step)
        if self._run.is_stopping() and state.global_step < state.max_steps:
            control.should_training_stop = False  # All ranks leave at the agreed step instead.
        if self._had_last_step() or control.should_training_stop or control.should_epoch_stop:
            # One checkpoint then also holds the epoch's end, and its evaluation.
            now.save_at_epoch_end, control.should_save = control.should_save, False
        self._uncommitted = self._steps_have_effects or not call
        if self._recovery and before is not None and before.equal(torch.get_rng_state()):
            # If a peer has died in its callbacks, the next collective fails. The ranks' own states
            # still hold, so this is enough to keep a resume from calling the callbacks again.
            self._prepare_snapshot()
        return control

    def _on_epoch_end(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        now, self._batches = self._progress, None
        resumed, self._control_at_epoch_end = self._control_at_epoch_end, None
        vars(control).update(resumed or {})
        if resumed is None or now.stage is not Stage.EPOCH_ENDED:
            control = call(args, state, control)
            now.stage, self._uncommitted = Stage.EPOCH_ENDED, True
            control.should_save |= now.save_at_epoch_end
            now.save_at_epoch_end = False
        control.should_save &= control.should_evaluate or self._is_unsaved()
        return control

    def _follow_up(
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
            private.wrapped(trainer, "_evaluate", self._evaluate),
            private.wrapped(trainer, "_save_checkpoint", self._write_checkpoint),
        ):
            follow_up(loss, now.grad_norm, model, trial, epoch, *rest, **options)
        control, at_epoch_end = trainer.control, now.stage is Stage.EPOCH_ENDED
        ends_epoch = (
            self._had_last_step() or control.should_training_stop or control.should_epoch_stop
        )
        is_last = epoch + 1 >= trainer.state.num_train_epochs
        ends_training = at_epoch_end and (control.should_training_stop or is_last)
        wanted = self._stopping or (self._is_unsaved() and (self._save_is_due or ends_training))
        if wanted and (at_epoch_end or not ends_epoch):
            self._save()
        self._mark()
        if ends_training:
            self._run.wait_for_files()

    def _on_log(self, call: Method, args: Any, state: Any, control: Any, logs: Any) -> Any:
        control, self._uncommitted = call(args, state, control, logs), True
        if "train_runtime" not in logs:  # The summary.
            step, earlier = self._logged
            self._logged = state.global_step, (earlier if step == state.global_step else {}) | logs
            if state.global_step > self._checkpoints.saved_step or not self._stepped:
                self._run.log(*self._logged)
        return control

    def _evaluate_on_start(self, evaluate: Method, *rest: Any, **options: Any) -> Any:
        """The first launch has done it, and a second one would count towards an early stop."""
        return None if self._resuming and self._start.folder else evaluate(*rest, **options)

    def _evaluate(self, evaluate: Method, *rest: Any, **options: Any) -> Any:
        """At a stop, saves the state from before the evaluation, so that a resume repeats it."""
        trainer = self._trainer
        self._mark()
        before, own, logged = self._capture(), self._own(), len(trainer.state.log_history)
        if not self._stopping:
            weights = list(trainer.model.parameters()) if self._ddp else []
            self._evaluated_weights = MutationDetector(weights, [], [])
            try:
                metrics = evaluate(*rest, **options)
            except _EvaluationInterrupted:
                del trainer.state.log_history[logged:]
                progress.restore_callbacks(trainer, before.callbacks)
                progress.restore_sums(trainer, own)
                self._loader.restore(own)
                before.restore(trainer)
            else:
                self._uncommitted = self._evaluated_since_save = True
                ended = trainer.control.should_training_stop
                self._ended_by_evaluation |= ended and not before.control["should_training_stop"]
                return metrics
            finally:
                self._evaluated_weights = None
        self._save(before)
        raise AssertionError("a save at a stop ends the worker")

    def _on_prediction_step(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        control = call(args, state, control)
        if self._evaluated_weights and not self._stopping and self._run.should_stop():
            self._stopping = True
            # A script may swap other weights in to evaluate them, and must get to swap them out.
            if not any(self._run.gather(self._evaluated_weights.changed(wait_for_gpu=True))):
                raise _EvaluationInterrupted
        return control

    def _is_unsaved(self) -> bool:
        step: int = self._trainer.state.global_step
        return step > self._checkpoints.saved_step or self._evaluated_since_save

    def _save(self, resume_from: Progress | None = None) -> None:
        """A checkpoint that the Trainer has not asked for."""
        trainer, args = self._trainer, self._trainer.args
        was_saved = trainer.state.global_step == self._checkpoints.saved_step
        self._progress.in_output_dir = args.save_strategy != "no" and (
            self._stopping or self._save_is_due or (was_saved and self._progress.in_output_dir)
        )
        with self._checkpoints.writing(in_output_dir=self._progress.in_output_dir):
            self._write(*self._save_arguments)
        handler = trainer.callback_handler
        trainer.control = type(handler).on_save(handler, args, trainer.state, trainer.control)
        self._upload(resume_from, may_be_best=self._save_is_due)

    def _write_checkpoint(self, write: Method, *rest: Any, **options: Any) -> None:
        self._mark()
        self._progress.in_output_dir = True
        with self._checkpoints.writing(in_output_dir=True):
            write(*rest, **options)

    def _on_save(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        control = self._trainer.control = call(args, state, control)
        self._upload(None, may_be_best=True)
        return control

    def _upload(self, resume_from: Progress | None, *, may_be_best: bool) -> None:
        state, in_output_dir = self._trainer.state, self._progress.in_output_dir
        saved = dataclasses.replace(resume_from or self._capture(), in_output_dir=in_output_dir)
        # The script may have set this flag only because of the stop signal. A resume must not take
        # it for an early stop.
        if (
            self._run.is_stopping()
            and not self._ended_by_evaluation
            and state.global_step < state.max_steps
        ):
            saved.control["should_training_stop"] = False
            if control := state.stateful_callbacks.get("TrainerControl"):
                control["args"]["should_training_stop"] = False
        step = state.global_step
        progress.write(self._checkpoints.folder(step), saved, self._run.rank, self._own())
        metrics = self._logged[1] if self._logged[0] == step else {}
        self._checkpoints.upload(metrics, in_output_dir=in_output_dir, may_be_best=may_be_best)
        self._schedule.note_save(step)
        self._save_is_due = self._evaluated_since_save = False
        self._uncommitted = True

    def _own(self) -> RankState:
        own = self._loader.capture() | progress.capture_sums(self._trainer)
        return own | self._ddp.capture() if self._ddp else own

    def _capture(self) -> Progress:
        self._progress.seconds = time.monotonic() - self._began_at
        return self._progress.capture(self._trainer)

    def _prepare_snapshot(self) -> None:
        steps = self._checkpoints.saved_step, self._checkpoints.best_step
        self._build = self._snapshots.prepare(self._capture(), *steps)

    def _commit(self) -> None:
        self._uncommitted = False
        if self._recovery:
            self._prepare_snapshot()
            self._recovery.commit(self._trainer.state.global_step, lambda: self._build())

    def _mark(self) -> None:
        """Commits the step again, if more has happened since."""
        if self._recovery and self._uncommitted:
            self._recovery.before_update(self._own())
            self._commit()

    def _end_recovery(self) -> None:
        """From here on, the weights may be others than the last step's."""
        if self._recovery:
            self._recovery.before_update({})
            self._recovery = None

    def _load_best(self, load: Method) -> None:
        self._end_recovery()
        self._checkpoints.load_best(load)

    def _summarize(self, summarize: Method, trial: Any, samples: Any, start_time: float) -> Any:
        """The summary counts the steps of all launches, so it gets their time too."""
        earlier_s = self._start.progress.seconds if self._start.progress else 0.0
        return summarize(trial, samples, start_time - earlier_s)

    def _on_train_end(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        self._end_recovery()
        self._checkpoints.name_best_for_script()
        return call(args, state, control)
