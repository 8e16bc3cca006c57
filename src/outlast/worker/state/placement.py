"""Reads a rank's ``Place`` from its live state, and what its ``Partition`` then allows."""

from typing import Any

from outlast.protocol.messages import Replica
from outlast.worker.pytorch import meshes, tensors
from outlast.worker.state import per_rank
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.partition import Place
from outlast.worker.state.state_fields import StateFields


def place_of(state_fields: StateFields, flat: FlatState) -> Place:
    sharded = _sharded(flat)
    given = list(state_fields.data_meshes().values())
    found = [tensor.device_mesh for tensor in sharded] + [mesh for mesh in given if mesh]
    outermost = [next((size for size in mesh.shape if size > 1), 1) for mesh in given if mesh]
    of_data = {tensors.mesh_key(mesh) for mesh in given if mesh}
    return Place(
        [min(meshes.ranks(mesh)) for mesh in found] + [0] * (None in given),
        [meshes.holders(tensor)[0] for tensor in sharded],
        min(outermost, default=0),
        [tuple(mesh.shape) for mesh in found if tensors.mesh_key(mesh) not in of_data],
        any(item.kind == "optimizer" for item in flat.fields.values()),
        meshes.pipelining_is_imported(),
        bool(per_rank.own_fields(state_fields, flat)),
        _seats(flat),
    )


def _seats(flat: FlatState) -> dict[str, tuple[int, int]]:
    # In reverse order, so that each mesh ends up with its first name.
    names = sorted(flat.sharded - flat.private, reverse=True)
    live: dict[str, Any] = flat.tensors
    by_object = {id(live[name].device_mesh): name for name in names}
    found = {}
    for name in sorted(by_object.values(), reverse=True):
        mesh = live[name].device_mesh
        if mesh.get_coordinate() is not None:
            found[tensors.mesh_key(mesh)] = name, meshes.ranks(mesh).index(flat.rank)
    return {name: (key, position) for key, (name, position) in found.items()}


def replica(state_fields: StateFields, flat: FlatState) -> Replica | None:
    """Which shard of a divided state this rank holds. None if it has something of its own too."""
    partition = flat.partition
    if per_rank.own_fields(state_fields, flat) or not per_rank.is_divided(state_fields, flat):
        return None
    # An optimizer may have sharded its moments more finely than the weights.
    if any(set(partition.replicas) - set(meshes.holders(tensor)) for tensor in _sharded(flat)):
        return None
    return Replica(flat.rank, partition.shard, partition.shards)


def _sharded(flat: FlatState) -> list[Any]:
    return meshes.one_of_each_sharding(flat.tensors[name] for name in sorted(flat.sharded))
