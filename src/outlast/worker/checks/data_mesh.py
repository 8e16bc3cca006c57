"""Refuses a model-parallel job whose ``Data`` has no ``mesh``.

Each rank would get other samples, where the ranks that share one model need the same. A pipeline
would train one stage's inputs against another's targets, and nothing would raise.
"""

from collections.abc import Collection

import torch

from outlast.errors import StateError
from outlast.worker.pytorch import meshes
from outlast.worker.state.state_fields import StateFields


def check(state_fields: StateFields, dimensions: Collection[str]) -> None:
    """``dimensions`` are the names of those with several ranks, in the script's meshes."""
    lacking = [name for name, mesh in state_fields.data_meshes().items() if mesh is None]
    if lacking and (sign := _sign_of_model_parallelism(state_fields, dimensions)):
        raise StateError(
            f"State field {lacking[0]!r} gives each rank other samples, but {sign}. Give Data the"
            ' data-parallel dimensions, as in mesh=mesh["dp"]. If each rank is to have its own'
            " samples, give it a mesh of all ranks"
        )


def _sign_of_model_parallelism(
    state_fields: StateFields, dimensions: Collection[str]
) -> str | None:
    modules = {n: v for n, v in state_fields.values.items() if isinstance(v, torch.nn.Module)}
    for name in filter(meshes.is_model_parallel, dimensions):
        # Some scripts give this name to the dimension over which FSDP shards the model.
        if name != "model" or not any(meshes.lies_along(each, name) for each in modules.values()):
            return f"the script's mesh has the dimension {name!r}"
    if meshes.has_pipeline_stage():
        return "the script has made a PipelineStage"
    for name, module in modules.items() if state_fields.partition.shards > 1 else ():
        for weight in meshes.tensor_parallel_weights(module, name):
            return f"{weight} is tensor parallel"
    for name in sorted(state_fields.unlike):
        return f"the ranks hold different parts of {name!r}"
    return None
