"""Chooses what a loop on an ``Accelerator`` resumes from: a snapshot, a checkpoint, or neither."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from outlast.errors import UsageError
from outlast.integrations.accelerate.prepared import Prepared
from outlast.integrations.accelerate.turns import Record
from outlast.integrations.recipes import TrainingRecipe
from outlast.integrations.recovery import Recovery
from outlast.integrations.run import RunClient

_RANK_FILE = "loops-{}.pt"


@dataclass(frozen=True, slots=True)
class Resume:
    first: Record  # Rank 0's.
    own: Record
    load: Callable[[], object]  # Loads what all ranks share.

    def loop_at(self, depth: int) -> str | None:
        return self.entry_at(depth)["loop"] if depth < self.own["depth"] else None

    def entry_at(self, depth: int) -> Record:
        return dict(self.own[f"entry {depth}"])

    def turn_at(self, depth: int) -> Record:
        return dict(self.own[f"turn {depth}"])


def rank_file(folder: str, rank: int) -> str:
    return f"{folder}/{_RANK_FILE.format(rank)}"


def find_resume(
    run: RunClient,
    recovery: Recovery,
    recipe: TrainingRecipe,
    prepared: Prepared,
    origin: str | None,
) -> tuple[int, Resume | None]:
    """Returns the step to count on from, and what to restore. All ranks call it."""
    step, resume = 0, None
    entry = run.latest()
    if restored := recovery.restore():
        recipe.resume_text(restored.shared["recipe"], f"the snapshot of step {restored.step}")
        own = restored.ranks[run.rank % len(restored.ranks)]
        load = functools.partial(prepared.restore, restored)
        step, resume = restored.step, Resume(restored.ranks[0], own, load)
    elif entry:
        folder = run.fetch(entry, _RANK_FILE.format(0))
        recipe.resume(folder, run.locate(entry))
        rank = run.rank if os.path.exists(rank_file(folder, run.rank)) else 0
        first, own = (torch.load(rank_file(folder, n), weights_only=True) for n in (0, rank))
        step, resume = entry.step, Resume(first, own, functools.partial(prepared.load, folder))
    if origin is None:  # Otherwise the optimizer has the settings of the script's own checkpoint.
        recipe.add(prepared.optimizer_settings())
    recipe.add(prepared.model_settings())
    has_left_loop = resume is not None and resume.turn_at(0).get("ending") == "break"
    recipe.check_changes(finished=has_left_loop or run.place.is_left_behind, overshot=False)
    is_own = origin is not None and (
        resume is None or run.broadcast(resume.first["origin"] != origin)
    )
    if is_own and (resume or not run.training):
        run.refuse_own_checkpoint_after_rewind("has loaded a state by itself")
    if resume is None:
        return step, None
    if is_own:
        run.warn(
            "the script has resumed by itself, so it goes on from its own checkpoint and not from"
            f" the run's step {step}. Without its own loading, --attach would resume from there."
        )
        return step, None
    if origin is None and resume.first["origin"] is not None:
        raise UsageError(
            "this run began from a checkpoint that the script loaded by itself, and counts the"
            " turns of its loops from there. Have it load that again, or choose another --run-dir."
        )
    return step, resume
