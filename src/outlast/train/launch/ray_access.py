"""Gives a worker or a validation the trainer's Ray cluster, and the handles that its function uses.

The fork server imports this, so nothing here connects before ``join``.
"""

import functools
import logging
import signal
from typing import Any

import ray
from ray.actor import ActorHandle

from outlast.train.launch.payloads import RayAccess

_joined: list[RayAccess] = []


class Loans:
    """The actor handles and object references met while pickling.

    Ray cannot count a reference inside a pickle: it would free the object too soon, or never. So
    the pickle has only a number, and the handles reach each process through its node's actor.
    """

    def __init__(self) -> None:
        self.handles: list[object] = []

    def reduce(self, value: object) -> Any:
        if not isinstance(value, ActorHandle | ray.ObjectRef):
            return None
        self.handles.append(value)
        return _borrow, (len(self.handles) - 1,)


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
        signal.signal(signal.SIGTERM, ours)  # Ray's would exit, where ours leads to a checkpoint.
    _joined.append(access)


def _borrow(number: int) -> object:
    return _handles()[number]


@functools.cache
def _handles() -> list[object]:
    handles: list[object] = ray.get(ray.get_actor(_joined[-1].lender).lend.remote())
    return handles
