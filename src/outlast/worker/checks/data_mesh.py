"""Refuses a model-parallel job whose ``Data`` has no ``mesh``.

Each rank would get other samples, where the ranks that share one model need the same. A pipeline
would train one stage's inputs against another's targets, and nothing would raise.
"""

from collections.abc import Collection

import torch

from outlast.worker.pytorch import meshes
from outlast.worker.state.state_fields import StateFields


def refusal(state_fields: StateFields, dimensions: Collection[str]) -> str | None:
    """``dimensions`` are the names of those with several ranks, in the script's meshes."""
    lacking = [name for name, mesh in state_fields.data_meshes().items() if mesh is None]
    if not lacking or not (sign := _sign_of_model_parallelism(state_fields, dimensions)):
        return None
    return (
        f"State field {lacking[0]!r} gives each rank other samples, but {sign}. Give Data the"
        ' data-parallel dimensions, as in mesh=mesh["dp"]. If each rank is to have its own samples,'
        " give it a mesh of all ranks"
    )


def _sign_of_model_parallelism(
    state_fields: StateFields, dimensions: Collection[str]
) -> str | None:
    for name in filter(meshes.is_model_parallel, dimensions):
        return f"the script's mesh has the dimension {name!r}"
    own = state_fields.per_rank | state_fields.differing.keys()
    for name, value in state_fields.values.items():
        if not isinstance(value, torch.nn.Module):
            continue
        if name in state_fields.unlike:
            return f"the ranks hold different parts of {name!r}"
        if name in own and meshes.pipelining_is_imported():
            return f"{name!r} differs between ranks, as a pipeline's stages do"
        for weight in meshes.tensor_parallel_weights(value, name):
            return f"{weight} is tensor parallel"
    return None
