"""Puts the fields of a save's stages and ranks together, for those who read it as a whole."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from outlast.checkpoints import stages
from outlast.checkpoints.shards import Field, Layout

# One field, or one for each stage or rank. None stands for one that lacks it.
Assembled = Field | list[Field | None]
SameTensor = Callable[[str, str], bool]
_TAGS_OF_TENSORS = ("tensor", "numpy", "device_tensor", "numpy_bytes")
_PARTS = ("refuse", "shards")  # Not ``PerRank``, and not replicas that have drifted apart.
_OWNER = re.compile(r"^([^.:'@]*)(@stage|\.rank)\d+")


def renamed(tree: Any, rename: Callable[[str], str]) -> Any:
    """The tree, with other names for its tensors."""
    if type(tree) is not dict:
        return [renamed(item, rename) for item in tree] if type(tree) is list else tree
    ((tag, body),) = tree.items()
    if tag not in _TAGS_OF_TENSORS:
        return {tag: renamed(body, rename)}
    return {tag: rename(body) if type(body) is str else [rename(body[0]), *body[1:]]}


def merge_zero(shards: list[Field], kept: set[int] | None = None) -> Field:
    """Merges an optimizer's ZeRO shards. With ``kept``, only the state of those parameters."""
    entries = [pair for shard in shards for pair in dict(shard.tree["dict"])["state"]["dict"]]
    state = {
        "dict": sorted((e for e in entries if kept is None or e[0] in kept), key=lambda e: e[0])
    }
    pairs = [[key, state if key == "state" else tree] for key, tree in shards[0].tree["dict"]]
    return msgspec.structs.replace(shards[0], tree={"dict": pairs})


class Assembly:
    """A module's parts make one state dict, unless they have different tensors under one name."""

    def __init__(self, layouts: list[Layout], same: SameTensor) -> None:
        self._same = same
        self._joined: dict[str, str] = {}  # What a stored tensor is called in a joined field.
        by_stage: dict[str, list[Field | None]] = {}
        by_rank: dict[str, list[Field | None]] = {}
        count, ranks = stages.count(layouts), 1 + max(each.contents.rank for each in layouts)
        for stage in range(count):
            parts = stages.parts_of(layouts, stage)
            zero = [name for name, item in parts[0].own.items() if item.resize == "merge"]
            merged = {name: merge_zero([part.own[name] for part in parts]) for name in zero}
            for name, item in (parts[0].shared | merged).items():
                by_stage.setdefault(name, [None] * count)[stage] = item
            for part in parts:
                for name in part.own.keys() - merged.keys():
                    by_rank.setdefault(name, [None] * ranks)[part.rank] = part.own[name]
        for name in by_rank.keys() & by_stage.keys():  # Only some stages' ranks differ in it.
            items = by_stage.pop(name)
            for part in (layout.contents for layout in layouts):
                by_rank[name][part.rank] = by_rank[name][part.rank] or items[part.stage]
        self.fields: dict[str, Assembled] = {}
        for name, items in by_stage.items():
            self.fields[name] = self._join(items) or items
        for name, items in sorted(by_rank.items()):
            parts_of_one = all(i.kind == "module" and i.resize in _PARTS for i in items if i)
            self.fields[name] = (parts_of_one and self._join(items)) or items

    def public_name(self, stored: str) -> str:
        """What an export calls a tensor. Equal tensors of several parts may get the same name."""
        return self._joined.get(stored) or re.sub(r"^([^.:'@]*)@stage", r"\1.stage", stored)

    def _join(self, items: list[Field | None]) -> Field | None:
        first, *others = present = [item for item in items if item is not None]
        if len(items) == 1:
            return first
        tree = first.tree
        if first.kind == "module" and all(_is_mapping(item.tree) for item in present):
            entries: dict[Any, Any] = {}
            for key, value in (pair for item in present for pair in _pairs(item.tree)):
                if not self._equal(entries.setdefault(key, value), value):
                    return None
            tree = {next(iter(tree)): [list(pair) for pair in entries.items()]}
        elif not all(self._equal(tree, item.tree) for item in others):
            return None
        for item in present:
            self._joined |= {name: _OWNER.sub(r"\1", name) for name in _names(item.tree)}
        return msgspec.structs.replace(first, tree=tree)

    def _equal(self, one: Any, other: Any) -> bool:
        if renamed(one, lambda _: "") != renamed(other, lambda _: ""):
            return False
        pairs = zip(_names(one), _names(other), strict=True)
        return all(ours == theirs or self._same(ours, theirs) for ours, theirs in pairs)


def _is_mapping(tree: Any) -> bool:
    return type(tree) is dict and next(iter(tree)) in ("dict", "ordered_dict")


def _pairs(tree: Any) -> list[Any]:
    pairs: list[Any] = next(iter(tree.values()))
    return pairs


def _names(tree: Any) -> list[str]:
    found: list[str] = []

    def note(name: str) -> str:
        found.append(name)
        return name

    renamed(tree, note)
    return found
