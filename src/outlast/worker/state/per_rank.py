"""State that differs between ranks: detecting it, saving it, and giving each rank its part back."""

import re
from typing import Any

import msgspec
import torch
import xxhash

from outlast.checkpoints.shards import Field, Layout, Resize
from outlast.errors import StateError
from outlast.worker.fields import optimizers
from outlast.worker.pytorch import torch_private
from outlast.worker.state import digests
from outlast.worker.state.flat_state import GRADIENTS, FlatState
from outlast.worker.state.state_fields import InitialDigest, StateFields

_FIELD = re.compile(r"[^.:']*")
_RANK = re.compile(r"^([^.:']*)\.rank\d+")
_TAGS_OF_TENSORS = ("tensor", "numpy", "device_tensor", "numpy_bytes")


def ranked_name(name: str, rank: int) -> str:
    """``model.weight`` becomes ``model.rank3.weight``."""
    return _FIELD.sub(rf"\g<0>.rank{rank}", name, count=1)


def plain_name(name: str, live: FlatState) -> str:
    return name if name in live.tensors else _RANK.sub(r"\1", name)


def renamed(item: Field, names: dict[str, str], resize: Resize) -> Field:
    def walk(tree: Any) -> Any:
        if type(tree) is not dict:
            return list(map(walk, tree)) if type(tree) is list else tree
        ((tag, body),) = tree.items()
        if tag not in _TAGS_OF_TENSORS:
            return {tag: walk(body)}
        return {
            tag: names.get(body, body)
            if type(body) is str
            else [names.get(body[0], body[0]), *body[1:]]
        }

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
    """Whether it takes all ranks to make up the state, so that no peer can restore another."""
    return bool(flat.sharded) or any(
        how != "keep" for how in own_fields(state_fields, flat).values()
    )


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
        name: "refuse" if flat.shared[name].kind != "value" or _has_weights(flat, name) else "first"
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
    return None


def differing_warning(names: list[str]) -> str:
    return (
        f"not all ranks have the same {', '.join(names)}. Each saves its own and gets it back, so a"
        " worker's death now costs the steps since the last snapshot"
    )


def initial_digests(flat: FlatState) -> dict[str, InitialDigest]:
    found, random_state = {}, xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())
    for name, (structure, names) in digests.compared(flat).items():
        item, identity = flat.shared[name], structure
        if item.kind == "optimizer":
            identity = optimizers.checksum(item.members)
            names = [each for each in names if each in flat.weights]
        elif item.kind == "object":  # Integer tensors hold a position or a generator's state.
            integers = [each for each in names if not flat.tensors[each].is_floating_point()]
            exact = digests.tensors_digest(flat, integers)
            identity = digests.plain_digest(flat, name, structure ^ exact)
        # The ranks have yet to agree on the order of an optimizer's parameters.
        found[name] = InitialDigest(
            identity, digests.tensors_digest(flat, names, sorted), random_state
        )
    return found


def compare_initial(
    state_fields: StateFields, flat: FlatState, by_rank: list[dict[str, InitialDigest]]
) -> list[str]:
    """Decides which fields keep each rank's initial value, and returns them.

    The rest get rank 0's.
    """
    kept = []
    for name, item in flat.shared.items():
        seen = [digests_of_rank[name] for digests_of_rank in by_rank if name in digests_of_rank]
        differs = len({digests_of_rank.identity for digests_of_rank in seen}) > 1
        if differs and item.kind == "module":
            raise StateError(
                f"State field {name!r} has other parameters, or lies on another device mesh, from"
                " rank to rank. If each rank holds another part, such as an expert or a stage,"
                " wrap it and its optimizer in outlast.PerRank"
            )
        is_scheduler = isinstance(state_fields.values[name], torch.optim.lr_scheduler.LRScheduler)
        if differs and item.kind != "value" and not is_scheduler:
            kept.append(name)
        elif len({(each.identity, each.values) for each in seen}) > 1 and _has_weights(flat, name):
            state_fields.declared[name].overwritten = True
            if item.kind == "module" and len({each.random_state for each in seen}) == 1:
                state_fields.built_by_rank.add(name)
    return mark_differing(state_fields, flat, kept)


