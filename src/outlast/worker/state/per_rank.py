"""State that differs between ranks: detecting it, saving it, and giving each rank its part back."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from outlast.checkpoints import assembly, stages
from outlast.checkpoints.shards import Contents, Field, Resize
from outlast.errors import StateError
from outlast.worker.fields import optimizers
from outlast.worker.pytorch import torch_private
from outlast.worker.state.flat_state import GRADIENTS, FlatState
from outlast.worker.state.state_fields import StateFields

_RANK = re.compile(r"^([^.:'@]*)\.rank\d+")


def ranked_name(name: str, rank: int) -> str:
    """``model.weight`` becomes ``model.rank3.weight``."""
    return stages.marked_name(name, f".rank{rank}")


def plain_name(name: str, live: FlatState) -> str:
    """A stored tensor's name in the live state."""
    if (unstaged := stages.plain_name(name)) != name:
        return unstaged
    return name if name in live.tensors else _RANK.sub(r"\1", name)


def renamed(item: Field, names: dict[str, str], resize: Resize) -> Field:
    def walk(tree: Any) -> Any:
        return assembly.renamed(tree, lambda name: names.get(name, name))

    extra = {part: walk(tree) for part, tree in item.extra.items()}
    return msgspec.structs.replace(item, tree=walk(item.tree), extra=extra, resize=resize)


def own_fields(state_fields: StateFields, flat: FlatState) -> dict[str, Resize]:
    """The fields that each rank saves for itself, and what a resize does with each."""
    found: dict[str, Resize] = dict.fromkeys(flat.own, "keep")
    found |= {name: how for name, how in state_fields.differing.items() if name in flat.shared}
    found |= {
        name: "merge"
        for name in flat.shared
        if torch_private.is_zero(state_fields.values.get(name))
    }
    for name in flat.sharded:
        if found.get(flat.field_of[name]) not in (None, "merge"):
            found[flat.field_of[name]] = "shards"
    return found | ({GRADIENTS: "mean"} if GRADIENTS in flat.own else {})


def is_divided(state_fields: StateFields, flat: FlatState) -> bool:
    """Whether it takes several ranks to make up the state, so that no peer can restore another."""
    own = own_fields(state_fields, flat).values()
    return bool(flat.sharded) or flat.partition.stages > 1 or any(how != "keep" for how in own)


# Detecting.


def mark_differing(state_fields: StateFields, flat: FlatState, names: list[str]) -> list[str]:
    """From now on each rank saves these fields for itself. Returns those that are newly marked."""
    found = set(names) & flat.shared.keys()
    # A field that refers to another's tensor would otherwise get rank 0's.
    ties = {(flat.field_of[alias], flat.field_of[first]) for alias, first in flat.aliases.items()}
    while more := {one for one, other in ties if other in found} - found:
        found |= more
    new = sorted(found - state_fields.differing.keys())
    differing = state_fields.differing | {
        name: "refuse" if flat.shared[name].kind != "value" or has_weights(flat, name) else "first"
        for name in new
    }
    # Replicas that DDP keeps together differ only by rounding, on unlike hardware say.
    if any(_is_replica(state_fields, state_fields.values.get(name)) for name in differing):
        differing |= {name: "first" for name in differing if flat.shared[name].kind != "object"}
    state_fields.differing = differing  # type: ignore[assignment]
    return new


def refusal(state_fields: StateFields, flat: FlatState, *, resizable: bool) -> str | None:
    """Why this job could not give each rank its own state back, or None if it can."""
    own = own_fields(state_fields, flat)
    for name, how in own.items():
        if (
            how != "first"
            and name in state_fields.declared
            and state_fields.declared[name].overwritten
        ):
            return (
                f"State field {name!r} has come to differ between ranks, but all of them began"
                " with rank 0's values in place of their own. If each rank holds another part,"
                " such as an expert or a stage, wrap it and its optimizer in outlast.PerRank. If"
                " they are replicas, seed all ranks alike. Then start in a new run folder"
            )
    for name, how in own.items():
        if resizable and how in ("refuse", "shards"):
            advice = _advice(how, "Give it a fixed size")
            return f"{_unfit(name, how)}, and this job may change its size. {advice}"
    if resizable and not flat.partition.resizable:
        name = next(name for name, item in flat.fields.items() if item.kind == "module")
        advice = "Give it a fixed size, or give Data the mesh of each stage's ranks"
        return f"{_unfit(name, 'refuse')}, and this job may change its size. {advice}"
    return None


def differing_warning(names: list[str]) -> str:
    return (
        f"not all ranks have the same {', '.join(names)}. Each saves its own and gets it back, so a"
        " worker's death now costs the steps since the last snapshot"
    )


def has_weights(flat: FlatState, field: str) -> bool:
    return any(flat.field_of[name] == field for name in flat.weights)


def _is_replica(state_fields: StateFields, value: Any) -> bool:
    if not isinstance(value, torch.nn.Module):
        return False
    trained = {id(weight) for weight in value.parameters() if weight.requires_grad}
    return bool(trained) and trained <= state_fields.reduced


# Restoring.


def select(
    state_fields: StateFields,
    ranks: list[int],
    read: Callable[[list[int]], list[Contents]],
    rank: int,
    size: int,
    saved_size: int,
) -> tuple[Contents, dict[str, Field]]:
    """Returns the first part of this rank's stage, and this rank's own fields.

    ``ranks`` have saved that stage's parts. ``read`` is called once, with positions in that list.
    """
    partition, resized = state_fields.partition, size != saved_size
    # After a resize, a rank's number may have belonged to another stage.
    former = dict(zip(partition.peers, sorted(ranks), strict=False))
    was = former.get(rank) if partition.peers else rank
    ours = [ranks.index(was)] if was is not None and was in ranks else []
    position, peers = partition.share(rank, ()) if partition.peers else (rank, size)
    inherited = (list(range(position, len(ranks), peers)) or [0]) if resized else []
    first, *parts = read([0, *ours, *inherited])
    own = dict(parts.pop(0).own) if ours else {}
    for name, item in first.own.items():
        if item.resize == "merge":
            kept = optimizers.held_indices(state_fields.values.get(name))
            own[name] = assembly.merge_zero([item], kept)
        elif (
            not resized
            or item.resize in ("keep", "mean")
            or (name in state_fields.per_rank and item.resize != "shards")
        ):
            continue
        elif item.resize == "first":
            own[name] = item
        else:
            advice = _advice(item.resize, f"Resume on {saved_size} workers")
            raise StateError(f"{_unfit(name, item.resize)}, and there are {size} now. {advice}")
    if resized:  # DDP averages over the ranks, and that average must stay.
        own.pop(GRADIENTS, None)
        for part in parts:
            if GRADIENTS in part.own:
                own[f"{GRADIENTS}{part.rank}"] = part.own[GRADIENTS]
    return first, own


def gradient_share(rank: int, size: int, saved_size: int) -> float:
    """The factor for the gradients from ``select``. A rank that is new gets zeros."""
    return size / saved_size if rank < saved_size else 0


def _unfit(name: str, how: Resize) -> str:
    what = "holds each rank's own shards" if how == "shards" else "differs between ranks"
    return f"State field {name!r} {what}, so it fits only as many workers as it has now"


def _advice(how: Resize, first: str) -> str:
    wrap = ", or wrap the field in outlast.PerRank if a new rank may begin with the script's value"
    return first + wrap * (how == "refuse")
