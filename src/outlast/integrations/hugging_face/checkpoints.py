"""Puts the Trainer's checkpoints into the run as well as ``output_dir``, and finds the best."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer

from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.integrations import patching
from outlast.integrations.hugging_face import private
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery.shards import saved_parameters
from outlast.integrations.run import RunClient
from outlast.integrations.saving import links
from outlast.integrations.saving.writer import saved_sizes
from outlast.protocol.entries import CatalogEntry, RetentionHint
from outlast.storage.base import is_url
from outlast.worker.heartbeat import progress

STATE = "trainer_state.json"
_NO_WEIGHTS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|outlast_).*|.*\.(json|txt|md)"
)
# What the Trainer leaves out under save_only_model. The last four are FSDP's and DeepSpeed's.
_FOR_RESUMING = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|pytorch_model_fsdp|global_step\d|zero_to_fp32).*|latest"
)
_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")


class Checkpoints:
    """Every rank makes the same calls."""

    def __init__(self, trainer: Trainer, run: RunClient, recipe: TrainingRecipe) -> None:
        self._trainer, self._run, self._recipe = trainer, run, recipe
        links.copy_on_write()
        self.output_dir: str = trainer.args.output_dir  # A search has one for each trial.
        self.saved_step = 0
        self.best_step: int | None = None
        self._best_is_in_output_dir = self._best_is_under_way = False

    def folder(self, step: int) -> str:
        return os.path.join(self.output_dir, f"checkpoint-{step}")

    def put_back(self, entry: CatalogEntry) -> None:
        self._run.put_back(entry, self.folder(entry.step), self._stays)

    def look_for_best(self) -> None:
        """After a resume, ``output_dir`` may no longer have it."""
        if self.best_step is not None:
            there = self._run.broadcast(os.path.isdir(self.folder(self.best_step)))
            self._best_is_in_output_dir = there
            self._name_best()

    def reserve_memory(self) -> None:
        """After the first step, so that the first save is as quick as the later ones."""
        trainer, args = self._trainer, self._trainer.args
        if (
            args.should_save
            and args.save_strategy != "no"
            and not trainer.is_fsdp_enabled
            and self._is_written_later
        ):
            weights = saved_parameters(trainer.model).values()
            self._run.writer.reserve(saved_sizes(weights, [trainer.optimizer]))

    @property
    def _is_written_later(self) -> bool:
        """Not if the save may read its own files."""
        trainer = self._trainer
        overrides = any(private.is_custom(getattr(type(trainer), name)) for name in _SAVING_METHODS)
        return not (trainer.args.push_to_hub or trainer.is_deepspeed_enabled or overrides)

    @contextlib.contextmanager
    def writing(self, *, in_output_dir: bool) -> Iterator[None]:
        """Around ``_save_checkpoint``. One for the run alone is not pushed, and displaces none."""
        trainer, args = self._trainer, self._trainer.args
        folder, best = self.folder(trainer.state.global_step), trainer.state.best_model_checkpoint
        if trainer.state.global_step == self.saved_step:
            self._run.find(self.saved_step)  # A step can have only one checkpoint under way.
        saving = self._run.saving(folder, background=self._is_written_later)
        with saving, contextlib.ExitStack() as stack:
            if not in_output_dir:
                stack.enter_context(patching.replaced(args, "save_total_limit", None))
                stack.enter_context(patching.replaced(args, "push_to_hub", False))
            elif (limit := args.save_total_limit or 0) > 0 and (later := self._count_later()):
                stack.enter_context(patching.replaced(args, "save_total_limit", limit + later))
            yield
            if args.hub_strategy in ("checkpoint", "all_checkpoints"):
                trainer._finish_current_push()  # It reads the folder, which is about to change.
            if args.save_only_model:
                os.makedirs(folder, exist_ok=True)
                trainer._save_optimizer_and_scheduler(folder)
                trainer._save_scaler(folder)
                trainer._save_rng_state(folder)
        trainer.state.best_model_checkpoint = best
        if any(self._run.gather(any(map(_may_read_files, private.listeners(trainer, "on_save"))))):
            self._run.wait_for_files()

    def _count_later(self) -> int:
        """The folders of later steps, which a rewind leaves in ``output_dir``.

        Where files have no true times, the Trainer would keep those and delete the new one.
        """
        names = os.listdir(self.output_dir) if os.path.isdir(self.output_dir) else []
        matches = (re.fullmatch(r"checkpoint-(\d+)", name) for name in names)
        return sum(int(match[1]) > self._trainer.state.global_step for match in matches if match)

    def upload(self, metrics: dict[str, Any], *, in_output_dir: bool, may_be_best: bool) -> None:
        """Raises ``Stop`` if the job is stopping."""
        args, state = self._trainer.args, self._trainer.state
        step = self.saved_step = state.global_step
        folder = self.folder(step)
        if may_be_best and state.best_global_step == step:
            self.best_step, self._best_is_in_output_dir = step, in_output_dir
            self._best_is_under_way = True
        self._name_best()
        if args.should_save and os.path.exists(f"{folder}/{STATE}"):
            state.save_to_json(f"{folder}/{STATE}")
        limit, metric = args.save_total_limit, args.metric_for_best_model
        retention = RetentionHint(
            limit if limit and limit > 0 else None,
            self.best_step,
            metric=metric and f"eval_{metric.removeprefix('eval_')}",
        )
        self._recipe.write(folder)
        require = functools.partial(_require_complete, folder)
        keep = self._stays if in_output_dir else None
        self._run.upload(step, metrics, retention, folder, require, keep=keep)

    def await_best(self) -> None:
        """Before the weights change. No survivor could save the best ones again after that."""
        if self._best_is_under_way and self.best_step is not None:
            with progress.saving():
                self._run.find(self.best_step)
        self._best_is_under_way = False

    def load_best(self, load: Callable[[], None]) -> None:
        """Loads the run's best checkpoint, or else the one that the script's own names."""
        state = self._trainer.state
        if self.best_step is None:
            load()
            return
        try:
            if (entry := self._run.find(self.best_step)) is None:
                raise CheckpointError("the run does not have it any more")
            self._run.check(entry)
            state.best_model_checkpoint = self._run.fetch(entry, STATE)
        except Unreadable:
            raise
        except CheckpointError as error:
            raise UsageError(
                "load_best_model_at_end cannot load the best checkpoint, of step"
                f" {self.best_step}: {error}. Restore it and launch again, or unset"
                " load_best_model_at_end to end with the last weights."
            ) from None
        load()
        if self._best_is_in_output_dir:
            self._name_best()

    def name_best_for_script(self) -> None:
        if self.best_step is not None and not self._best_is_in_output_dir:
            entry = self._run.find(self.best_step)
            self._trainer.state.best_model_checkpoint = entry and self._run.locate(entry)

    def _name_best(self) -> None:
        """The Trainer spares the best in ``output_dir`` only under its own name for it."""
        if self.best_step is None:
            return
        path: str | None = self.folder(self.best_step)
        if not self._best_is_in_output_dir:
            path = self._run.destination(self.best_step)
            if is_url(path) and not self._trainer.args.load_best_model_at_end:
                path = None  # The Trainer would look for it on the disk.
        self._trainer.state.best_model_checkpoint = path

    def _stays(self, name: str) -> bool:
        if name.startswith("outlast_"):
            return False
        return not (self._trainer.args.save_only_model and _FOR_RESUMING.fullmatch(name))


def _may_read_files(on_save: Any) -> bool:
    """The callbacks for W&B and MLflow read a checkpoint only if they are to upload it."""
    fields = getattr(getattr(on_save, "__self__", None), "__dict__", {})
    if private.is_custom(on_save):
        return True
    if "_wandb" in fields:
        return bool(fields["_log_model"].is_enabled)
    return bool(fields.get("_log_artifacts", True))


def _require_complete(folder: str, names: set[str]) -> None:
    if STATE not in names or all(map(_NO_WEIGHTS.fullmatch, names)):
        lacking = "weights" if STATE in names else STATE
        raise UsageError(
            f"the Trainer has saved no {lacking} in {folder}, so the run could not resume from it"
        )
