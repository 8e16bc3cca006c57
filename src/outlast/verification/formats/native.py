"""Outlast's own checkpoints: every file by ``outlast.json``, and a state's tensors as well."""

import base64
import bisect
import functools
import itertools
import re
from collections import defaultdict
from typing import Any

import xxhash

from outlast.checkpoints import shards, stages
from outlast.checkpoints.manifest import MANIFEST, CheckpointReader, Manifest
from outlast.checkpoints.tiles import tiling_fault
from outlast.errors import CheckpointError, Unreadable
from outlast.verification.checks.inspection import Inspection
from outlast.verification.readers import trees
from outlast.verification.readers.files import Damage, Place, Source, clip

_SHARD = re.compile(r"shard-\d{5}-of-\d{5}\.safetensors")
_MAPPINGS = ("dict", "ordered_dict", "counter")
_SEQUENCES = ("tuple", "set", "frozenset", "size")


def matches(place: Place) -> bool:
    ours = re.fullmatch(r"step-\d{8}(\.\d+)?", place.name)
    return MANIFEST in place.names or bool(ours and any(map(_SHARD.fullmatch, place.names)))


def check(inspection: Inspection) -> Manifest | None:
    place = inspection.place
    with inspection.catch_damage(MANIFEST):
        inspection.open(MANIFEST)
        try:
            reader = CheckpointReader(place.storage, place.path)
        except CheckpointError as error:
            raise _as_damage(error, MANIFEST) from None
        manifest = reader.manifest
        inspection.step = manifest.step
        inspection.checked(f"the checksum of {MANIFEST}")
        names = sorted(manifest.files)
        layouts = inspection.each(functools.partial(_check_file, inspection, reader), names)
        inspection.checked("every listed file exists, at its size")
        if not inspection.quick:
            inspection.checked("the checksum of every byte")
        if manifest.kind == "state" and not inspection.problems:
            _check_state(inspection, reader, dict(zip(names, filter(None, layouts), strict=True)))
        if not manifest.finite:
            inspection.warnings.append("its weights are not finite, so a resume passes it over")
        return manifest
    return None


def _as_damage(error: CheckpointError, name: str) -> Exception:
    """The reader's messages begin with the path, which a problem holds apart."""
    if isinstance(error, Unreadable):
        return error
    return Damage(clip(str(error).partition(f"{name} ")[2] or f"is damaged: {error}"))


def _check_file(
    inspection: Inspection, reader: CheckpointReader, name: str
) -> shards.Layout | None:
    listed = reader.manifest.files[name]
    layout: shards.Layout | None = None

    def tensor_at(offset: int) -> str | None:
        pieces = layout.pieces if layout else []
        index = bisect.bisect_right(pieces, offset, key=lambda placed: placed[1])
        return pieces[index - 1][0].name if index else None

    def check_segment(source: Source, segment: tuple[int, int, str]) -> None:
        start, end, expected = segment
        checksum = xxhash.xxh3_64()
        for chunk in source.chunks(start, end - start):
            checksum.update(chunk)
        if checksum.hexdigest() != expected:
            message = f"is damaged: the checksum of bytes {start} to {end} does not match"
            inspection.problem(name, message, tensor_at(start))

    with inspection.catch_damage(name):
        source = inspection.shard(name)
        if reader.manifest.kind == "state":
            with inspection.catch_damage(name):
                layout = _layout(reader, name)
        if source.size != listed.size:
            lost = tensor_at(source.size) if source.size < listed.size else None
            inspection.problem(name, f"has {source.size} bytes instead of {listed.size}", lost)
        edges = itertools.pairwise([0, *itertools.accumulate(n for n, _ in listed.segments)])
        extents = [
            (start, end, (start, end, checksum))
            for (start, end), (_, checksum) in zip(edges, listed.segments, strict=True)
            if end <= source.size
        ]
        inspection.defer(name, source, extents, check_segment)
    return layout


def _read(reader: CheckpointReader, name: str, offset: int, length: int) -> bytes:
    try:
        return reader.read(name, offset, length)
    except CheckpointError as error:
        raise _as_damage(error, name) from None


def _layout(reader: CheckpointReader, name: str) -> shards.Layout:
    try:
        layout = shards.read_layout(functools.partial(_read, reader, name), name)
    except CheckpointError as error:
        raise _as_damage(error, name) from None
    if layout.size_bytes != reader.manifest.files[name].size:
        raise Damage("has a header that does not fit its size")
    return layout


def _check_state(
    inspection: Inspection, reader: CheckpointReader, layouts: dict[str, shards.Layout]
) -> None:
    if not layouts:
        raise Damage("lists no shard")
    pieces: dict[str, list[shards.Piece]] = defaultdict(list)
    tensors: dict[str, trees.Tensor] = {}
    for name, layout in layouts.items():
        if layout.contents.step != reader.manifest.step:
            inspection.problem(name, f"is of step {layout.contents.step}")
        for piece, offset in layout.pieces:
            pieces[piece.name].append(piece)
            read = functools.partial(_read, reader, name, offset)
            tensors[piece.name] = trees.Tensor(piece.dtype, piece.full_shape, read)
    for key, each in pieces.items():
        if len({(piece.dtype, piece.full_shape) for piece in each}) > 1:
            inspection.problem("", "has pieces of a tensor that differ in type or shape", key)
        elif fault := tiling_fault(each[0].full_shape, [(p.origin, p.shape) for p in each]):
            inspection.problem("", f"does not tile a tensor: {fault}", key)

    def tensor(key: str) -> trees.Tensor | None:
        if key not in tensors:
            inspection.problem("", "has a tensor in none of its shards", key)
        return tensors.get(key)

    fields: dict[str, Any] = {"step": reader.manifest.step}
    staged = stages.count(list(layouts.values())) > 1
    for name, layout in layouts.items():
        contents = layout.contents
        own = {f"{key}.rank{contents.rank}": field for key, field in contents.own.items()}
        suffix = f".stage{contents.stage}" * staged
        shared = {key + suffix: field for key, field in contents.shared.items()}
        try:
            fields |= {k: _decode(field.tree, tensor) for k, field in (shared | own).items()}
        except (TypeError, ValueError, LookupError, RecursionError):
            inspection.problem(name, "has a saved value that is malformed")
    inspection.roots += [fields, tensors]
    inspection.checked("the shards' headers parse, and their pieces tile each tensor")


def _decode(tree: Any, tensor: Any) -> Any:
    """A tagged tree, as far as keys and expected values can tell it from the original."""
    if type(tree) is list:
        return [_decode(item, tensor) for item in tree]
    if type(tree) is not dict:
        return tree
    ((tag, body),) = tree.items()
    if tag in ("tensor", "numpy", "device_tensor", "numpy_bytes"):
        return tensor(str(body if type(body) is str else body[0]))
    if tag in ("default_dict", "deque"):
        tag, body = "dict" if tag == "default_dict" else "tuple", body[1]
    if tag in _MAPPINGS:
        return {str(key): _decode(item, tensor) for key, item in body}
    if tag in _SEQUENCES:
        return _decode(body, tensor)
    if tag == "numpy_scalar":
        return trees.numpy_number(body[0][1:], base64.b64decode(body[1]))
    return float(body) if tag == "float" else int(body, 16) if tag == "int" else body
