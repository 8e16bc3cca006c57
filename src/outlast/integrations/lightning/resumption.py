"""Finds the state that a ``fit`` resumes from, and has Lightning load it."""

import json
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from outlast.integrations.lightning import rank_state
from outlast.integrations.lightning.frozen import copy_tree
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery, Restored
from outlast.integrations.run import RunClient
from outlast.integrations.saving.handover import RECIPE

FILE = "checkpoint.ckpt"
BATCH_FILE = "global_batch.json"


def find(
    run: RunClient,
    recovery: Recovery | None,
    recipe: TrainingRecipe,
    is_cut_off: Callable[[dict[str, Any]], bool],
) -> "Resumption | None":
    """The snapshot in memory, or else the newest checkpoint.

    A checkpoint is committed only after all that ``ModelCheckpoint`` has saved before it.
    """
    restored = recovery.restore() if recovery else None
    if restored and is_cut_off(rank_state.unflatten(restored.ranks[0])["values"]["monitors"]):
        restored = None
        if run.rank == 0:
            run.warn(
                "the failure has cut off a file that ModelCheckpoint was writing. Training goes"
                " back to the last checkpoint, and writes that file again."
            )
    if restored is not None:
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/{RECIPE}", "w") as file:
                file.write(restored.shared["stage"]["recipe"])
            recipe.resume(folder, f"the snapshot of step {restored.step}")
        return Resumption(run.rank, restored)
    if (entry := run.latest()) is None:
        return None
    folder = run.fetch(entry, FILE)
    recipe.resume(folder, run.locate(entry))
    return Resumption(run.rank, folder)


def recipe_text(run: RunClient, recipe: TrainingRecipe) -> str:
    """The recipe's file, for a snapshot to carry. All ranks call it."""
    with tempfile.TemporaryDirectory() as folder:
        recipe.write(folder)
        return run.broadcast(_read(f"{folder}/{RECIPE}"))


class Resumption:
    """``first``, ``own`` and ``checkpoint`` are known after ``load``."""

    def __init__(self, rank: int, source: Restored | str) -> None:
        self._rank, self._source = rank, source
        self.first: dict[str, Any] = {}  # Rank 0's state.
        self.own: dict[str, Any] | None = None
        self.checkpoint: dict[str, Any] = {}

    @property
    def state(self) -> dict[str, Any]:
        return self.own or self.first

    @property
    def global_batch(self) -> dict[str, Any]:
        if isinstance(self._source, Restored):
            return dict(self._source.shared["stage"]["global_batch"])
        return dict(json.loads(_read(f"{self._source}/{BATCH_FILE}") or "{}"))

    def load(self, connector: Any, load_file: Callable[[str], None], *, weights_only: bool) -> None:
        source, self._source = self._source, ""
        if isinstance(source, Restored):
            stage = source.shared["stage"]
            ranks = [rank_state.unflatten(each) | stage for each in source.ranks]
            self.first, self.own = ranks[0], ranks[self._rank] if self._rank < len(ranks) else None
            if stage.get("logged_rows") is not None:
                self.first["rows"] = stage["logged_rows"]
            connector._ckpt_path, connector._loaded_checkpoint = None, source.shared["checkpoint"]
        else:
            self.first = torch.load(f"{source}/rank-0.pt", "cpu", weights_only=weights_only)
            if os.path.exists(path := f"{source}/rank-{self._rank}.pt"):
                self.own = torch.load(path, "cpu", weights_only=weights_only)
            load_file(f"{source}/{FILE}")
        self.checkpoint = copy_tree(connector._loaded_checkpoint)  # A hook may take keys out.


def _read(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path) as file:
        return file.read()
