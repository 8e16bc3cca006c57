"""``outlast.load``: a checkpoint's fields, in any process."""

import os
from collections.abc import Callable
from typing import Any

from outlast.checkpoints.finding import read_latest
from outlast.checkpoints.manifest import CheckpointReader
from outlast.checkpoints.shards import Field, Layout
from outlast.worker import assembly

Decoder = Callable[[dict[str, Field]], dict[str, Any]]


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a checkpoint, or of the one that a resume of a run would take, and ``step``.

    A module or an optimizer is its state dict. Tensors are whole and on the CPU. A ``PerRank``
    field is a list by rank. Every byte is checked, and no stored code runs.
    """
    return read_latest(os.fspath(path), _read)


def decode_fields(layouts: list[Layout], decode: Decoder) -> dict[str, Any]:
    fields = decode(layouts[0].contents.shared)
    ranks = 1 + max(layout.contents.rank for layout in layouts)
    for layout in layouts:
        for name, value in decode(layout.contents.own).items():
            fields.setdefault(name, [None] * ranks)[layout.contents.rank] = value
    return fields | {"step": layouts[0].contents.step}


def _read(reader: CheckpointReader) -> dict[str, Any]:
    by_file = reader.layouts()
    layouts = list(by_file.values())
    plan = assembly.Assembly(layouts, lambda piece, _: assembly.new_tensor(piece, "cpu"), {})
    fields = decode_fields(layouts, plan.decode)
    assembly.read_from(reader, list(by_file), plan.wants)
    return fields
