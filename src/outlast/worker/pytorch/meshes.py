"""What device meshes say: which ranks hold the same shard, and which need the same data."""

import gc
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from outlast.worker.pytorch import tensors

_MODEL_PARALLEL = re.compile(r"[tpcs]p|model|(tensor|pipe|stage|context|seq).*", re.IGNORECASE)


def ranks(mesh: Any) -> list[int]:
    found: list[int] = mesh.mesh.flatten().tolist()
    return found


def sharding(tensor: Any) -> object:
    """Equal for DTensors that have the same ``holders``, and much cheaper to get."""
    return id(tensor.device_mesh), tensor.placements


def one_of_each_sharding(sharded: Iterable[Any]) -> list[Any]:
    """Leaves out the DTensors whose mesh this rank is no part of."""
    distinct = {sharding(tensor): tensor for tensor in sharded}.values()
    return [tensor for tensor in distinct if tensor.device_mesh.get_coordinate() is not None]


def holders(tensor: Any) -> list[int]:
    """The ranks that hold the same shard of a DTensor as this one. Empty if it holds none."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    places = zip(tensor.placements, coordinate, strict=True)
    replicas = tuple(slice(None) if placement.is_replicate() else at for placement, at in places)
    return sorted(mesh.mesh[replicas].flatten().tolist())


def all_holders(tensor: Any, parallel: Mapping[int, Mapping[int, list[int]]]) -> list[int]:
    """The ``holders``, with the ranks at their positions in a ``Partition``'s parallel meshes."""
    mesh, found = tensor.device_mesh, holders(tensor)
    if (at := parallel.get(tensors.mesh_key(mesh))) is None:
        return found
    positions = {rank: position for position, rank in enumerate(ranks(mesh))}
    return sorted(rank for holder in found for rank in at[positions[holder]])


def pipelining_is_imported() -> bool:
    return "torch.distributed.pipelining" in sys.modules


def has_pipeline_stage() -> bool:
    """Looks through all objects, since a stage may be made anywhere and is kept by no field."""
    if not pipelining_is_imported():
        return False
    stage = sys.modules["torch.distributed.pipelining"].PipelineStage
    found = (each for each in gc.get_objects() if issubclass(type(each), stage))
    return any(getattr(each, "group_size", 1) > 1 for each in found)


def is_model_parallel(dimension_name: str) -> bool:
    return _MODEL_PARALLEL.fullmatch(dimension_name) is not None


def lies_along(module: torch.nn.Module, dimension_name: str) -> bool:
    sharded = one_of_each_sharding(filter(tensors.is_sharded, module.parameters()))
    return any(dimension_name in (each.device_mesh.mesh_dim_names or ()) for each in sharded)


def tensor_parallel_weights(
    module: torch.nn.Module, path: str, *, in_fsdp: bool = False
) -> Iterator[str]:
    """Names the matrices that are sharded other than by FSDP. Stacked experts are not matrices."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    in_fsdp |= fsdp is not None and isinstance(module, fsdp.FSDPModule)
    weight: Any
    for name, weight in module.named_parameters(recurse=False):
        if tensors.is_sharded(weight) and weight.ndim == 2:
            mesh, placements = weight.device_mesh, weight.placements
            # FSDP's own dimensions come first: one, or two if it also replicates.
            first = 1 + placements[0].is_replicate() if in_fsdp else 0
            others = range(first, mesh.ndim)
            if any(mesh.size(i) > 1 and not placements[i].is_replicate() for i in others):
                yield f"{path}.{name}"
    for name, child in module.named_children():
        yield from tensor_parallel_weights(child, f"{path}.{name}", in_fsdp=in_fsdp)
