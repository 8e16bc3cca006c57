"""Chooses what a training resumes from, and has the Trainer begin at that place."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable
from typing import Any

from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from outlast.errors import UsageError
from outlast.integrations import patching, settings
from outlast.integrations.hugging_face import progress, snapshots
from outlast.integrations.hugging_face.checkpoints import STATE, Checkpoints
from outlast.integrations.hugging_face.global_batch import GlobalBatch
from outlast.integrations.hugging_face.progress import Progress, RankState, Stage
from outlast.integrations.hugging_face.snapshots import Snapshot
from outlast.integrations.recipes import Role, Setting, SettingsByName, TrainingRecipe
from outlast.integrations.recovery import Recovery, Restored
from outlast.integrations.run import RunClient
from outlast.integrations.saving.handover import RECIPE
from outlast.protocol.entries import CatalogEntry, RetentionHint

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


class Start:
    """Its patches of the Trainer last as long as ``stack``."""

    def __init__(
        self,
        trainer: Trainer,
        run: RunClient,
        recipe: TrainingRecipe,
        checkpoints: Checkpoints,
        stack: contextlib.ExitStack,
        *,
        resume_after_early_stop: bool,
    ) -> None:
        self._trainer, self._run, self._recipe = trainer, run, recipe
        self._checkpoints, self._stack = checkpoints, stack
        self._resume_after_early_stop = resume_after_early_stop
        self._entry: CatalogEntry | None = None
        self._snapshot: Snapshot | None = None
        self._batch_before: GlobalBatch | None = None
        self._was_at_last_step = self._stopped_early = self._overrides_early_stop = False
        self._has_settings = False
        self._steps_per_pass = 1
        self.folder: str | None = None  # None unless the run has something to resume from.
        self.step = 0
        self.progress: Progress | None = None  # None too for a checkpoint with no files of ours.
        self.first: RankState = {}  # Rank 0's state, and this rank's.
        self.own: RankState = {}
        self.knows_position = False  # Otherwise the Trainer works it out from the step.
        self.lost_a_save = False
        self.batch: GlobalBatch | None = None  # These two are known once the loader is made.
        self.steps_per_epoch: int | None = None

    def choose(self, recovery: Recovery) -> None:
        trainer, entry, restored = self._trainer, self._run.latest(), recovery.restore()
        if not (restored and self._take_snapshot(restored, entry)) and entry:
            self._take_checkpoint(entry)
        wrappers: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._make_loader,
            "set_initial_training_values": self._count_steps,
            "_load_callback_state": self._load_state,
        }
        for name, wrapper in wrappers.items():
            self._stack.enter_context(patching.wrapped(trainer, name, wrapper))
        if trainer.hp_search_backend is None:
            self._add_settings()
            return
        for name in ("_load_from_checkpoint", "get_train_dataloader"):
            self._stack.enter_context(patching.wrapped(trainer, name, self._add_settings_first))

    def check(self) -> bool:
        """Once all is loaded, refuses what cannot resume. Returns whether no step is left."""
        state = self._trainer.state
        if self.step and not state.global_step:
            raise UsageError(
                f"the run is at step {self.step}, and {type(self._trainer).__name__}.train"
                " starts from step 0: it must pass resume_from_checkpoint on to Trainer.train"
            )
        if state.trial_params:
            self._recipe.add(settings.of_hyperparameters("trial", state.trial_params))
        finished: bool = self._stopped_early or state.global_step >= state.max_steps > 0
        # With a length in epochs, more data raises max_steps. That does not count as a request to
        # train on.
        was_finished = self._was_at_last_step and not self._recipe.length_changed
        self._recipe.check_changes(
            finished=finished or was_finished, overshot=state.global_step > state.max_steps
        )
        if self._stopped_early and self._entry and self._trainer.hp_search_backend is None:
            self._run.explain_early_stop(state.global_step)
        if self._entry and self.progress and self.progress.in_output_dir:
            self._checkpoints.put_back(self._entry)
        self._checkpoints.look_for_best()
        return finished

    def release(self) -> None:
        """The Trainer has read all that it needs."""
        if self._trainer.args.auto_find_batch_size:  # It may begin again.
            return
        self.first = self.own = {}
        if self._snapshot and self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)  # A killed worker could not.
        self._run.drop_download()

    def _add_settings(self) -> None:
        trainer, self._has_settings = self._trainer, True
        data = settings.of_data(self._run, [trainer.train_dataset])
        self._recipe.add(_settings_of(trainer) | data)

    def _add_settings_first(self, method: Callable[..., Any], *rest: Any) -> Any:
        """A search's trial gets its model and its arguments only within ``train``."""
        if not self._has_settings:
            self._add_settings()
        return method(*rest)

    def _take_snapshot(self, restored: Restored, entry: CatalogEntry | None) -> bool:
        snapshot, saved_step = restored.shared, entry.step if entry else 0
        best = snapshot.best_step
        if best is not None and saved_step < best < restored.step:
            return False  # The checkpoint of the best weights is damaged, so train them again.
        self._snapshot, self.step, self.progress = snapshot, restored.step, snapshot.progress
        self.lost_a_save = snapshot.saved_step > saved_step
        self._checkpoints.saved_step, self._checkpoints.best_step = saved_step, best
        self.folder = self._stack.enter_context(snapshots.as_checkpoint(self._trainer, restored))
        self._recipe.resume_text(snapshot.recipe, f"the snapshot of step {restored.step}")
        self._batch_before = snapshot.progress.batch
        self._note_ending(snapshot.state["max_steps"], snapshot.progress.control)
        self.first = restored.ranks[0]
        self.own = progress.share_of(restored.ranks, self._run.rank, self._run.world_size)
        return True

    def _take_checkpoint(self, entry: CatalogEntry) -> None:
        run = self._run
        folder = self.folder = run.fetch(entry, STATE)
        self._entry, self.step, self.progress = entry, entry.step, progress.read(folder)
        self._checkpoints.saved_step = entry.step
        self._checkpoints.best_step = (entry.wish or RetentionHint()).best
        self._recipe.resume(folder, run.locate(entry))
        with open(f"{folder}/{STATE}") as file:
            state = json.load(file)
        if self.progress is None or self.progress.batch is None:
            control = state.get("stateful_callbacks", {}).get("TrainerControl", {})
            self._note_ending(state["max_steps"], control.get("args", {}))
            self._batch_before = _batch_in_recipe(folder)
            return
        self._note_ending(state["max_steps"], self.progress.control)
        self._batch_before = self.progress.batch
        self.first = progress.read_rank(folder, 0)
        if (workers := self.progress.batch.workers) == run.world_size:
            self.own = progress.read_rank(folder, run.rank)
        else:
            ranks = [progress.read_rank(folder, rank) for rank in range(workers)]
            self.own = progress.share_of(ranks, run.rank, run.world_size)

    def _note_ending(self, max_steps: int, control: dict[str, bool]) -> None:
        self._was_at_last_step = self.step >= max_steps
        ended_early = bool(control.get("should_training_stop")) and not self._was_at_last_step
        self._overrides_early_stop = bool(
            ended_early and self._entry and self._resume_after_early_stop
        )
        self._stopped_early = ended_early and not self._overrides_early_stop

    def _make_loader(self, make: Callable[[], Any]) -> Any:
        trainer, args = self._trainer, self._trainer.args
        if not args.auto_find_batch_size:  # transformers 4 takes the checkpoint's batch size.
            trainer._train_batch_size = args.train_batch_size
        per_device, accumulation = trainer._train_batch_size, args.gradient_accumulation_steps
        replicas = trainer.get_total_train_batch_size(args) // (per_device * accumulation)
        batch = GlobalBatch.of_script(args.world_size, replicas, per_device, accumulation)
        if before := self._batch_before:
            batch = self._continue_batch(batch, before)
        self.batch = batch

        def make_sampler(make: Callable[..., Any], *rest: Any, **options: Any) -> Any:
            if isinstance(sampler := make(*rest, **options), LengthGroupedSampler):
                sampler.batch_size = batch.grouped
            return sampler

        if batch.accumulation != accumulation:
            self._stack.enter_context(
                patching.replaced(args, "gradient_accumulation_steps", batch.accumulation)
            )
        if batch.grouped == per_device * batch.accumulation:
            return make()
        with patching.wrapped(trainer, "_get_train_sampler", make_sampler):
            return make()

    def _continue_batch(self, asked: GlobalBatch, before: GlobalBatch) -> GlobalBatch:
        try:
            batch = asked.continuing(before)
        except UsageError:
            if self._stopped_early or (self._was_at_last_step and not self._recipe.length_changed):
                return asked  # No step is left to take.
            raise
        if batch.accumulation != asked.accumulation and self._trainer.is_deepspeed_enabled:
            raise UsageError(
                f"this run takes {before.samples} samples in each step, and DeepSpeed's"
                f" accumulation is fixed. To resume, launch {before.workers} workers, or set"
                f" gradient_accumulation_steps to {batch.accumulation}."
            )
        if batch.accumulation != asked.accumulation and asked.workers != before.workers:
            self._run.warn(
                f"gradient_accumulation_steps is {batch.accumulation} on {batch.workers} workers,"
                f" and not the script's {asked.accumulation}, so that each step still takes"
                f" {batch.samples} samples"
            )
        return batch

    def _count_steps(self, count: Callable[..., Any], args: Any, loader: Any, *rest: Any) -> Any:
        values = count(args, loader, *rest)
        self._steps_per_pass = values[1]  # For a stream, the Trainer takes max_steps.
        self.steps_per_epoch = values[1] if has_length(loader) else None
        if (saved := self.progress) and saved.batch and self.batch:
            resized = saved.batch.workers != self.batch.workers
            same_epochs = saved.steps_per_epoch == self.steps_per_epoch
            same_steps = saved.batch.samples == self.batch.samples
            self.knows_position = same_steps and (same_epochs or resized)
            if self.knows_position and not same_epochs:
                self._run.warn(
                    f"an epoch has {self.steps_per_epoch} steps on {self.batch.workers} workers,"
                    f" and had {saved.steps_per_epoch}, because its end drops other batches"
                )
            if not self.knows_position:
                epoch, steps = divmod(self.step, values[1])
                stage = Stage.STEP_ENDED if saved.stage is Stage.EPOCH_ENDED else saved.stage
                self.progress = dataclasses.replace(
                    saved, epoch=epoch, steps_in_epoch=steps, stage=stage
                )
        return values

    def _load_state(self, load_callbacks: Callable[[], None]) -> None:
        """The Trainer has just read its state, and will next divide the step into epochs."""
        trainer, state = self._trainer, self._trainer.state
        if self._snapshot:
            state.log_history = list(self._snapshot.state["log_history"])
            state.best_metric = self._snapshot.state["best_metric"]
            state.stateful_callbacks = {
                name: each if each[1:] else each[0]
                for name, each in self._snapshot.progress.callbacks.items()
            } | {"TrainerControl": trainer.control.state()}
        load_callbacks()
        if self.folder is None:
            return
        saved = self.progress
        if not self._overrides_early_stop:  # Then the patience starts anew.
            states = saved.callbacks if saved else state.stateful_callbacks
            progress.restore_callbacks(trainer, states)
        if not (saved and self.knows_position):
            return
        # The division would pass over the end of an epoch that has had its last step, and would
        # miss a stream's passes. So for a moment the state holds a step that lies in our epoch.
        in_epoch = min(saved.steps_in_epoch, self._steps_per_pass - 1)
        state.global_step = saved.epoch * self._steps_per_pass + in_epoch

        def set_true_step(*arguments: Any) -> None:
            state.global_step = self.step
            del state.init_training_references
            state.init_training_references(*arguments)

        state.init_training_references = set_true_step


def _batch_in_recipe(folder: str) -> GlobalBatch | None:
    if not os.path.exists(path := f"{folder}/{RECIPE}"):
        return None
    with open(path) as file:
        recorded = json.load(file)
    workers, last = recorded["workers"], recorded["last"]
    sizes = last["per_device_train_batch_size"], last["gradient_accumulation_steps"]
    return GlobalBatch.of_script(workers, workers, *sizes)


def _settings_of(trainer: Trainer) -> SettingsByName:
    found = settings.of_configurations(trainer.model) | settings.of_parameters(trainer.model)
    found |= settings.of_attributes(trainer.args, _ARGUMENTS)
    if trainer.optimizer is not None:  # The script's own, which the arguments do not describe.
        return found | settings.of_optimizers([trainer.optimizer], [])
    optimizer = settings.plain(trainer.args.optim).removesuffix("_fused")
    return found | {"optim": Setting(optimizer, Role.STRUCTURAL)}
