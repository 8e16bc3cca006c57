"""torch's distributed checkpoint: ``.metadata``, and shards in which each item is an archive."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from outlast.checkpoints.tiles import Box, tiling_fault
from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats.torch_save import NO_CRCS
from outlast.verification.readers import pickles, transforms, trees
from outlast.verification.readers.archives import Archive
from outlast.verification.readers.files import (
    MAX_METADATA_BYTES,
    Damage,
    Place,
    Source,
    clip,
)
from outlast.verification.readers.pickles import InertObject
from outlast.wording import count

METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__(\d{1,7})\.metadata")
_SHARD = re.compile(r"__(\d{1,7})_\d+\.distcp")
_MAX_NAME_LENGTH = 4096


class _Item(NamedTuple):
    file: str
    start: int
    end: int
    key: str
    shape: tuple[int, ...] | None  # None for a value that is no tensor.
    transforms: tuple[str, ...]


class _Entry(NamedTuple):
    shape: tuple[int, ...] | None
    boxes: list[Box]
    items: list[_Item]


def matches(place: Place) -> bool:
    return any(
        name in (METADATA, f"{METADATA}.tmp")
        or name.endswith(".distcp")
        or _RANK_METADATA.fullmatch(name)
        for name in place.names
    )


def check(inspection: Inspection, folder: str = "") -> dict[str, trees.Lazy]:
    """Returns the saved values by key. ``folder`` is empty, or ends in a slash."""
    entries: dict[str, _Entry] = {}
    files = _metadata_files(inspection, folder)
    for name in files:
        with inspection.catch_damage(name):
            source = inspection.open(name)
            for key, entry in _read_metadata(inspection, name, source, folder).items():
                known = entries.setdefault(key, entry)
                if known.shape != entry.shape:
                    raise Damage(f"gives {clip(key)} another shape than the other ranks do")
                if known is not entry:
                    known.boxes.extend(entry.boxes)
                    known.items.extend(entry.items)
    if not entries:
        return {}
    inspection.checked("the DCP metadata parses, and has a storage record for every item")
    for key, (shape, boxes, _) in entries.items():
        distinct = list(set(boxes)) if len(files) > 1 else boxes  # Each rank lists its replica.
        if shape is not None and (fault := tiling_fault(shape, distinct)):
            inspection.problem(files[0], f"does not tile a tensor: {fault}", key)
    inspection.checked("the chunks tile each tensor")
    by_file = defaultdict(list)
    for entry in entries.values():
        for item in entry.items:
            by_file[item.file].append(item)
    inspection.each(lambda name: _check_shard(inspection, name, by_file[name]), sorted(by_file))
    inspection.checked("every shard exists, and covers the extent of each of its items")
    return {key: _value(inspection, key, entry) for key, entry in entries.items()}


def visit(
    inspection: Inspection,
    folder: str,
    shards: Collection[str],
    visitor: Callable[[str, str, Archive, Source], None],
) -> None:
    """Defers a call for each item in these shards, with its file, key, archive and source."""

    def visit_item(source: Source, item: _Item) -> None:
        with inspection.catch_damage(item.file), _unpacked(source, item) as (source, start, end):
            visitor(item.file, item.key, Archive(source, start, end), source)

    by_file = defaultdict(set)
    for name in _metadata_files(inspection, folder):
        with inspection.catch_damage(name):
            for entry in _read_metadata(inspection, name, inspection.open(name), folder).values():
                for item in entry.items:
                    if item.file in shards and not transforms.unsupported(item.transforms):
                        by_file[item.file].add((item.start, item.end, item))
    for name, extents in by_file.items():
        with inspection.catch_damage(name):
            ordered = sorted(extents, key=lambda extent: extent[:2])
            inspection.defer(name, inspection.open(name), ordered, visit_item)


def _metadata_files(inspection: Inspection, folder: str) -> list[str]:
    """Without collectives, each rank writes its own."""
    names = (inspection.place / folder.rstrip("/")).names
    ranks = {int(match[1]) for match in map(_RANK_METADATA.fullmatch, names) if match}
    if METADATA in names:
        return [folder + METADATA]
    if not ranks:
        inspection.problem(folder + METADATA, "is missing: the save did not finish")
        return []
    ranks |= {int(match[1]) for match in map(_SHARD.fullmatch, names) if match}
    return [f"{folder}__{rank}.metadata" for rank in sorted(ranks | set(range(len(ranks))))]


def _read_metadata(
    inspection: Inspection, name: str, source: Source, folder: str
) -> dict[str, _Entry]:
    if not source.size:
        raise Damage("is empty")
    root = pickles.load(source.read(0, source.size))
    described = trees.unwrap(root["state_dict_metadata"]) if type(root) is InertObject else None
    if type(described) is not dict:
        raise Damage("is not the metadata of a distributed checkpoint")
    records = trees.unwrap(root["storage_data"])
    if type(records) is not dict or not records:
        raise Damage("has no storage records")
    paths = {}
    for index, info in records.items():
        key = _field(index, "fqn", str)
        origin = None if index["offset"] is None else trees.dimensions(index["offset"])
        paths[key, origin] = info
    entries, budget = {}, source.size  # Shared lists could describe more chunks than it has bytes.
    for key, description in described.items():
        if type(key) is not str or type(description) is not InertObject:
            raise Damage("has an entry that is neither a tensor nor a value")
        wanted: list[tuple[tuple[int, ...] | None, tuple[int, ...] | None]] = [(None, None)]
        entry = _Entry(None, [], [])
        if not description.name.endswith("BytesStorageMetadata"):
            chunks = _field(description, "chunks", list)
            if (budget := budget - 4 * len(chunks)) < 0:
                raise Damage("describes more chunks than it has room for")
            boxes = [(_shape(chunk, "offsets"), _shape(chunk, "sizes")) for chunk in chunks]
            entry, wanted = _Entry(_shape(description, "size"), boxes, []), list(boxes)
        for origin, shape in wanted:
            if (info := paths.get((key, origin))) is not None:
                # An empty chunk may share its origin, and so its record, with a full one.
                if shape is None or 0 not in shape or len(wanted) == 1:
                    entry.items.append(_item(info, key, shape, folder))
            else:
                what = "a value" if origin is None else f"the chunk at {list(origin)}"
                inspection.problem(name, f"has no storage record for {what}", key)
        entries[key] = entry
    if not entries:
        raise Damage("describes nothing")
    return entries


def _field(record: Any, name: str, kind: type) -> Any:
    value = record[name] if type(record) is InertObject else None
    too_long = type(value) is str and len(value) > _MAX_NAME_LENGTH
    if type(value) is not kind or too_long or (kind is int and not trees.is_count(value)):
        raise Damage(f"has a record without a proper `{name}`")
    return value


def _shape(record: Any, name: str) -> tuple[int, ...]:
    return trees.dimensions(record[name] if type(record) is InertObject else None)


def _item(info: Any, key: str, shape: tuple[int, ...] | None, folder: str) -> _Item:
    path, start = _field(info, "relative_path", str), _field(info, "offset", int)
    end = start + _field(info, "length", int)
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise Damage(f"names a shard outside the checkpoint's folder: {clip(path)!r}")
    listed = _field(info, "transform_descriptors", list) if info["transform_descriptors"] else []
    names = tuple(clip(name, 50) if type(name) is str else "?" for name in listed[:10])
    return _Item(folder + path, start, end, key, shape, names)


@contextlib.contextmanager
def _unpacked(source: Source, item: _Item) -> Iterator[tuple[Source, int, int]]:
    """Where the item's archive lies."""
    if not item.transforms:
        yield source, item.start, item.end
        return
    most = 16 * math.prod(item.shape) + 2**20 if item.shape is not None else MAX_METADATA_BYTES
    with transforms.decompressed(source, item.start, item.end, most) as plain:
        yield plain, 0, plain.size


