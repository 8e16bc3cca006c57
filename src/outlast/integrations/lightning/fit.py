"""One call of ``fit``: it resumes, commits each step, and saves between two batches."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from outlast.integrations import run, settings
from outlast.integrations.lightning import hooks, recipe, resumption
from outlast.integrations.lightning.bad_steps import BadSteps, Parts, guard_steps
from outlast.integrations.lightning.checkpoint_io import Saver
from outlast.integrations.lightning.commits import Commits, Unfinished
from outlast.integrations.lightning.logs import Logs
from outlast.integrations.lightning.model_checkpoints import ModelCheckpoints
from outlast.integrations.lightning.position import LoopPosition
from outlast.integrations.lightning.rank_state import RankState, is_replicated
from outlast.integrations.lightning.resizing import GlobalBatch
from outlast.integrations.lightning.validation import Validations
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery, Shards, find_shards
from outlast.integrations.schedule import SaveSchedule, crossed
from outlast.platforms import flags
from outlast.protocol.values import Cadence
from outlast.worker.guard.options import Guard
from outlast.worker.heartbeat import heartbeat

_SERVED = ("DDPStrategy", "SingleDeviceStrategy", "FSDPStrategy", "ModelParallelStrategy")
_ADVICE = 'Set devices and num_nodes so that their product is that many, and strategy="ddp".'


class Fit:
    _state: RankState  # Once the strategy is set up.
    _commits: Commits  # Once the training begins.
    _schedule: SaveSchedule

    def __init__(
        self,
        trainer: Any,
        callback: object,
        cadence: Cadence,
        guard: Guard,
        *,
        resume_after_early_stop: bool,
    ) -> None:
        self._trainer, self._callback, self._cadence = trainer, callback, cadence
        self._guard, self._resume_after_early_stop = guard, resume_after_early_stop
        self._run = run.RunClient(trainer.world_size, _ADVICE, str(trainer.default_root_dir))
        self._recipe = TrainingRecipe(self._run)
        self._recovery = Recovery(self._run) if hooks.is_a(trainer.strategy, *_SERVED) else None
        self._can_commit = self._recovery is not None
        self._shards: Shards | None = None
        self._bad_steps: BadSteps | None = None  # Once the training begins.
        self._files = ModelCheckpoints(trainer, self._run)
        resume = resumption.find(self._run, self._recovery, self._recipe, self._files.is_cut_off)
        self._resume = resume
        self._script_settings = recipe.of_trainer(trainer)
        self._patches = patches = hooks.Patches()
        self._batch = GlobalBatch(
            trainer, patches, resume.global_batch if resume else {}, self._warn
        )
        self._position = LoopPosition(
            trainer, patches, self._batch, self._warn, is_guarded=self._recovery is not None
        )
        self._logs = Logs(trainer, patches, self._run.training)
        self._validations = Validations(trainer, self._run)
        self._saver = Saver(trainer, self._run, self._recipe, self._batch)
        self._recipe_text = ""
        self._is_loaded = self._has_validated = False
        self._is_save_due = False  # One more bad step would end the job.
        self._is_ended_early = False  # By EarlyStopping, as opposed to a signal handler.
        self._first_step = self._step = self._saved_step = 0
        # Lightning's signal handlers start a collective wherever a rank happens to be, and can
        # deadlock.
        trainer._signal_connector.register_signal_handlers = lambda: None
        # Without them no rank has a signal to tell of, and this would cost a collective per batch.
        patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        patches.wrap(trainer._checkpoint_connector, "resume_start", self._load)
        patches.wrap(trainer.strategy, "setup", self._set_up_strategy)
        patches.wrap(trainer.fit_loop, "run", self._train)
        if resume is not None:  # It would use the metrics and the loaders that are to be restored.
            patches.set(trainer, "num_sanity_val_steps", 0)
            resume.bypass_strategy(trainer.strategy, patches)
            for each in trainer.callbacks:
                if hooks.is_a(each, "LearningRateFinder", "BatchSizeFinder"):
                    patches.wrap(each, "on_fit_start", self._keep_loaded)

    def detach(self) -> None:
        self._patches.undo()

    def end(self) -> None:
        self.detach()
        self._run.close()

    def _warn(self, text: str) -> None:
        if self._run.rank == 0:
            self._run.warn(text)

    # Before the training.

    def _load(self, load: Callable[..., None], path: Any = None, **options: Any) -> None:
        """The script's own ``ckpt_path`` is used only if the run has no state yet."""
        if self._is_loaded:
            load(path, **options)
            return
        self._is_loaded, trainer = True, self._trainer
        loads_anything = "weights_only" not in inspect.signature(load).parameters  # As in 2.5.
        weights_only = not loads_anything and options.get("weights_only") is not False
        self._saver.note_loading(options, weights_only=weights_only)
        self._recipe.add(recipe.of_model(trainer) | self._script_settings)
        if (resume := self._resume) is None:
            if path is not None and not self._run.training:
                self._run.refuse_own_checkpoint_after_rewind(f"passes ckpt_path={str(path)!r}")
            load(path, **options)
            return
        load_file = functools.partial(load, **options)
        resume.load(trainer._checkpoint_connector, load_file, weights_only=weights_only)
        if trainer.strategy.restore_checkpoint_after_setup:
            resume.load_shards(self._shards)
        is_lifted = self._resume_after_early_stop and not resume.state.get("unfinished")
        trainer.should_stop = resume.state["stopped_early"] and not is_lifted
        self._is_ended_early = trainer.should_stop

    def _keep_loaded(self, search: Callable[..., None], *arguments: Any) -> None:
        """A finder ends by loading a checkpoint of its own, which drops the one that is loaded."""
        connector = self._trainer._checkpoint_connector
        kept = connector._loaded_checkpoint, self._trainer.should_stop
        search(*arguments)
        connector._loaded_checkpoint, self._trainer.should_stop = kept

    def _set_up_strategy(self, set_up: Callable[[Any], None], trainer: Any) -> None:
        """Records the optimizers before a fine-tuning callback changes their groups."""
        set_up(trainer)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._recipe.add(settings.of_optimizers(trainer.optimizers, schedulers))
        strategy = trainer.strategy
        if self._recovery is not None:
            self._shards = find_shards(strategy.model, trainer.optimizers)
            if self._shards is not None:
                self._recovery.use(self._shards)
            elif not is_replicated(strategy) or getattr(strategy, "_model_averager", None):
                self._can_commit = False  # No one rank holds the whole state.
        self._state = RankState(
            trainer, self._patches, self._position, self._logs, self._shards, self._warn
        )
        if self._resume is not None and self._is_loaded:
            self._resume.load_shards(self._shards)

    def _train(self, train: Callable[[], None]) -> None:
        trainer, loop, resume = self._trainer, self._trainer.fit_loop, self._resume
        if self._callback not in trainer.callbacks:  # A finder is trying a few steps.
            train()
            return
        loop.setup_data()  # As ``train`` does first. A second call does nothing.
        is_over = self._run.broadcast(resume is not None and loop.done)
        finished = resume is not None and is_over and not resume.state.get("unfinished")
        recipe.check(trainer, self._run, self._recipe, finished=finished)
        if resume is not None and finished:
            self._pass_over(resume)
        elif loop.skip and not is_over:
            train()
        else:
            self._begin()
            with self._recovery.guard() if self._recovery else contextlib.nullcontext():
                self._finish_last_step() if is_over else train()

    def _pass_over(self, resume: resumption.Resumption) -> None:
        self._run.mark_trained()
        self._state.restore_result(resume.first, resume.own)
        self._position.forget_restart()  # The script may go on with this Trainer.
        if self._trainer.should_stop:
            self._run.explain_early_stop(self._trainer.global_step)

    def _finish_last_step(self) -> None:
        """No step is left, so Lightning would skip the validation and the hooks that follow it."""
        loop = self._trainer.fit_loop
        assert self._resume is not None
        loop.reset()
        loop.on_run_start()
        if self._resume.state["mid_epoch"]:
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
        else:
            self._restore()
        loop.on_iteration_done()
        loop.on_run_end()

    def _begin(self) -> None:
        trainer, loop, patches = self._trainer, self._trainer.fit_loop, self._patches
        self._run.mark_trained()
        self._first_step = self._step = self._saved_step = step = trainer.global_step
        if (resume := self._resume) is None:
            self._logs.begin(None)
        else:
            # That warning is untrue here: the position in the epoch is restored.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            self._validations.load_state_dict(resume.state)
            if resume.state.get("unfinished"):  # Whether to save this step is still to be decided.
                validated = self._validations.step or 0
                is_saved = 0 < validated < step and self._run.find(validated) is not None
                self._step, self._saved_step = step - 1, validated if is_saved else 0
        self._batch.check_accumulation()
        cadence = self._choose_cadence()
        self._schedule = SaveSchedule(self._run, cadence, self._step if cadence.steps else step)
        if self._can_commit:
            self._recipe_text = self._recipe.text()
        self._commits = Commits(
            trainer,
            self._run,
            self._recovery if self._can_commit else None,
            self._shards,
            self._state,
            self._describe,
            self._files.before_snapshot,
        )
        self._guard_steps()
        self._commits.install(patches)
        self._validations.install(patches)
        self._files.install(patches)
        for each in trainer.callbacks:
            if hooks.is_a(each, "EarlyStopping"):
                patches.wrap(each, "_run_early_stopping_check", self._check_early_stop)
        patches.wrap(loop, "on_advance_start", self._start_epoch)
        patches.wrap(loop.epoch_loop, "on_run_start", self._open_loaders)
        patches.wrap(loop.epoch_loop, "advance", self._train_batch)
        patches.wrap(trainer._logger_connector, "on_batch_start", self._start_batch)
        patches.wrap(loop.epoch_loop.automatic_optimization, "run", self._optimize)
        patches.wrap(loop.epoch_loop.manual_optimization, "run", self._optimize)
        patches.wrap(loop.epoch_loop, "on_advance_end", self._end_batch)
        patches.wrap(loop.epoch_loop.val_loop, "run", self._validate)
        patches.wrap(loop, "on_advance_end", self._end_epoch)
        patches.wrap(loop, "on_run_end", self._end_training)

    def _guard_steps(self) -> None:
        trainer = self._trainer
        if self._recovery is None:
            self._warn(f"bad steps go unnoticed under {type(trainer.strategy).__name__}")
            return
        parts = Parts(trainer, self._patches, self._position, self._state.ddp, self._commits)
        self._bad_steps = guard_steps(parts, self._run, self._recovery, self._guard)
        self._state.guard = self._bad_steps.guard

    def _examine_weights(self) -> None:
        if self._bad_steps is not None:
            self._bad_steps.guard.examine_weights(self._trainer.global_step)

    def _choose_cadence(self) -> Cadence:
        flag = self._run.checkpoint_every
        if flag and self._cadence not in (flag, flags.cadence("5m")):
            self._run.warn(
                "--checkpoint-every is used, and not LightningCallback's checkpoint_every"
            )
        return flag or self._cadence

    def _restore(self) -> None:
        """Restores this rank, and then does what was left of the step."""
        resume, self._resume = self._resume, None
        assert resume is not None
        trainer, state = self._trainer, resume.state
        self._state.restore(resume.first, resume.own, resume.inherited, resume.checkpoint)
        self._run.drop_download()
        self._commits.note_resume()
        if (unfinished := state.get("unfinished")) == "batch_end":
            self._commits.end_batch_again(state)
        if unfinished in ("batch_end", "validation"):
            trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)

    # Lightning's loops.

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._resume is not None and self._resume.state["mid_epoch"]:
            start()  # It calls no hook then.
            return
        if self._resume is not None:
            self._restore()
        self._between_batches(mid_epoch=False)
        self._position.on_epoch_start()
        start()
        self._state.on_epoch_started()

    def _open_loaders(self, start: Callable[[Any], None], fetcher: Any) -> None:
        self._position.on_reopen(start, fetcher)
        if self._resume is not None:
            self._restore()

    def _train_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._between_batches(mid_epoch=True)
        self._position.on_fetch()
        self._watch_for_hangs()
        try:
            if self._bad_steps is None:
                advance(fetcher)
            else:
                self._is_save_due |= self._bad_steps.train_batch(advance, fetcher)
        finally:
            self._run.watch_for_hangs(False)
        self._defer_to_agreed_stop()
        self._commits.after_batch()
        self._files.reserve()

    def _start_batch(self, start: Callable[..., None], *arguments: Any) -> None:
        if self._trainer.training:
            self._run.watch_for_hangs(False)  # The script's hooks follow, and may take any time.
        start(*arguments)

    def _optimize(self, optimize: Callable[..., Any], *arguments: Any) -> Any:
        self._watch_for_hangs()
        outputs = optimize(*arguments)
        self._run.watch_for_hangs(False)
        return outputs

    def _watch_for_hangs(self) -> None:
        """A launch's first step may be compiling."""
        self._run.watch_for_hangs(self._trainer.global_step > self._first_step)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._has_validated = False
        end(fetcher)
        self._defer_to_agreed_stop()
        if self._has_validated:
            self._commits.after_validation()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        self._examine_weights()
        if self._bad_steps is not None:
            self._bad_steps.note_validation()
        can_stop = self._commits.before_validation()
        outputs = self._validations.run(validate, self._save_last_commit if can_stop else None)
        self._has_validated = True
        # It ran between two accumulated batches, so no checkpoint will carry its metrics.
        if self._validations.step == self._step > 0:
            self._run.log(self._step, self._validations.metrics())
        return outputs

    def _end_epoch(self, end: Callable[[], None]) -> None:
        self._examine_weights()  # ModelCheckpoint may be about to save them.
        self._commits.before_epoch_end()
        end()
        self._commits.after_epoch_end()

    def _end_training(self, end: Callable[[], None]) -> None:
        end()
        if self._trainer.global_step:
            self._save(mid_epoch=False)

    def _check_early_stop(self, check: Callable[[Any], None], trainer: Any) -> None:
        before, trainer.should_stop = trainer.should_stop, False
        check(trainer)
        self._is_ended_early |= trainer.should_stop
        trainer.should_stop |= before

    @property
    def _is_ended_by_script(self) -> bool:
        is_signalled = self._run.is_stopping() and not self._is_ended_early
        return bool(self._trainer.should_stop and not is_signalled)

    def _defer_to_agreed_stop(self) -> None:
        """Clears a ``should_stop`` that the script's own signal handler has set.

        Lightning would take it for an early stop, and count the rest of the epoch as done.
        """
        self._trainer.should_stop = self._is_ended_by_script

    # Saving.

    def _between_batches(self, *, mid_epoch: bool) -> None:
        heartbeat()
        step, last = self._trainer.global_step, self._step
        if step == last:  # Gradients are being accumulated, which no checkpoint holds.
            return
        self._step = step
        self._files.poll()
        validated = (self._validations.step or 0) > self._saved_step
        is_due, self._is_save_due = self._is_save_due or validated, False
        if self._run.should_stop() or is_due or self._schedule.is_due(step):
            self._save(mid_epoch=mid_epoch)
        elif step > self._first_step and (
            last == self._first_step or crossed(last, step, self._trainer.log_every_n_steps)
        ):
            self._run.log(step, self._validations.metrics())

    def _describe(self, unfinished: Unfinished) -> dict[str, Any]:
        """What a commit holds for all ranks, beside Lightning's checkpoint."""
        return self._validations.state_dict() | {
            "unfinished": unfinished,
            "mid_epoch": unfinished != "training",
            "stopped_early": self._is_ended_by_script,
            "global_batch": self._batch.state_dict(),
            "recipe": self._recipe_text,
        }

    def _save(self, *, mid_epoch: bool) -> None:
        trainer = self._trainer
        self._examine_weights()
        final = self._is_ended_by_script
        state = self._state.capture(mid_epoch=mid_epoch, whole=True) | {
            "mid_epoch": mid_epoch,
            "stopped_early": bool(trainer.strategy.reduce_boolean_decision(final, all=True)),
            **self._validations.state_dict(),
        }
        self._saver.save(trainer.global_step, self._validations.metrics(), state)
        self._saved_step = trainer.global_step
        self._schedule.note_save(self._saved_step)

    def _save_last_commit(self, metrics: dict[str, Any]) -> None:
        """Saves the state from before this validation, which a resume then does again."""
        commit = self._commits.last
        assert commit is not None
        state = commit.own | commit.stage | {"recipe": ""}
        if commit.stage.get("logged_rows") is not None:
            state["rows"] = commit.stage["logged_rows"]
        self._saver.save(commit.step, metrics, state, commit.checkpoint())
