"""Writes a checkpoint through Lightning, whose ``CheckpointIO`` may return before it has."""

import contextlib
import functools
import json
import os
import time
import warnings
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

import torch

from outlast.checkpoints import folders
from outlast.core.checkpointing.retention import DEFAULT_KEEP
from outlast.errors import UsageError
from outlast.integrations.lightning.hooks import Patches
from outlast.integrations.lightning.resizing import GlobalBatch
from outlast.integrations.lightning.resumption import BATCH_FILE, FILE
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.run import RunClient
from outlast.protocol.entries import RetentionHint
from outlast.storage.factory import open_storage
from outlast.worker.heartbeat import heartbeat

PATIENCE_S = 60.0


class Saver:
    def __init__(
        self, trainer: Any, run: RunClient, recipe: TrainingRecipe, batch: GlobalBatch
    ) -> None:
        self._trainer, self._run, self._recipe, self._batch = trainer, run, recipe, batch
        self._load_options: dict[str, Any] = {}
        self._checks_loading = False

    def note_loading(self, options: dict[str, Any], *, weights_only: bool) -> None:
        """Says how a resume of this script loads a checkpoint."""
        self._load_options, self._checks_loading = options, weights_only

    def save(
        self,
        step: int,
        metrics: dict[str, Any],
        rank_state: dict[str, Any],
        checkpoint: dict[str, Any] | None = None,
    ) -> None:
        """Saves the Trainer's present state, unless ``checkpoint`` gives another."""
        to_check: list[BinaryIO] = []  # They are open, since the files may move meanwhile.

        def write(folder: str) -> None:
            path, rank_file = f"{folder}/{FILE}", f"{folder}/rank-{self._run.rank}.pt"
            torch.save(rank_state, rank_file)
            self._recipe.write(folder)
            self._write_checkpoint(path, checkpoint)
            if self._run.rank == 0:
                with open(f"{folder}/{BATCH_FILE}", "w") as file:
                    json.dump(self._batch.state_dict(), file)
                strategy = self._trainer.strategy
                if not self._run.is_pending(path):
                    load = functools.partial(strategy.load_checkpoint, path, **self._load_options)
                    wait_until_written(strategy, path, load)
                if self._checks_loading:
                    self._checks_loading = False
                    for name in filter(os.path.isfile, (rank_file, path)):
                        to_check.append(open(name, "rb"))  # noqa: SIM115

        try:
            self._run.save(step, metrics, RetentionHint(DEFAULT_KEEP), write)
        finally:
            for file in to_check:
                self._run.writer.then(functools.partial(_warn_unless_loadable, file))

    def _write_checkpoint(self, path: str, checkpoint: dict[str, Any] | None) -> None:
        """Replaces Lightning's stock writer by ``torch.save``, which can end in the background."""
        trainer, patches = self._trainer, Patches()
        is_stock = writes_with_torch(trainer.strategy)
        if checkpoint is not None:
            patches.set(
                trainer._checkpoint_connector, "dump_checkpoint", lambda _: dict(checkpoint)
            )
        if is_stock:
            io = trainer.strategy.checkpoint_io
            patches.set(io, "save_checkpoint", lambda state, file, **_: torch.save(state, file))
        try:
            with self._run.saving(os.path.dirname(path), background=is_stock):
                trainer.save_checkpoint(path, weights_only=False)
        finally:
            patches.undo()


def _warn_unless_loadable(file: BinaryIO) -> None:
    """Warns at the first save if a resume would fail, instead of at a restart days later."""
    with file:
        if not _is_complete_archive(file):
            return
        file.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            warnings.warn(
                f"this run will not be able to resume: its checkpoints hold {', '.join(unsafe)}"
                ", which torch refuses to load. Pass weights_only=False to fit().",
                stacklevel=1,
            )


def writes_with_torch(strategy: Any) -> bool:
    """Whether a checkpoint is one ``torch.save`` on rank 0, by Lightning's own writer."""
    io = strategy.checkpoint_io if _saves_through_io(strategy) else None
    return type(io).__name__ == "TorchCheckpointIO" and "save_checkpoint" not in vars(io)


def _saves_through_io(strategy: Any) -> bool:
    return bool(strategy.save_checkpoint.__qualname__.startswith("Strategy."))


def wait_until_written(strategy: Any, path: str, load: Callable[[], object]) -> None:
    """Call it on rank 0 after a save. ``load`` reads ``path`` as a resume would."""
    _finish_queued_saves(io := strategy._checkpoint_io)
    # It is sharded, so one rank cannot load it alone.
    if not _saves_through_io(strategy) and os.path.isdir(path):
        return
    writer = type(strategy if io is None else io).__name__
    seen, since, tried, problem = None, time.monotonic(), False, "it does not exist"
    while not _is_complete_archive(path):
        if (sizes := _sizes(os.path.dirname(path))) != seen:
            seen, since, tried = sizes, time.monotonic(), False
            heartbeat()
        elif os.path.exists(path) and not tried:
            try:
                load()
                return
            except Exception as error:
                tried, problem = True, f"loading it raises {error!r:.300}"
        elif time.monotonic() - since > PATIENCE_S:
            raise UsageError(
                f"{writer} has not written a whole {path}: {problem}, and nothing has"
                f" been written for {PATIENCE_S:g} s. With LightningCallback, a CheckpointIO must"
                " write to the path that it is given."
            )
        time.sleep(0.05)


def _finish_queued_saves(io: Any) -> None:
    """Waits for an ``AsyncCheckpointIO``, and raises its error now instead of at the next save."""
    while io is not None:
        if any(kind.__name__ == "AsyncCheckpointIO" for kind in type(io).__mro__):
            if io._executor is not None:
                io._executor.submit(int).result()
            if io._error is not None:
                raise io._error
        io = getattr(io, "checkpoint_io", None)


def _is_complete_archive(path: str | BinaryIO) -> bool:
    """Whether ``torch.save`` has finished: it writes the zip file's directory last."""
    with (
        contextlib.suppress(OSError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        return any(name.endswith("/data.pkl") for name in file.namelist())
    return False


def _sizes(folder: str) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError):  # A temporary file was renamed meanwhile.
        return folders.listing(open_storage(folder), "")
    return {}
