"""Makes the waits on gloo interruptible.

Shutting a group's sockets down frees nearly every wait. But gloo never wakes a send that a reset
finds half done, so no thread that must come back may wait on gloo alone.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from outlast.errors import Regroup
from outlast.worker.comm import torch_private
from outlast.worker.control import ElasticClient

T = TypeVar("T")
_LOOK_EVERY = timedelta(seconds=0.1)


def run_in_thread(client: ElasticClient, call: Callable[[], T]) -> T:
    """Calls it on a thread, which is left to its timeout if the group breaks."""
    spec = client.spec
    assert spec is not None
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)
        client.wake()

    threading.Thread(target=work, name="outlast-aside", daemon=True).start()
    client.await_unless_broken(spec, outcome.done)
    return outcome.result()


def interruptible(
    client: ElasticClient, wait: Callable[..., Any], on_nccl: Callable[[], bool]
) -> Callable[..., Any]:
    """A replacement for ``Work.wait``."""

    def patient(work: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or on_nccl():
            return wait(work, *args, **kwargs)
        if not _is_collective(work):
            return run_in_thread(client, lambda: wait(work))
        while True:
            try:
                return wait(work, _LOOK_EVERY)
            except RuntimeError:
                if work.is_completed():
                    return wait(work)
                if client.broken:
                    raise Regroup from None

    return patient


def _is_collective(work: Any) -> bool:
    """A send or a receive has no future, and a timeout in its wait would close its connection."""
    try:
        work.get_future()
    except RuntimeError:
        return False
    return True


class Relay(dist.ProcessGroup):
    """Stands for a gloo group in DDP's C++, and waits in Python before that can wait by itself."""

    def __init__(self, group: Any) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._group = group

    def allreduce(self, *args: Any) -> Any:
        work = self._group.allreduce(*args)
        if torch_private.in_backward():
            torch_private.after_backward(work.wait)
        return work

    def broadcast(self, *args: Any) -> Any:
        return _awaited(self._group.broadcast(*args))

    def allgather(self, *args: Any) -> Any:
        return _awaited(self._group.allgather(*args))


def relayed(group: Any) -> Any:
    return Relay(group) if type(group) is dist.ProcessGroup and group.name() == "gloo" else group


def _awaited(work: Any) -> Any:
    work.wait()
    return work
