"""Metrics on their way out of a step. Tensors are read later, so that no step waits for a GPU."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from outlast.core.metrics import storable
from outlast.core.values import Metrics
from outlast.errors import UsageError
from outlast.worker import tensors

MAX_METRICS_BYTES = 2**20
_MAX_DEPTH = 16


def number(name: str, value: object) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return tensors.local(value).reshape(()).clone()
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    raise UsageError(f"the metric {name!r} must be one number, and is a {_kind(value)}")


def freeze(metrics: object) -> Metrics:
    """Checks and copies the metrics given to a commit."""
    if not isinstance(metrics, Mapping):
        raise UsageError(f"metrics must be a dict, and are a {_kind(metrics)}")
    frozen: Metrics = _freeze("metrics", metrics, 0)
    size = len(msgspec.json.encode(frozen, enc_hook=lambda _: 0))
    if size > MAX_METRICS_BYTES:
        raise UsageError(f"a step's metrics take {size} bytes, and the limit is 1 MiB")
    return frozen


def _freeze(name: str, value: object, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise UsageError(f"metrics are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool) or (type(value) is int and abs(value) < 2**63):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Mapping):
        return {str(key): _freeze(str(key), item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_freeze(name, item, depth + 1) for item in value]
    return number(name, value)


def resolve(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: resolve(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.item()
    return storable(value) if isinstance(value, float) else value


def totals(recorded: dict[str, list[torch.Tensor | float]]) -> dict[str, float]:
    return {name: sum(map(float, values)) for name, values in recorded.items()}


def _kind(value: object) -> str:
    shape = getattr(value, "shape", None)
    return type(value).__name__ + ("" if shape is None else f" of shape {list(shape)}")
