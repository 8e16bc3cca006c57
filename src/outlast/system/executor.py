"""Blocking work, kept off an event loop.

The threads are daemons, unlike asyncio's own: a call that hangs on a dead file server must not
keep the launcher from exiting.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class SerialExecutor:
    """Runs calls one after another, on a thread of its own."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue.put((call, future))
        return future

    @property
    def backlog(self) -> int:
        return self._queue.qsize()

    async def finish(self, timeout_s: float) -> bool:
        """Ends the thread once the queued calls are done. Returns whether they were in time."""
        last = self.run(lambda: None)
        self._queue.put(None)
        done, _ = await asyncio.wait([last], timeout=timeout_s)
        return bool(done)

    def _serve(self) -> None:
        while item := self._queue.get():
            call, future = item
            outcome: tuple[object, Exception | None]
            try:
                outcome = call(), None
            except Exception as error:
                outcome = None, error
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(_settle, future, *outcome)
            del item, call, future, outcome


def _settle(future: "asyncio.Future[Any]", result: object, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
