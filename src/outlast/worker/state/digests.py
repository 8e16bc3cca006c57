"""Digests of the fields that all ranks should have alike, for the coordinator to compare.

A field has one digest of its structure and plain values, and one of its tensors. A module's
buffers and the plain values of a value field are left out: there, rank 0's win. Stages are
compared each within itself, and shards among their holders, so their keys name the stage or those.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch
import xxhash

from outlast.protocol.messages import Digests
from outlast.worker.pytorch import checksums, gpu, meshes, tensors
from outlast.worker.state.flat_state import GRADIENTS, FlatState

# BatchNorm's buffers, also where an object such as an EMA holds a copy of them.
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")
_SAMPLED_TENSORS = 2  # Of each field in each step, in turn.
_UNORDERED = {"dict", "counter", "set", "frozenset"}
_encode = msgspec.msgpack.Encoder().encode
# In MessagePack: a map of one entry, whose key is one of those tags, or a device or a tensor.
_NEEDS_CARE = re.compile(
    rb"\x81.(?:dict|default_dict|counter|set|frozenset|device|tensor)", re.S
).search


class Digest:
    """A digest that a GPU may still be computing. Any thread may read it once it is ``ready``."""

    def __init__(self, plain: Digests, parts: dict[str, list[checksums.Pending]]) -> None:
        self._plain, self._parts = plain, parts
        queued = [part for each in parts.values() for part in each if not isinstance(part, bytes)]
        self._marks = gpu.mark(queued) if queued else {}

    @property
    def ready(self) -> bool:
        return gpu.reached(self._marks)

    def at_hand(self) -> Digests:
        """The part that can be read without waiting for a GPU."""
        return self._plain if self._marks else self._read()

    def read(self) -> Digests:
        with gpu.side_stream(self._marks, "metrics"):
            return self._read()

    def _read(self) -> Digests:
        joined = {key: b"".join(map(checksums.read, parts)) for key, parts in self._parts.items()}
        return self._plain | {key: xxhash.xxh3_64_intdigest(data) for key, data in joined.items()}


class DigestSampler:
    """Digests for every step: a few bytes of a few tensors."""

    def __init__(self) -> None:
        self._key: object = None
        self._compared: dict[str, tuple[int, dict[str, list[str]]]] = {}

    def digest(self, flat: FlatState, differing: set[str]) -> Digest:
        """A generation's first digest has a sample of every tensor."""
        first = self._key is None
        if (key := flat.layout_key()) != self._key:
            found = compared(flat).items()
            self._key = key
            self._compared = {f: (each[0], _by_key(flat, f, each[1])) for f, each in found}
        plain, parts = {}, {}
        for field, (structure, by_key) in self._compared.items():
            if field in differing:
                continue
            # An optimizer's settings are many, and any difference in them soon shows in weights.
            has_plain = first or flat.shared[field].kind == "object"
            digest = plain_digest(flat, field, structure) if has_plain else structure
            plain[_key(flat, field)] = digest
            for key, names in by_key.items():
                if not first and len(names) > _SAMPLED_TENSORS:
                    start = flat.step * _SAMPLED_TENSORS
                    names = [names[(start + i) % len(names)] for i in range(_SAMPLED_TENSORS)]
                parts[key] = [checksums.sample(_local(flat, name)) for name in names]
        return Digest(plain, parts)


def full_digests(flat: FlatState, differing: set[str]) -> Digests:
    """Digests of every byte. It waits for the GPU."""
    digests = {}
    for field, (structure, found) in compared(flat).items():
        if field in differing:
            continue
        digests[_key(flat, field)] = plain_digest(flat, field, structure)
        for key, names in _by_key(flat, field, found).items():
            # A GPU's checksums are of another kind, so ranks on unlike devices use unlike keys.
            on_gpu = sum(not flat.tensors[name].is_cpu for name in names)
            digests[f"{key}{on_gpu}"] = tensors_digest(flat, names)
    return digests


def _key(flat: FlatState, field: str) -> str:
    partition = flat.partition
    return f"{field}/stage{partition.stage}" if partition.stages > 1 else field


