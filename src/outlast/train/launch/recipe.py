"""Describes a trainer's function and config as a command line, for the run to record."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_MAX_VALUES = 500
_MAX_DEPTH = 8


def as_command(function: Callable[..., Any], config: object) -> list[str]:
    """Only plain values are included. Any other object's text may differ in every launch."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    values = _flattened("config", {} if config is None else config, 0)
    words = [name, *itertools.islice(values, _MAX_VALUES)]
    return [word.encode(errors="backslashreplace").decode() for word in words]


def _flattened(name: str, value: object, depth: int) -> Iterator[str]:
    if dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    if isinstance(value, int | float | str | os.PathLike | None):
        yield f"{name}={value}"[:10_000]
    elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, item in value.items():
            if isinstance(key, str | int):
                word = re.sub(r"[^-\w./]", "_", str(key))
                yield from _flattened(f"{name}.{word}", item, depth + 1)
    elif isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        for item in value[:_MAX_VALUES]:
            yield from _flattened(name, item, depth + 1)