def check_overwritten(state_fields: StateFields) -> None:
    """Call it after the first step. Refuses a module of which each rank has lost its own weights.

    Experts that all start from rank 0's can get equal gradients for ever, so no digest would ever
    show them. They are known by first weights that differ with the rank, and not with the seed.
    DDP would have replaced those too, so a module that it wraps is meant to be a replica.
    """
    values = state_fields.values
    found = [value for value in values.values() if isinstance(value, torch.optim.Optimizer)]
    trained = {id(p) for each in found for group in each.param_groups for p in group["params"]}
    for name in sorted(state_fields.built_by_rank):
        weights = {id(weight) for weight in values[name].parameters() if weight.requires_grad}
        if weights & trained and not weights & state_fields.reduced:
            raise StateError(
                f"State field {name!r} was built with other weights on each rank, although the"
                " ranks were seeded alike, and all have been given rank 0's. If each rank holds"
                " another part, such as an expert or a stage, wrap it and its optimizer in"
                " outlast.PerRank. If they are replicas, build or load the same weights on all"
            )
    state_fields.built_by_rank.clear()


def _has_weights(flat: FlatState, field: str) -> bool:
    return any(flat.field_of[name] == field for name in flat.weights)


def _is_replica(state_fields: StateFields, value: Any) -> bool:
    if not isinstance(value, torch.nn.Module):
        return False
    trained = {id(weight) for weight in value.parameters() if weight.requires_grad}
    return bool(trained) and trained <= state_fields.reduced


# Restoring.


def select(
    state_fields: StateFields, layouts: list[Layout], rank: int, size: int
) -> dict[str, Field]:
    """Picks this rank's own fields from the parts of a save."""
    parts = [layout.contents for layout in layouts]
    own = dict(next((part.own for part in parts if part.rank == rank), {}))
    for name, item in parts[0].own.items():
        if item.resize == "merge":
            kept = optimizers.held_indices(state_fields.values.get(name))
            own[name] = merged([part.own[name] for part in parts], kept)
        elif (
            size == len(parts)
            or item.resize in ("keep", "mean")
            or (name in state_fields.per_rank and item.resize != "shards")
        ):
            continue
        elif item.resize == "first":
            own[name] = item
        else:
            advice = _advice(item.resize, f"Resume on {len(parts)} workers")
            raise StateError(f"{_unfit(name, item.resize)}, and there are {size} now. {advice}")
    if size != len(parts):  # DDP averages over the ranks, and that average must stay.
        own.pop(GRADIENTS, None)
        for part in parts[rank::size] or parts[:1]:
            if GRADIENTS in part.own:
                own[f"{GRADIENTS}{part.rank}"] = part.own[GRADIENTS]
    return own


def gradient_share(rank: int, size: int, saved_size: int) -> float:
    """The factor for the gradients from ``select``. A rank that is new gets zeros."""
    return size / saved_size if rank < saved_size else 0


def merged(shards: list[Field], kept: set[int] | None = None) -> Field:
    """Merges an optimizer's ZeRO shards. With ``kept``, only the state of those parameters."""
    entries = [pair for shard in shards for pair in dict(shard.tree["dict"])["state"]["dict"]]
    state = {
        "dict": sorted((e for e in entries if kept is None or e[0] in kept), key=lambda e: e[0])
    }
    pairs = [[key, state if key == "state" else tree] for key, tree in shards[0].tree["dict"]]
    return msgspec.structs.replace(shards[0], tree={"dict": pairs})


def _unfit(name: str, how: Resize) -> str:
    what = "holds each rank's own shards" if how == "shards" else "differs between ranks"
    return f"State field {name!r} {what}, so it fits only as many workers as it has now"


def _advice(how: Resize, first: str) -> str:
    wrap = ", or wrap the field in outlast.PerRank if a new rank may begin with the script's value"
    return first + wrap * (how == "refuse")
