"""Makes the waits on gloo interruptible.

Shutting down a group's sockets ends nearly every wait. But if a connection is reset while a send is
half done, gloo never wakes the sender. So a thread that must return never waits on gloo alone.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from outlast.errors import Regroup
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.pytorch import torch_private

T = TypeVar("T")
_POLL_INTERVAL = timedelta(seconds=0.1)


def run_in_thread(client: ElasticClient, call: Callable[[], T]) -> T:
    """Raises ``Regroup`` if the group breaks first. The thread is then left to time out."""
    spec = client.spec
    assert spec is not None
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)
        client.wake()

    threading.Thread(target=work, name="outlast-wait", daemon=True).start()
    client.await_unless_broken(spec, outcome.done)
    return outcome.result()


def interruptible(
    client: ElasticClient, wait: Callable[..., Any], on_nccl: Callable[[], bool]
) -> Callable[..., Any]:
    """A replacement for ``Work.wait``."""

    def polling_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or on_nccl():
            return wait(work, *args, **kwargs)
        if not _is_collective(work):
            return run_in_thread(client, lambda: wait(work))
        while True:
            try:
                return wait(work, _POLL_INTERVAL)
            except RuntimeError:
                if work.is_completed():
                    return wait(work)
                if client.broken:
                    raise Regroup from None

    return polling_wait


def _is_collective(work: Any) -> bool:
    """False for a send or a receive, where a wait that times out would close the connection."""
    try:
        work.get_future()
    except RuntimeError:
        return False
    return True


class Relay(dist.ProcessGroup):
    """Replaces a gloo group inside DDP.

    DDP waits in C++, where it cannot be interrupted. This group waits in Python first, so DDP only
    ever finds work that is complete.
    """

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
