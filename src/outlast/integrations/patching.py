"""Replaces an attribute of one of a framework's objects for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    fields = vars(owner)
    before = [fields[name]] if name in fields else []
    fields[name] = value
    try:
        yield
    finally:
        if before:
            fields[name] = before[0]
        else:
            fields.pop(name, None)


def wrapped(
    owner: object, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Calls to this object's method go to ``wrapper``, with the method as the first argument."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))
