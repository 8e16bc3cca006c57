"""Finds weights that are not finite."""

import torch

from outlast.worker.pytorch import tensors
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.state_fields import StateFields


def built_infinite(state_fields: StateFields) -> dict[str, torch.Size]:
    """The weights that have an infinity as the script builds them, as a learned mask does."""
    flat = flatten(state_fields, 0, 0)
    return {n: flat.tensors[n].shape for n in flat.weights if _is_infinite(flat.tensors[n])}


def first_spoiled(flat: FlatState) -> str | None:
    """The name of a weight, a moment or a statistic that is not finite. It waits for the GPU."""
    for name, tensor in flat.tensors.items():
        data, is_mask = tensors.local(tensor), flat.may_be_infinite(name)
        if flat.must_be_finite(name) and not tensors.is_sound(data, may_be_infinite=is_mask):
            return name
    return None


def _is_infinite(tensor: torch.Tensor) -> bool:
    data = tensors.local(tensor)
    return not tensors.is_finite(data) and not data.isnan().any()
