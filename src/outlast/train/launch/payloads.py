"""What a trainer hands to its processes and gets back: files in memory, never left behind.

Only here is anything pickled. None of it is stored, or crosses one of Outlast's ports.
"""

import io
import marshal
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from outlast.errors import UsageError
from outlast.protocol.framing import frame
from outlast.protocol.messages import Dismiss
from outlast.protocol.values import ExceptionInfo, Message, Value

MAX_EXCEPTION_BYTES = 16 * 2**20


class RayAccess(Value):
    """How a process joins the trainer's Ray cluster, from the node that it runs on."""

    address: str
    node_address: str
    namespace: str
    runtime_env: dict[str, Any]
    lender: str  # The name of the node's actor.


class Work(Value):
    """For the workers and the validations."""

    search_path: list[str]
    training: bytes  # The function, its config, and a TorchConfig or None.
    validation: bytes | None  # The ValidationConfig.
    gpus_per_worker: float
    ray: RayAccess | None = None


class Assignment(Value):
    """For the agent."""

    flags: list[str]  # Of outlast run.
    modules: list[str]
    environment: dict[str, str]
    validation_timeout_s: float | None = None
    validation_retries: int | None = None  # None with no validator.
    max_workers: int | None = None  # Of all nodes, where there may be several.
    command: list[str] = []  # What the run records of the function and its config.


class Began(Message):
    """The node's workers have been started."""

    restarts: int


class Threw(Message):
    rank: int
    restarts: int
    raised: ExceptionInfo
    pickled: bytes
    world_size: int


class Ended(Message):
    dismiss: Dismiss


News = Began | Threw | Ended
Reducer = Callable[[object], Any]  # As pickle's reducer_override, with None for the usual way.


def post(path: str, news: News) -> None:
    with open(path, "ab", buffering=0) as file:  # One write, so that no two interleave.
        file.write(frame(news))


def pack(what: str, value: object, function: Callable[..., Any], reducer: Reducer | None) -> bytes:
    """A function goes whole if another process could not import its module, as in pytest."""
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    whole = module is not None and module.__name__ != "__main__" and not _importable(module)
    if whole:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = io.BytesIO()
        _Pickler(file, reducer).dump(value)
        return file.getvalue()
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to another process: {error}") from error
    finally:
        if whole:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reducer: Reducer | None) -> None:
        super().__init__(file)
        self._reducer = reducer

    def reducer_override(self, value: object) -> Any:
        if self._reducer is not None and (reduced := self._reducer(value)):
            return reduced
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _importable(module: Any) -> bool:
    top = module.__name__.partition(".")[0]
    finders = (f for f in sys.meta_path if not type(f).__module__.startswith("_pytest"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    file = getattr(module, "__file__", None)
    if spec is None or file is None:
        return spec is not None
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(os.path.realpath(file).startswith(os.path.realpath(place)) for place in places)
