"""Finds the state that a ``fit`` resumes from, and has Lightning load it."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import torch

from outlast.integrations.lightning import hooks, rank_state
from outlast.integrations.lightning.frozen import copy_tree, modules_with_extra_state
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery, Restored, Shards
from outlast.integrations.run import RunClient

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
        recipe.resume_text(
            restored.shared["stage"]["recipe"], f"the snapshot of step {restored.step}"
        )
        return Resumption(run, restored)
    if (entry := run.latest()) is None:
        return None
    folder = run.fetch(entry, FILE)
    recipe.resume(folder, run.locate(entry))
    return Resumption(run, folder)


class Resumption:
    """The ranks' states and ``checkpoint`` are known after ``load``."""

    def __init__(self, run: RunClient, source: Restored | str) -> None:
        self._rank, self._workers, self._source = run.rank, run.world_size, source
        self._snapshot = source if isinstance(source, Restored) and source.is_sharded else None
        self.first: dict[str, Any] = {}  # Rank 0's state.
        self.own: dict[str, Any] | None = None
        self.inherited: list[dict[str, Any]] = []  # This rank's share of those that are gone.
        self.checkpoint: dict[str, Any] = {}

    @property
    def state(self) -> dict[str, Any]:
        return self.own or self.first

    @property
    def global_batch(self) -> dict[str, Any]:
        if isinstance(self._source, Restored):
            return dict(self._source.shared["stage"]["global_batch"])
        return dict(json.loads(_read(f"{self._source}/{BATCH_FILE}") or "{}"))

    def bypass_strategy(self, strategy: Any, patches: hooks.Patches) -> None:
        """A sharded snapshot's checkpoint has no weights or optimizers for Lightning to load."""
        if self._snapshot is not None:
            patches.set(strategy, "load_optimizer_state_dict", lambda _: None)
            model = strategy.lightning_module
            patches.set(strategy, "load_model_state_dict", functools.partial(_load_extras, model))
        elif isinstance(self._source, Restored) and not rank_state.is_replicated(strategy):
            raise self._source.misfit("a model that is not sharded")

    def load_shards(self, shards: Shards | None) -> None:
        """All ranks call it once the strategy is set up."""
        if (snapshot := self._snapshot) is not None:
            self._snapshot = None
            snapshot.load_shards(shards)

    def load(self, connector: Any, load_file: Callable[[str], None], *, weights_only: bool) -> None:
        source, self._source = self._source, ""
        if isinstance(source, Restored):
            stage = source.shared["stage"]
            ranks = [rank_state.unflatten(each) | stage for each in source.ranks]
            self.first, share = ranks[0], ranks[self._rank :: self._workers]
            if stage.get("logged_rows") is not None:
                self.first["rows"] = stage["logged_rows"]
            connector._ckpt_path, connector._loaded_checkpoint = None, source.shared["checkpoint"]
        else:
            read = functools.partial(torch.load, map_location="cpu", weights_only=weights_only)
            self.first = read(f"{source}/rank-0.pt")
            numbers = range(self._rank, self.first["position"]["world_size"], self._workers)
            share = [read(f"{source}/rank-{number}.pt") for number in numbers]
            load_file(f"{source}/{FILE}")
        self.own, self.inherited = share[0] if share else None, share[1:]
        self.checkpoint = copy_tree(connector._loaded_checkpoint)  # A hook may take keys out.


def _load_extras(model: Any, checkpoint: dict[str, Any], **_: Any) -> None:
    for key, module in modules_with_extra_state(model).items():
        if key in checkpoint["state_dict"]:
            module.set_extra_state(checkpoint["state_dict"][key])


def _read(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path) as file:
        return file.read()
