"""Connects a worker or a validation to the trainer's Ray cluster, and passes it Ray's handles.

The fork server imports this module, so nothing here connects before ``join``.
"""

import functools
import logging
import signal
from typing import Any

import ray
from ray.actor import ActorHandle

from outlast.train.launch.payloads import RayAccess

_joined: list[RayAccess] = []


class RayHandles:
    """Collects the actor handles and object references that are met while pickling.

    Ray cannot count a reference inside a pickle, and would free the object too early or never. So
    the pickle holds only an index, and each process gets the handles from its node's actor.
    """

    def __init__(self) -> None:
        self.handles: list[object] = []

    def reduce(self, value: object) -> Any:
        if not isinstance(value, ActorHandle | ray.ObjectRef):
            return None
        self.handles.append(value)
        return _handle_at, (len(self.handles) - 1,)


def join(access: RayAccess) -> None:
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            access.address,
            namespace=access.namespace,
            runtime_env=access.runtime_env or None,
            logging_level=logging.WARNING,
            _node_ip_address=access.node_address,
        )
    finally:
        signal.signal(signal.SIGTERM, ours)  # Ray's handler exits, and ours saves a checkpoint.
    _joined.append(access)


def _handle_at(number: int) -> object:
    return _handles()[number]


@functools.cache
def _handles() -> list[object]:
    handles: list[object] = ray.get(ray.get_actor(_joined[-1].actor_name).get_handles.remote())
    return handles
