"""Metrics on their way out of a step. Tensors are read later, so that no step waits for a GPU."""

from typing import Any

import numpy as np
import torch

from outlast.core import metrics as plain
from outlast.core.values import Metrics
from outlast.errors import UsageError
from outlast.worker import tensors


def number(name: str, value: object) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return tensors.local(value).reshape(()).clone()
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    raise UsageError(f"the metric {name!r} must be one number, and is a {_kind(value)}")


def freeze(metrics: object) -> Metrics:
    """Checks and copies the metrics given to a commit."""
    return plain.freeze(metrics, "metrics", number)


def resolve(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: resolve(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.item()
    return plain.storable(value) if isinstance(value, float) else value


def totals(recorded: dict[str, list[torch.Tensor | float]]) -> dict[str, float]:
    return {name: sum(map(float, values)) for name, values in recorded.items()}


def _kind(value: object) -> str:
    shape = getattr(value, "shape", None)
    return type(value).__name__ + ("" if shape is None else f" of shape {list(shape)}")
