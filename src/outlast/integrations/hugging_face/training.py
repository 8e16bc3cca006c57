"""One call of ``Trainer.train`` in a run.

A step is followed by the callbacks, a log, an evaluation, a save and perhaps its epoch's end. The
progress is committed after each of these that happens, and a resume does what was left of them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from outlast.integrations import patching
from outlast.integrations.ddp_state import DDPState
from outlast.integrations.hugging_face import logs, private, search
from outlast.integrations.hugging_face.bad_steps import BadSteps
from outlast.integrations.hugging_face.checkpoints import Checkpoints
from outlast.integrations.hugging_face.progress import Progress, Stage
from outlast.integrations.hugging_face.resumption import Resumption
from outlast.integrations.hugging_face.saves import Saves
from outlast.integrations.hugging_face.snapshots import Commits
from outlast.integrations.hugging_face.start import Start
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient
from outlast.worker.guard.options import Guard

_ADVICE = "Without GPUs, pass use_cpu=True to TrainingArguments."
Method = Callable[..., Any]


class Training:
    """Wraps the Trainer's events, so that it can act both before and after all the callbacks."""

    _commits: Commits  # These four are made when the loop begins.
    _saves: Saves
    _bad_steps: BadSteps
    _resumption: Resumption

    def __init__(
        self, trainer: Trainer, guard: Guard | None, *, resume_after_early_stop: bool
    ) -> None:
        # A trial that diverges is a result of its search, and must not end that.
        self._guard = guard or Guard("skip" if trainer.hp_search_backend is None else "ignore")
        self._trainer, args = trainer, trainer.args
        private.disable_jit_checkpoints(trainer)
        private.allow_loading_to_numbered_cpus()
        prefix = "_" if args.push_to_hub else "."  # A push takes all but such names to the Hub.
        self._run = run = RunClient(args.world_size, _ADVICE, args.output_dir, prefix)
        run.mark_trained()
        self._recipe, self._stack = TrainingRecipe(run), contextlib.ExitStack()
        self._checkpoints = Checkpoints(trainer, run, self._recipe)
        self._start = Start(
            trainer,
            run,
            self._recipe,
            self._checkpoints,
            self._stack,
            resume_after_early_stop=resume_after_early_stop,
        )
        self._recovery = Recovery(run)
        self._loop = contextlib.ExitStack()  # With auto_find_batch_size, it may begin again.
        self._stepped = False
        self._steps_have_effects = False  # More than the optimizer acts at the end of each step.
        self._random_before_update = torch.empty(0)

    def train(self, train: Callable[[Any], Any], checkpoint: Any) -> Any:
        """The script's own ``checkpoint`` is used only if the run has none yet."""
        handler = self._trainer.callback_handler
        with self._stack as stack:
            self._start.choose(self._recovery)
            stack.enter_context(patching.wrapped(handler, "on_train_begin", self._on_train_begin))
            with self._loop, self._recovery.guard():
                result = train(self._start.folder or self._unless_undone(checkpoint))
        self._run.close()
        return result

    def _unless_undone(self, checkpoint: Any) -> Any:
        """After a rewind to the run's beginning, ``output_dir`` still has the undone steps."""
        if not checkpoint or not self._run.is_rewound or self._run.training:
            return checkpoint
        output_dir = Path(self._trainer.args.output_dir).resolve()
        is_ours = checkpoint is True or Path(checkpoint).absolute().parent.resolve() == output_dir
        return None if is_ours else checkpoint

    def _on_train_begin(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        trainer, start, run = self._trainer, self._start, self._run
        self._loop.close()
        self._checkpoints.output_dir = trainer._get_output_dir(getattr(trainer, "_trial", None))
        finished = start.check()
        if start.folder is None:
            self._checkpoints.saved_step = state.global_step
        saved = start.progress or Progress()
        with logs.continued(trainer, saved.logs, state.global_step):
            control = call(args, state, control)
        began = dataclasses.replace(
            saved,
            batch=start.batch,
            steps_per_epoch=start.steps_per_epoch,
            logs=run.broadcast(logs.identify(trainer)),
        )
        ddp = DDPState(trainer.model_wrapped, every_rank=True)
        self._bad_steps = BadSteps(trainer, run, self._recovery, self._guard, ddp, self._loop)
        self._commits = commits = Commits(
            trainer, self._checkpoints, began, self._recipe.text(), ddp, self._bad_steps.guard
        )
        self._saves = Saves(
            trainer, run, self._checkpoints, commits, is_due=start.lost_a_save, finished=finished
        )
        self._resumption = Resumption(trainer, start, commits, self._loop, finished=finished)
        self._wrap_loop()
        reuses_processes = state.num_train_epochs > 1 or args.eval_strategy != "no"
        if commits.loader.forgets_augmentations and reuses_processes:
            run.warn(
                "with dataloader_persistent_workers, a restart may draw random augmentations anew."
                " Unset it to get the same result as without a restart."
            )
        if obstacle := commits.begin(self._recovery):
            run.warn(f"with {obstacle}, a failure costs the steps since the last checkpoint")
        if start.folder and trainer.hp_search_backend is not None:
            search.report_again(trainer)
        return control

    def _wrap_loop(self) -> None:
        trainer, saves = self._trainer, self._saves
        methods: dict[str, Method] = {
            "get_batch_samples": self._fetch,
            "_maybe_log_save_evaluate": saves.follow_up,
            "_evaluate": self._evaluate_on_start,
            "_load_rng_state": self._load_random_state,
            "_load_best_model": self._load_best,
            "_finalize_training": self._summarize,
        }
        events: dict[str, Method] = {
            "on_epoch_begin": self._on_epoch_begin,
            "on_pre_optimizer_step": self._on_pre_optimizer_step,
            "on_step_end": self._on_step_end,
            "on_epoch_end": self._on_epoch_end,
            "on_log": saves.on_log,
            "on_prediction_step": saves.on_prediction_step,
            "on_save": saves.on_save,
            "on_train_end": self._on_train_end,
        }
        self._wrap(trainer, methods)
        self._wrap(trainer.callback_handler, events)

    def _wrap(self, owner: object, wrappers: Mapping[str, Method]) -> None:
        for name, wrapper in wrappers.items():
            if hasattr(owner, name):
                self._loop.enter_context(patching.wrapped(owner, name, wrapper))

    def _evaluate_on_start(self, evaluate: Method, *rest: Any, **options: Any) -> Any:
        """The first launch has done it, and a second one would count towards an early stop."""
        is_done = self._resumption.is_pending and self._start.folder
        return None if is_done else evaluate(*rest, **options)

    def _on_epoch_begin(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        if not (self._resumption.is_pending and self._resumption.epoch_had_ended()):
            control = call(args, state, control)
        self._commits.loader.note_opening()
        return control

    def _load_random_state(self, load: Method, checkpoint: str) -> None:
        """The Trainer would load it after the first fetch, which may have drawn from it."""
        if self._start.progress is None:
            load(checkpoint)

    def _fetch(self, fetch: Method, batches: Iterator[Any], *rest: Any, **options: Any) -> Any:
        resumption = self._resumption
        if resumption.is_pending and not resumption.run(self._end_step):
            return [], None
        self._run.watch_for_hangs(self._stepped)  # A first step may compile for long.
        self._commits.loader.note_fetch()
        batches = batches if resumption.batches is None else resumption.batches
        return fetch(self._bad_steps.admitted(batches), *rest, **options)

    def _on_pre_optimizer_step(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        def call_hooks() -> None:
            nonlocal control
            control = call(args, state, control)

        self._bad_steps.before_update(call_hooks, self._commits.withdraw)
        if not self._stepped:
            self._random_before_update = torch.get_rng_state()
        self._commits.before_update()
        return control

    def _on_step_end(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        now, loop = self._commits.progress, private.loop_variables(self._trainer)
        self._run.watch_for_hangs(False)
        now.stage, now.epoch = Stage.UPDATED, loop["epoch"]
        now.steps_in_epoch = loop["step"] // args.gradient_accumulation_steps + 1
        now.grad_norm, now.learning_rate = self._bad_steps.after_update(), loop["learning_rate"]
        self._commits.commit(is_last=self._stepped and not self._steps_have_effects)
        if not self._stepped:
            self._note_first_step()
            self._commits.is_behind = True
        self._commits.is_behind |= self._steps_have_effects
        return self._end_step(call)

    def _note_first_step(self) -> None:
        self._stepped = True
        events = "on_optimizer_step", "on_step_end"
        has_effects = any(map(private.is_custom, private.listeners(self._trainer, *events)))
        draws = not self._random_before_update.equal(torch.get_rng_state())
        self._steps_have_effects = any(self._run.gather(has_effects or draws))
        self._start.release()
        self._checkpoints.reserve_memory()
        self._run.log(self._trainer.state.global_step, {})

    def _end_step(self, call: Method | None = None) -> Any:
        """A resume has no ``call``."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        arguments = trainer.args, trainer.state, trainer.control
        control = call(*arguments) if call else type(handler).on_step_end(handler, *arguments)
        trainer.control, self._commits.progress.stage = control, Stage.STEP_ENDED
        self._saves.end_step(control, is_due=self._bad_steps.end_step())
        self._commits.is_behind |= not call
        return control

    def _on_epoch_end(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        now = self._commits.progress
        self._run.watch_for_hangs(False)
        if not self._resumption.end_epoch(control):
            control = call(args, state, control)
            now.stage, self._commits.is_behind = Stage.EPOCH_ENDED, True
            control.should_save |= now.save_at_epoch_end
            now.save_at_epoch_end = False
        control.should_save &= control.should_evaluate or self._saves.is_unsaved()
        return control

    def _load_best(self, load: Method) -> None:
        self._commits.end()
        self._checkpoints.load_best(load)

    def _summarize(self, summarize: Method, trial: Any, samples: Any, start_time: float) -> Any:
        """The summary counts the steps of all launches, so it gets their time too."""
        earlier_s = self._start.progress.seconds if self._start.progress else 0.0
        return summarize(trial, samples, start_time - earlier_s)

    def _on_train_end(self, call: Method, args: Any, state: Any, control: Any) -> Any:
        self._commits.end()
        self._checkpoints.name_best_for_script()
        return call(args, state, control)
