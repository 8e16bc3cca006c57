"""Finds weights that are not finite."""

import torch

from outlast.worker.pytorch import tensors
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.state_fields import StateFields


def built_infinite(state_fields: StateFields) -> frozenset[str]:
    """The weights that have an infinity as the script builds them, as a learned mask does."""
    flat = flatten(state_fields, 0, 0)
    return frozenset(name for name in flat.weights if _is_infinite(flat.tensors[name]))


def first_spoiled(flat: FlatState, may_be_infinite: frozenset[str]) -> str | None:
    """The name of a weight, a moment or a statistic that is not finite. It waits for the GPU."""
    for name, tensor in flat.tensors.items():
        spoiled = flat.must_be_finite(name) and not tensors.is_finite(tensors.local(tensor))
        if spoiled and not (name in may_be_infinite and _is_infinite(tensor)):
            return name
    return None


def _is_infinite(tensor: torch.Tensor) -> bool:
    data = tensors.local(tensor)
    return not tensors.is_finite(data) and not data.isnan().any()
