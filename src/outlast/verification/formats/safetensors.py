"""safetensors files that Outlast did not write: alone, by an index, or as DCP's shards."""

import json
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from outlast.checkpoints.shards import ITEM_BYTES, MAX_HEADER_BYTES, ChunkOrigin, HeaderEntry
from outlast.checkpoints.tiles import Box, tiling_fault
from outlast.verification.checks.inspection import Inspection
from outlast.verification.readers import trees
from outlast.verification.readers.files import Damage, Source, clip
from outlast.wording import count

SUFFIX = ".safetensors"
_BITS = {name: 8 * size for name, size in ITEM_BYTES.items()} | {
    "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
}  # fmt: skip
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)")


class SafetensorsHeader(NamedTuple):
    tensors: dict[str, trees.Tensor]
    origins: dict[str, tuple[int, ...]]  # Of chunks, where DCP wrote the file.
    extents: dict[str, tuple[int, int]]


def looks_like(head: bytes) -> bool:
    return head[8:10] in (b'{"', b"{}") and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def check(inspection: Inspection, name: str) -> SafetensorsHeader | None:
    with inspection.catch_damage(name):
        source = inspection.shard(name)
        contents = read_header(inspection, name, source)
        inspection.checked("each safetensors header parses, and its tensors fill the file exactly")
        inspection.skipped("the values in safetensors files: the format has no checksum")
        return contents
    return None


def read_header(inspection: Inspection, name: str, source: Source) -> SafetensorsHeader:
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise Damage(f"claims a header of {length} bytes, past the limit of {MAX_HEADER_BYTES:,}")
    text, body = source.read(8, length), 8 + length
    try:
        if not text.startswith(b"{"):
            raise ValueError("it does not begin with {")
        header = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
        metadata = msgspec.convert(header.pop("__metadata__", None) or {}, dict[str, str])
        stored = msgspec.convert(header, dict[str, HeaderEntry])
        sharding = metadata.get("DCP_SHARDING_INFO", "{}")
        origins = msgspec.json.decode(sharding, type=dict[str, ChunkOrigin])
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Damage(f"has a damaged safetensors header: {clip(str(error))}") from None

    def tensor(item: HeaderEntry) -> trees.Tensor:
        start = body + item.data_offsets[0]
        return trees.Tensor(
            item.dtype, trees.dimensions(item.shape), lambda n: source.read(start, n)
        )

    tensors, end = {key: tensor(item) for key, item in stored.items()}, 0
    for key, item in sorted(stored.items(), key=lambda pair: pair[1].data_offsets):
        start, stop = item.data_offsets
        if item.dtype not in _BITS:
            fault = f"has the unknown dtype {clip(item.dtype)!r}"
        elif start != end:
            fault = "has a gap or an overlap between its tensors"
        elif 8 * (stop - start) != math.prod(item.shape) * _BITS[item.dtype]:
            fault = "has a tensor whose extent does not fit its shape"
        elif body + stop > source.size:
            fault = f"is cut short: it ends at byte {source.size}"
        else:
            end = stop
            continue
        inspection.problem(name, fault, key)
        break
    else:
        if body + end != source.size:
            raise Damage(f"has {count(source.size - body - end, 'byte')} after its last tensor")
    return SafetensorsHeader(
        tensors,
        {key: trees.dimensions(origin.saved_offsets) for key, origin in origins.items()},
        {key: (body + i.data_offsets[0], body + i.data_offsets[1]) for key, i in stored.items()},
    )


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice")
    return result


def absent_parts(names: list[str]) -> list[str]:
    """Those that names such as ``model-00001-of-00003.safetensors`` promise, and are not there."""
    # Each of DCP's ranks writes only the parts in which it has a tensor.
    matches = (_NUMBERED.fullmatch(name) for name in names if not name.startswith("shard-"))
    sets: dict[tuple[str, str, int], set[int]] = defaultdict(set)
    for match in filter(None, matches):
        sets[match[1], match[3], int(match[4])].add(int(match[2]))
    absent: list[str] = []
    for (before, after, parts), numbers in sets.items():
        first = 0 if 0 in numbers else 1
        wanted = range(first, first + parts) if len(absent) < 1000 else ()
        absent += [f"{before}{n:05d}{after}" for n in wanted if n not in numbers][:1000]
    return absent


def check_chunks(inspection: Inspection, files: dict[str, SafetensorsHeader]) -> None:
    """These shards do not record whole shapes, so only a gap before the last chunk shows."""
    boxes: dict[str, set[Box]] = defaultdict(set)
    for tensors, origins, _ in files.values():
        for key in origins.keys() & tensors.keys():
            boxes[key].add((origins[key], tensors[key].shape))
    for key, each in boxes.items():
        ends = ([a + n for a, n in zip(*box, strict=False)] for box in each)
        shape = tuple(map(max, zip(*ends, strict=False)))
        if fault := tiling_fault(shape, list(each)):
            inspection.problem("", f"lacks a part of a tensor: {fault}", key)
    if boxes:
        inspection.checked("the chunks of each tensor leave no gap between them")
        inspection.skipped("that each tensor's last chunks are there: its shape is not recorded")
