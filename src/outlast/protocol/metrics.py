"""A user's metrics as plain values, which can be sent and stored."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from outlast.errors import UsageError
from outlast.protocol.values import Metrics

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_SCALARS = 64
_NOT_FINITE = ("nan", "inf", "-inf")


def storable(number: float) -> float | str:
    """JSON has no NaN or infinity, and a diverged loss must not turn into a missing one."""
    return number if math.isfinite(number) else str(number)


def freeze(given: object, what: str, leaf: Callable[[str, Any], Any]) -> Metrics:
    """Checks and copies a user's dict. ``leaf`` takes the name and value of what is not plain."""
    if not isinstance(given, Mapping):
        raise UsageError(f"{what} must be a dict, and are a {type(given).__name__}")
    budget = itertools.count(MAX_BYTES, -1)  # Each value takes a byte at least.

    def copy(name: str, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"{what} are nested more than {MAX_DEPTH} deep")
        if next(budget) < 0:
            raise UsageError(f"{what} are too large: the limit is 1 MiB")
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if (
            value is None
            or isinstance(value, bool)
            or (type(value) is int and -(2**63) <= value < 2**64)
        ):
            return value
        if isinstance(value, int | float):
            return storable(float(value))
        if isinstance(value, str):
            text = value.encode(errors="backslashreplace").decode()
            return f"\\{text}" if text.lstrip("\\") in _NOT_FINITE else text
        if isinstance(value, Mapping):
            keys = [str(key).encode(errors="backslashreplace").decode() for key in value]
            return {k: copy(k, v, depth + 1) for k, v in zip(keys, value.values(), strict=True)}
        if isinstance(value, list | tuple):
            return [copy(name, item, depth + 1) for item in value]
        return leaf(name, value)

    frozen: Metrics = copy(what, given, 0)
    size = len(msgspec.json.encode(frozen, enc_hook=lambda _: 0))
    if size > MAX_BYTES:
        raise UsageError(f"{what} take {size} bytes, and the limit is 1 MiB")
    return frozen


def thaw(value: Any) -> Any:
    """Undoes ``storable``, and the backslash that sets a user's own ``"nan"`` apart."""
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list):
        return [thaw(item) for item in value]
    if isinstance(value, str) and value.lstrip("\\") in _NOT_FINITE:
        return value[1:] if value.startswith("\\") else float(value)
    return value


def scalars(metrics: Metrics) -> Metrics:
    """Those that the event log takes of a report: the first few numbers, nested ones as ``a/b``."""
    return dict(itertools.islice(_numbers(metrics, ""), MAX_SCALARS))


def _numbers(metrics: Metrics, prefix: str) -> Iterator[tuple[str, float | str]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) or value in _NOT_FINITE:
            yield f"{prefix}{name}"[:200], value
