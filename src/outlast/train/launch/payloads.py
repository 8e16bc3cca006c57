"""What a trainer sends to its processes and gets back, through in-memory files.

Only these payloads are pickled. None is stored, or sent through one of Outlast's ports.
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
from outlast.protocol.agent_messages import Dismiss
from outlast.protocol.framing import frame
from outlast.protocol.values import ExceptionInfo, Message, Value

MAX_EXCEPTION_BYTES = 16 * 2**20


class RayAccess(Value):
    """How a process joins the trainer's Ray cluster, from the node that it runs on."""

    address: str
    node_address: str
    namespace: str
    runtime_env: dict[str, Any]
    actor_name: str  # The name of the node's actor.


class FunctionPayload(Value):
    """The user's functions, for the workers and the validations."""

    search_path: list[str]
    training: bytes  # The function, its config, and a TorchConfig or None.
    validation: bytes | None  # The ValidationConfig.
    gpus_per_worker: float
    ray: RayAccess | None = None


class AgentSpec(Value):
    """What the agent is to launch."""

    flags: list[str]  # Those of ``outlast run``.
    modules: list[str]
    environment: dict[str, str]
    validation_timeout_s: float | None = None
    validation_retries: int | None = None  # None with no validator.
    max_workers: int | None = None  # Of all nodes, where there may be several.
    command: list[str] = []  # What the run records of the function and its config.


class WorkersStarted(Message):
    """The node's workers have been started."""

    restarts: int


class WorkerException(Message):
    rank: int
    restarts: int
    raised: ExceptionInfo
    pickled: bytes
    world_size: int


class AgentExited(Message):
    dismiss: Dismiss


AgentEvent = WorkersStarted | WorkerException | AgentExited
Reducer = Callable[[object], Any]  # As pickle's reducer_override, with None for the usual way.


def post(path: str, event: AgentEvent) -> None:
    with open(path, "ab", buffering=0) as file:  # One write, so that no two interleave.
        file.write(frame(event))


def pack(what: str, value: object, function: Callable[..., Any], reducer: Reducer | None) -> bytes:
    """Pickles a value. The function goes by value if its module is not importable, as in pytest."""
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    by_value = module is not None and module.__name__ != "__main__" and not _importable(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = io.BytesIO()
        _PayloadPickler(file, reducer).dump(value)
        return file.getvalue()
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to another process: {error}") from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


class _PayloadPickler(cloudpickle.Pickler):  # type: ignore[misc]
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