def _check_shard(inspection: Inspection, name: str, items: list[_Item]) -> None:
    def check_item(source: Source, item: _Item) -> None:
        with (
            inspection.catch_damage(name, item.key),
            _unpacked(source, item) as (source, start, end),
        ):
            archive = Archive(source, start, end)
            for member in archive.members.values():
                if member.name != "data.pkl":  # Loading checks that.
                    archive.check(source, member)
            _check_shape(trees.unwrap(archive.load()), item)
            if archive.has_crcs:
                inspection.checked("the CRCs of every item, and each tensor item's size")
            else:
                inspection.skipped(NO_CRCS)

    items.sort(key=lambda item: item.start)
    try:
        source = inspection.shard(name)
    except Damage as damage:
        return inspection.problem(name, str(damage), _some(items))
    if lost := [item for item in items if item.end > source.size]:
        needed = max(item.end for item in lost)
        inspection.problem(name, f"is cut short: {source.size} of {needed} bytes", _some(lost))
    extents, end = [], 0
    for item in items:
        if item.start < end:
            inspection.problem(name, "has items that overlap, by the metadata", item.key)
        elif item.end <= source.size:
            end = item.end
            if reason := transforms.unsupported(item.transforms):
                inspection.skipped(reason)
            else:
                extents.append((item.start, item.end, item))
    return inspection.defer(name, source, extents, check_item)


def _some(items: list[_Item]) -> str:
    keys = list(dict.fromkeys(item.key for item in items))
    return keys[0] + (f" and {count(len(keys) - 1, 'other')}" if keys[1:] else "")


def _check_shape(value: Any, item: _Item) -> None:
    if item.shape is None or type(value) is InertObject:
        return  # It is no tensor, or a tensor of some other class.
    if type(value) is not trees.Tensor or math.prod(value.shape) != math.prod(item.shape):
        raise Damage(f"holds {trees.show(value)} for a chunk of shape {list(item.shape)}")


def _value(inspection: Inspection, key: str, entry: _Entry) -> trees.Lazy:
    def load() -> Any:
        item = entry.items[0]
        if transforms.unsupported(item.transforms):
            return InertObject("compressed item")
        if item.end > inspection.shards.get(item.file, 0):
            return None  # The shard's damage is already recorded.
        source = inspection.place.open(item.file)
        with _unpacked(source, item) as extent:
            value = Archive(*extent).load()
            return value if entry.shape is None else trees.plain(value)

    if not entry.items or math.prod(entry.shape or ()) != 1:
        return trees.Lazy(lambda: None if entry.shape is None else trees.Tensor("", entry.shape))
    return inspection.lazily(entry.items[0].file, load, key)
