"""``outlast.load``: a checkpoint's fields, in any process."""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from outlast.checkpoints.export import WholeTensors
from outlast.checkpoints.lookup import read_latest
from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import Field
from outlast.worker.snapshot import load_plan

Decoder = Callable[[dict[str, Field]], dict[str, Any]]


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a checkpoint, or of the one that a resume of a run would take, and ``step``.

    A module or an optimizer is its state dict. Tensors are whole and on the CPU. The parts of a
    model make one state dict if their names allow it. Any other field that differs between stages
    or ranks is a list of them. Every byte is checked, and no stored code runs.
    """
    return read_latest(os.fspath(path), _read)


def decode_fields(source: WholeTensors, decode: Decoder) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, saved in source.assembly.fields.items():
        if isinstance(saved, Field):
            fields |= decode(_user_visible({name: saved}))
            continue
        for index, item in enumerate(saved):
            for key, value in decode(_user_visible({name: item} if item else {})).items():
                fields.setdefault(key, [None] * len(saved))[index] = value
    return fields | {"step": source.layouts[0].contents.step}


def _user_visible(saved: dict[str, Field]) -> dict[str, Field]:
    """Drops the fields and extras that only a resume needs. Parameters outside modules stay."""
    return {
        name: msgspec.structs.replace(
            item, extra={part: tree for part, tree in item.extra.items() if part == "parameters"}
        )
        for name, item in saved.items()
        if not name.startswith("outlast-")
    }


def _read(reader: CheckpointReader) -> dict[str, Any]:
    source = WholeTensors(reader)
    index = load_plan.TileIndex(source.layouts)
    plan = load_plan.LoadPlan(index, lambda p, _: load_plan.new_tensor(p, "cpu"), {})
    fields = decode_fields(source, plan.decode)
    load_plan.read_from(reader, dict(enumerate(source.files)), plan.reads)
    return fields