def _by_key(flat: FlatState, field: str, names: list[str]) -> dict[str, list[str]]:
    """Groups tensors by the ranks that should have them alike."""
    keys = {}
    for tensor in meshes.one_of_each_sharding(flat.tensors[n] for n in names if n in flat.sharded):
        if len(holders := meshes.all_holders(tensor, flat.partition.parallel)) > 1:
            keys[meshes.sharding(tensor)] = f"{field}/holders{hash(tuple(holders))}/"
    found: dict[str, list[str]] = {}
    for name in names:
        if name not in flat.sharded:
            found.setdefault(f"{_key(flat, field)}/", []).append(name)
        elif key := keys.get(meshes.sharding(flat.tensors[name])):
            found.setdefault(key, []).append(name)
    return found


def _local(flat: FlatState, name: str) -> torch.Tensor:
    tensor = flat.tensors[name]
    return tensors.local(tensor) if name in flat.sharded else tensor


def tensors_digest(
    flat: FlatState, names: list[str], order: Callable[[Iterable[bytes]], list[bytes]] = list
) -> int:
    pending = [checksums.checksum(flat.tensors[name]) for name in names]
    return xxhash.xxh3_64_intdigest(b"".join(order(map(checksums.read, pending))))


def compared(flat: FlatState, *, any_ranks: bool = False) -> dict[str, tuple[int, list[str]]]:
    """By field: a digest of its tensors' names and shapes, and the tensors to compare.

    The digest covers the ranks of a DTensor's mesh, unless it has parallel ones or ``any_ranks``.
    """
    found: dict[str, list[str]] = {field: [] for field in flat.shared if field != GRADIENTS}
    for name in sorted(flat.tensors):
        field = flat.field_of[name]
        if field not in found or name.endswith(_STATISTICS):
            continue
        kind = flat.shared[field].kind
        is_array = kind == "value" and flat.tensors[name].numel() > 1
        if name in flat.weights or kind in ("optimizer", "object") or is_array:
            found[field].append(name)
    return {
        field: (_structure(flat, names, any_ranks), names)
        for field, names in found.items()
        if names or flat.shared[field].kind != "value"
    }


def plain_digest(flat: FlatState, field: str, structure: int) -> int:
    item = flat.shared[field]
    tree: Any = item.tree if item.kind in ("optimizer", "object") else None
    if item.kind == "optimizer" and flat.cache and field in flat.cache.trees:
        tree = [pair for pair in tree["dict"] if pair[0] != "state"]  # ``structure`` covers it.
    return xxhash.xxh3_64_intdigest(_canonical(tree), structure)


def _structure(flat: FlatState, names: list[str], any_ranks: bool) -> int:
    facts, parallel = [], flat.partition.parallel
    for name in names:
        tensor: Any = flat.tensors[name]
        outline = tensors.outline(tensor)
        if name in flat.sharded and (
            any_ranks or (parallel and tensors.mesh_key(tensor.device_mesh) in parallel)
        ):
            outline = tensor.shape, tensor.dtype, tensor.device_mesh.shape, tensor.placements
        facts.append((name, *outline))
    return xxhash.xxh3_64_intdigest(repr(facts).encode())


def _canonical(tree: Any) -> bytes:
    """Encodes a tree without the order of sets and dicts or a GPU's index, which may differ."""
    encoded = _encode(tree)
    if type(tree) not in (list, dict) or not _NEEDS_CARE(encoded):
        return encoded
    if type(tree) is list:
        return b"".join(map(_canonical, tree))
    ((tag, body),) = tree.items()
    if tag == "default_dict":
        return _canonical({"dict": body[1]})
    if tag in _UNORDERED:
        is_flat = not _NEEDS_CARE(_encode(body))
        return b"".join(sorted(map(_encode if is_flat else _canonical, body)))
    if tag in ("tensor", "device_tensor"):
        return _encode(body if tag == "tensor" else body[0])
    return b"" if tag == "device" else _canonical(body)
