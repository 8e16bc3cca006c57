"""The callback for Lightning's ``Trainer``, from ``lightning`` or ``pytorch_lightning``.

A checkpoint is exact only between two batches: after the validation and the schedulers, and before
the next fetch. Lightning has no hook there, so this wraps a few methods of its loops. Every private
name of Lightning's that we use is here, in ``lightning_position`` or in ``checkpoint_io``.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from outlast.core.checkpointing.retention import DEFAULT_KEEP
from outlast.errors import UsageError
from outlast.integrations import checkpoint_io, run, settings
from outlast.integrations.lightning_position import LoopPosition
from outlast.integrations.recipes import Role, Setting, SettingsByName, TrainingRecipe
from outlast.integrations.schedule import SaveSchedule, crossed
from outlast.platforms import flags
from outlast.protocol.entries import RetentionHint
from outlast.protocol.values import Cadence
from outlast.system.requirements import require_supported
from outlast.worker.heartbeat import heartbeat

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FILE = "checkpoint.ckpt"
_ADVICE = 'Set devices and num_nodes so that their product is that many, and strategy="ddp".'
_TRAINER_SETTINGS = {
    Role.APPLIED: (
        "accumulate_grad_batches gradient_clip_val gradient_clip_algorithm precision"
        " limit_train_batches overfit_batches"
    ),
    Role.LENGTH: "max_steps max_epochs",
}


def _imported() -> list[str]:
    return [name for name in _PACKAGES if name in sys.modules]


def _package() -> str:
    """The one that the script has imported, if it has yet."""
    installed = [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    return [*_imported(), *installed][0]


_Callback: Any = importlib.import_module(_package()).Callback


class LightningCallback(_Callback):  # type: ignore[misc]
    """Makes ``trainer.fit()`` resume the run at the exact batch, and save its checkpoints there.

    It saves every ``checkpoint_every`` (a number of steps, or a time such as ``"10m"``), after each
    validation, at a stop and at the end. The flag ``--checkpoint-every`` overrides the first.

    A training that the script has ended early stays ended, unless ``resume_after_early_stop``.
    Outside an Outlast run it does nothing.
    """

    def __init__(
        self, *, checkpoint_every: int | str = "5m", resume_after_early_stop: bool = False
    ) -> None:
        try:
            self._cadence = flags.cadence(str(checkpoint_every))
        except ValueError as error:
            raise UsageError(f"checkpoint_every is {error}, not {checkpoint_every!r}") from None
        self._resume_after_early_stop = resume_after_early_stop
        self._fit: _Fit | None = None
        # The script may have imported the other package since. In 2.5, each takes only its own.
        LightningCallback.__bases__ = tuple(sys.modules[name].Callback for name in _imported())

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and run.is_attached() and not trainer.fast_dev_run:
            unified = settings.is_from_package(trainer, "lightning")
            package = "lightning" if unified else "pytorch_lightning"
            require_supported("LightningCallback", "torch", package)
            self._fit = _Fit(
                trainer, self._cadence, resume_after_early_stop=self._resume_after_early_stop
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.begin()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.on_validation_start()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.on_validation_end()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        heartbeat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.end()
            self._fit = None


class _Fit:
    """One call of ``fit``."""

    def __init__(self, trainer: Any, cadence: Cadence, *, resume_after_early_stop: bool) -> None:
        self._trainer, self._cadence, self._resume_after_early_stop = (
            trainer,
            cadence,
            resume_after_early_stop,
        )
        self._run = run.RunClient(trainer.world_size, _ADVICE, str(trainer.default_root_dir))
        self._position = LoopPosition(trainer)
        self._wrapped: list[tuple[object, str]] = []
        self._resume: dict[str, Any] | None = None  # What this rank saved beside Lightning's file.
        self._skip_load_check = (
            False  # The script has passed weights_only=False, or has been warned.
        )
        self._first_step = self._step = self._saved_step = 0
        self._schedule = SaveSchedule(self._run, cadence, 0)
        self._recipe = TrainingRecipe(self._run)
        self._load_options: dict[str, Any] = {}
        self._before_validation: dict[str, Any] = {}
        self._validation_names: set[str] = set()
        self._validated_step: int | None = None
        # Lightning's signal handlers start a collective wherever a rank happens to be, and can
        # deadlock.
        trainer._signal_connector.register_signal_handlers = lambda: None
        self._wrap(trainer._checkpoint_connector, "resume_start", self._load)
        self._wrap(trainer.strategy, "setup", self._record_optimizers)
        self._wrap(trainer.fit_loop, "run", self._before_training)
        self._wrap(trainer.fit_loop, "_load_combined_loader_states", self._position.on_open)

    def begin(self) -> None:
        self._run.mark_trained()
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._first_step = self._step = self._saved_step = trainer.global_step
        self._schedule = SaveSchedule(self._run, self._choose_cadence(), trainer.global_step)
        self._wrap(loop, "on_advance_start", self._before_epoch)
        self._wrap(loop.epoch_loop, "on_run_start", self._position.on_reopen)
        self._wrap(loop.epoch_loop, "advance", self._before_batch)
        self._wrap(loop.epoch_loop, "on_advance_end", self._after_batch)
        self._wrap(loop, "on_run_end", self._after_training)
        # That warning is untrue here: the position in the epoch is restored.
        if self._resume is not None:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def end(self) -> None:
        for owner, name in self._wrapped:
            vars(owner).pop(name, None)
        if self._resume is not None and self._trainer.fit_loop.done:  # There was nothing left.
            self._run.mark_trained()
            if self._trainer.should_stop:
                self._run.explain_early_stop(self._trainer.global_step)
        self._run.close()

    def on_validation_start(self) -> None:
        self._before_validation = dict(self._trainer.callback_metrics)

    def on_validation_end(self) -> None:
        if not self._trainer.sanity_checking:
            before, now = self._before_validation, self._trainer.callback_metrics
            self._validation_names |= {name for name in now if now[name] is not before.get(name)}
            self._validated_step = self._trainer.global_step
            # It ran between two accumulated batches, so no checkpoint will carry its metrics.
            if self._validated_step == self._step > 0:
                self._run.log(self._step, self._metrics())

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., None]) -> None:
        """Replaces a method until ``end``. The wrapper gets the original, then the arguments."""
        if (method := getattr(owner, name, None)) is None:
            raise UsageError(
                f"this release of Lightning has no {type(owner).__name__}.{name}, which"
                " LightningCallback needs. It is tested with Lightning 2.5 and 2.6."
            )
        setattr(owner, name, lambda *arguments, **options: wrapper(method, *arguments, **options))
        self._wrapped.append((owner, name))

    def _load(self, load: Callable[..., None], path: Any = None, **options: Any) -> None:
        """The script's own ``ckpt_path`` is used only if the run has no checkpoint yet."""
        del self._trainer._checkpoint_connector.resume_start
        self._load_options = options
        has_weights_only = (
            "weights_only" in inspect.signature(load).parameters
        )  # 2.5 loads anything.
        self._skip_load_check = options.get("weights_only") is False or not has_weights_only
        if entry := self._run.latest():
            folder = self._run.fetch(entry, _FILE)
            path, rank_file = f"{folder}/{_FILE}", f"{folder}/rank-{self._run.rank}.pt"
            rank_file = rank_file if os.path.exists(rank_file) else f"{folder}/rank-0.pt"
            self._resume = resume = torch.load(
                rank_file, "cpu", weights_only=not self._skip_load_check
            )
            self._trainer.should_stop = (
                resume["stopped_early"] and not self._resume_after_early_stop
            )
            self._recipe.resume(folder, self._run.locate(entry))
        self._recipe.add(_settings_of(self._trainer))
        load(path, **options)

    def _record_optimizers(self, make: Callable[[Any], None], trainer: Any) -> None:
        """Records them as they are made, before a finetuning callback changes their groups."""
        make(trainer)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._recipe.add(settings.of_optimizers(trainer.optimizers, schedulers))

    def _before_training(self, train: Callable[[], None]) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        loop.setup_data()  # As ``train`` does first. A second call does nothing.
        if loop._combined_loader is not None and not trainer.reload_dataloaders_every_n_epochs:
            loaders = loop._combined_loader.flattened
            sizes = [settings.plain(getattr(loader, "batch_size", None)) for loader in loaders]
            datasets = [getattr(loader, "dataset", None) for loader in loaders]
            batch = {"batch_size": Setting(sizes if sizes[1:] else sizes[0], Role.APPLIED)}
            self._recipe.add(batch | settings.of_data(self._run, datasets))
        self._recipe.check_changes(
            finished=self._run.broadcast(self._resume is not None and loop.done),
            overshot=0 <= trainer.max_steps < trainer.global_step
            or 0 <= trainer.max_epochs < trainer.current_epoch,
        )
        train()

    def _choose_cadence(self) -> Cadence:
        flag = self._run.checkpoint_every
        if flag and self._cadence not in (flag, flags.cadence("5m")):
            self._run.warn(
                "--checkpoint-every is used, and not LightningCallback's checkpoint_every"
            )
        return flag or self._cadence

    def _before_epoch(self, start_epoch: Callable[[], None]) -> None:
        if self._resume is None:
            self._between_batches(mid_epoch=False)
        elif not self._resume["mid_epoch"]:
            self._restore()
        start_epoch()

    def _before_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._resume is not None:
            self._restore()
        else:
            self._between_batches(mid_epoch=True)
        self._position.on_fetch()
        advance(fetcher)

    def _after_batch(self, validate: Callable[[Any], None], fetcher: Any) -> None:
        self._defer_to_agreed_stop()
        validate(fetcher)
        self._defer_to_agreed_stop()

    def _defer_to_agreed_stop(self) -> None:
        """Clears a ``should_stop`` that the script's own signal handler has set.

        Lightning would take it for an early stop, and count the rest of the epoch as done.
        """
        if self._run.is_stopping():
            self._trainer.should_stop = False

    def _after_training(self, end_training: Callable[[], None]) -> None:
        end_training()
        if self._trainer.global_step > self._saved_step:
            self._save(mid_epoch=False)

    def _restore(self) -> None:
        resume, self._resume = self._resume, None
        assert resume is not None
        self._position.restore(resume["position"], mid_epoch=resume["mid_epoch"])
        self._run.drop_download()

    def _between_batches(self, *, mid_epoch: bool) -> None:
        heartbeat()
        step, last = self._trainer.global_step, self._step
        if step == last:  # Gradients are being accumulated, which no checkpoint holds.
            return
        self._step = step
        validated = (self._validated_step or 0) > self._saved_step
        if self._run.should_stop() or validated or self._schedule.is_due(step):
            self._save(mid_epoch=mid_epoch)
        elif last == self._first_step or crossed(last, step, self._trainer.log_every_n_steps):
            self._run.log(step, self._metrics())

    def _metrics(self) -> dict[str, Any]:
        """Leaves out an earlier step's validation metrics, which describe other weights."""
        fresh = self._validated_step == self._trainer.global_step
        metrics = self._trainer.callback_metrics.items()
        return {k: value for k, value in metrics if fresh or k not in self._validation_names}

    def _save(self, *, mid_epoch: bool) -> None:
        trainer = self._trainer
        final = trainer.should_stop and not self._run.is_stopping()
        rank_state = {
            "mid_epoch": mid_epoch,
            "stopped_early": bool(trainer.strategy.reduce_boolean_decision(final, all=True)),
            "position": self._position.state_dict(),
        }

        def write(folder: str) -> None:
            path, rank_file = f"{folder}/{_FILE}", f"{folder}/rank-{self._run.rank}.pt"
            torch.save(rank_state, rank_file)
            self._recipe.write(folder)
            trainer.save_checkpoint(path, weights_only=False)
            if self._run.rank == 0:
                load = functools.partial(
                    trainer.strategy.load_checkpoint, path, **self._load_options
                )
                checkpoint_io.wait_until_written(trainer.strategy, path, load)
                if not self._skip_load_check:
                    self._warn_unless_loadable(rank_file, path)

        self._run.save(trainer.global_step, self._metrics(), RetentionHint(DEFAULT_KEEP), write)
        self._saved_step = trainer.global_step
        self._schedule.note_save(self._saved_step)

    def _warn_unless_loadable(self, *paths: str) -> None:
        """Warns at the first save if a resume would fail, instead of at a restart days later."""
        self._skip_load_check = True
        for path in filter(checkpoint_io.is_complete_archive, paths):
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                warnings.warn(
                    f"this run will not be able to resume: its checkpoints hold {', '.join(unsafe)}"
                    ", which torch refuses to load. Pass weights_only=False to fit().",
                    stacklevel=1,
                )


def _settings_of(trainer: Any) -> SettingsByName:
    model = trainer.lightning_module
    found = settings.of_configurations(model)
    if not trainer.strategy.restore_checkpoint_after_setup:  # Otherwise they are sharded by now.
        found |= settings.of_parameters(model)
    found |= settings.of_hyperparameters("hparams", model.hparams)
    if trainer.datamodule is not None:
        found |= settings.of_hyperparameters("datamodule.hparams", trainer.datamodule.hparams)
    return found | settings.of_attributes(trainer, _TRAINER_SETTINGS)
