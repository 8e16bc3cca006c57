"""Which tensors of a flat state one worker saves, and the layout of their shard file."""

from collections.abc import Collection
from typing import Any

import torch
import xxhash

from outlast.checkpoints import shards, stages
from outlast.checkpoints.checksummed import FORMAT_VERSION
from outlast.checkpoints.shards import Resize
from outlast.protocol.messages import StageSnapshot
from outlast.worker.pytorch import meshes, tensors
from outlast.worker.state import per_rank
from outlast.worker.state.flat_state import FlatState


class PartPlan:
    """The ranks that take part in a snapshot each make one, and together save every byte once."""

    def __init__(
        self, flat: FlatState, seed: int, command: StageSnapshot, own: dict[str, Resize]
    ) -> None:
        """``own`` are the fields that each rank saves for itself."""
        partition, absent = flat.partition, set(command.absent)
        part, parts = command.part, command.parts
        if partition.stages > 1:
            part, parts = partition.share(flat.rank, absent)
        first = {name: name for name in flat.tensors} | flat.aliases
        savers = _ShardSavers(flat, absent, len(partition.peers) or command.parts)
        ranked = {
            name: per_rank.ranked_name(name, flat.rank)
            for name, n in first.items()
            if flat.field_of[name] in own and (n in flat.private or not savers.tile(n))
        }
        stored = dict(ranked)
        if partition.stages > 1:
            stored = {name: stages.staged_name(name, partition.stage) for name in first} | ranked
        replicated = flat.replicated
        sizes = {
            name: flat.tensors[n].nbytes
            for name, n in first.items()
            if n in replicated and name not in ranked
        }
        shares = shards.share_out(sizes, 1 if command.undivided else parts)
        self.schema = xxhash.xxh3_64_intdigest(repr(sorted(sizes.items())).encode()) >> 1

        # A tied tensor is stored under each of its names, as stock readers expect.
        self.sources: dict[str, torch.Tensor] = {}
        self._checked: dict[str, bool] = {}  # With whether it may be infinite.
        for name, n in first.items():
            if name in ranked:
                self.sources[stored[name]] = tensors.local(flat.tensors[n])
            elif savers.saves(n) if n in flat.sharded else shares.get(name, 0) == part:
                self.sources[stored.get(name, name)] = flat.tensors[n]
            if flat.must_be_finite(name):
                self._checked[stored.get(name, name)] = flat.may_be_infinite(n)
        saved = flat.fields
        shared = {name: item for name, item in saved.items() if name not in own and part == 0}
        if partition.stages > 1:
            shared = {name: per_rank.renamed(item, stored, "keep") for name, item in shared.items()}
        private = {name: per_rank.renamed(saved[name], stored, how) for name, how in own.items()}
        contents = shards.Contents(
            FORMAT_VERSION, flat.step, seed, flat.rank, shared, private, stage=partition.stage
        )
        pieces = [tensors.piece_of(name, tensor) for name, tensor in self.sources.items()]
        self.head, self.layout = shards.lay_out(contents, pieces)

    def is_sound(self, name: str, data: torch.Tensor) -> bool:
        """Whether the snapshot counts as finite with this data under that name."""
        is_mask = self._checked.get(name)
        return is_mask is None or tensors.is_sound(data, may_be_infinite=is_mask)


class _ShardSavers:
    """Of the ranks that hold a shard and are present, one saves it. They take turns."""

    def __init__(self, flat: FlatState, absent: Collection[int], stage_size: int) -> None:
        self._flat, self._stage_size = flat, stage_size
        sharded = meshes.one_of_each_sharding(flat.tensors[name] for name in flat.sharded)
        self._holders = {
            meshes.sharding(tensor): [
                r for r in meshes.all_holders(tensor, flat.partition.parallel) if r not in absent
            ]
            for tensor in sharded
        }

    def saves(self, name: str) -> bool:
        tensor = self._flat.tensors[name]
        holders = self._holders.get(meshes.sharding(tensor))
        if not holders or (tensor.numel() > 0 and tensors.local(tensor).numel() == 0):
            return False
        return holders[xxhash.xxh32_intdigest(name.encode()) % len(holders)] == self._flat.rank

    def tile(self, name: str) -> bool:
        """Whether it is a weight of which each of the stage's ranks holds another shard."""
        if name not in self._flat.sharded or name not in self._flat.weights:
            return False
        tensor: Any = self._flat.tensors[name]
        alone = self._holders.get(meshes.sharding(tensor)) == [self._flat.rank]
        return alone and bool(tensor.device_mesh.size() == self._stage_size)
