"""Calls a training function, in a worker or in the trainer's own process."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from outlast.errors import UsageError
from outlast.system.requirements import require_installed
from outlast.train.configs import TorchConfig
from outlast.train.context import TrainContext
from outlast.train.launch.payloads import FunctionPayload


def open_work(path: str) -> FunctionPayload:
    """Reads the trainer's payload, and prepares this process to unpickle the functions in it."""
    with open(path, "rb") as file:
        work = msgspec.msgpack.decode(file.read(), type=FunctionPayload)
    sys.path[:] = dict.fromkeys([*work.search_path, *sys.path])
    if work.ray is not None:
        from outlast.train.launch import ray_access

        ray_access.join(work.ray)
    return work


def takes_config(function: object) -> bool:
    if not callable(function):
        raise UsageError(f"the training function must be a function, and is {function!r:.200}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise UsageError("the training function cannot be a coroutine or a generator")
    signature = inspect.signature(function)
    for arguments in ([None], []):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            return bool(arguments)
    raise UsageError(f"the training function must take the config or nothing, not {signature}")


def call(function: Callable[..., Any], config: Any) -> Any:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    optional = first is not None and first.default is not first.empty
    if not takes_config(function) or (optional and config is None):
        return function()
    return function({} if config is None else config)


def process_group(
    config: TorchConfig | None, gpus_per_worker: float, context: TrainContext
) -> contextlib.AbstractContextManager[None]:
    if config is None:
        return contextlib.nullcontext()
    require_installed("TorchTrainer", "torch")
    from outlast.train.launch.process_group import setup

    return setup(config, gpus_per_worker, context)
