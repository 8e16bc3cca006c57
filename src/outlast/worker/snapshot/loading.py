"""``outlast.load``: a checkpoint's fields, in any process."""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from outlast.checkpoints.lookup import read_latest
from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import Field, Layout
from outlast.worker.snapshot import load_plan
from outlast.worker.state import per_rank
from outlast.worker.state.flat_state import GRADIENTS

Decoder = Callable[[dict[str, Field]], dict[str, Any]]


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a checkpoint, or of the one that a resume of a run would take, and ``step``.

    A module or an optimizer is its state dict. Tensors are whole and on the CPU. A field that
    differs between ranks is a list by rank. Every byte is checked, and no stored code runs.
    """
    return read_latest(os.fspath(path), _read)


def decode_fields(layouts: list[Layout], decode: Decoder) -> dict[str, Any]:
    parts = [layout.contents for layout in layouts]
    zero = [name for name, item in parts[0].own.items() if item.resize == "merge"]
    merged = {name: per_rank.merged([part.own[name] for part in parts]) for name in zero}
    fields = decode(_user_visible(parts[0].shared | merged))
    ranks = 1 + max(part.rank for part in parts)
    for part in parts:
        own = {name: item for name, item in part.own.items() if name not in merged}
        for name, value in decode(_user_visible(own)).items():
            fields.setdefault(name, [None] * ranks)[part.rank] = value
    return fields | {"step": layouts[0].contents.step}


def _user_visible(saved: dict[str, Field]) -> dict[str, Field]:
    """Drops the extras that only a resume needs, and keeps parameters that no module holds."""
    return {
        name: msgspec.structs.replace(
            item, extra={part: tree for part, tree in item.extra.items() if part == "parameters"}
        )
        for name, item in saved.items()
        if name != GRADIENTS
    }


def _read(reader: CheckpointReader) -> dict[str, Any]:
    by_file = reader.layouts()
    layouts = list(by_file.values())
    plan = load_plan.LoadPlan(layouts, lambda piece, _: load_plan.new_tensor(piece, "cpu"), {})
    fields = decode_fields(layouts, plan.decode)
    load_plan.read_from(reader, list(by_file), plan.reads)
    return fields
