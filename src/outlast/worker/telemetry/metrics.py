"""Metrics on their way out of a step. Tensors are read later, so that no step waits for a GPU."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from outlast.errors import UsageError
from outlast.protocol import metrics as plain
from outlast.protocol.values import Metrics
from outlast.worker.pytorch import gpu, tensors

Recorded = dict[str, list[torch.Tensor | float]]
_ALIKE_BITS = 36  # Of a float's 53. Up to 131,072 such numbers add up without rounding.


class Alike(list[torch.Tensor | float]):
    """Values that all ranks record alike. Their mean must not depend on the number of ranks."""


class PendingMetrics:
    """A step's metrics, for another thread to read."""

    def __init__(self, recorded: Recorded, given: Metrics) -> None:
        self._recorded, self._given = recorded, given
        self._marks = gpu.mark(_tensors([recorded, given]))

    @property
    def ready(self) -> bool:
        return gpu.reached(self._marks)

    def read(self) -> tuple[dict[str, float], Metrics]:
        """The recorded totals, and the given metrics."""
        with gpu.side_stream(self._marks, "metrics"):
            totals = {name: _total(values) for name, values in self._recorded.items()}
            return totals, _resolve(self._given)


def as_number(name: str, value: object) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return tensors.local(value).reshape(()).clone()
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return float(value)
    raise UsageError(f"the metric {name!r} must be one number, and is a {_kind(value)}")


def freeze(metrics: object) -> Metrics:
    """Checks and copies the metrics given to a commit."""
    return plain.freeze(metrics, "metrics", as_number)


def _total(values: list[torch.Tensor | float]) -> float:
    total = sum(map(float, values), 0.0)
    if not (isinstance(values, Alike) and math.isfinite(total)):
        return total
    mantissa, exponent = math.frexp(total)
    return math.ldexp(math.trunc(mantissa * 2**_ALIKE_BITS), exponent - _ALIKE_BITS)


def _resolve(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _resolve(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve(item) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.item()
    return plain.storable(value) if isinstance(value, float) else value


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _kind(value: object) -> str:
    shape = getattr(value, "shape", None)
    return type(value).__name__ + ("" if shape is None else f" of shape {list(shape)}")
