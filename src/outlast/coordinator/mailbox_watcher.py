"""Polls the ``mailbox`` for the requests of ``outlast stop``, ``status`` and ``readmit``."""

import asyncio
import contextlib
from collections.abc import Callable

from outlast.checkpoints import checksummed
from outlast.coordinator.health_records import readmissions_among
from outlast.coordinator.mailbox import REQUESTS, Request, poll_interval_s, withdraw
from outlast.core.actions import ReadmissionAsked
from outlast.errors import OutlastError
from outlast.storage.base import Storage
from outlast.system.executor import SerialExecutor

_LARGEST_BYTES = 2**16

Asked = Request | ReadmissionAsked


class MailboxWatcher:
    def __init__(self, storage: Storage, launch: str) -> None:
        self._storage = storage
        self._launch = launch
        self._seen: set[str] = set()
        self._removed_stale = False

    async def serve(self, ready: Callable[[], bool], on_request: Callable[[Asked], None]) -> None:
        """Runs until it is cancelled. Requests wait while ``ready`` says no."""
        executor, waiting = SerialExecutor("outlast-mailbox"), []
        try:
            while True:
                waiting += await executor.run(self._collect)
                while waiting and ready():
                    on_request(waiting.pop(0))
                await asyncio.sleep(poll_interval_s(self._storage))
        finally:
            await executor.finish(0)

    def _collect(self) -> list[Asked]:
        """Returns the new requests. A file that storage fails to give is tried at the next poll."""
        storage = self._storage
        requests: list[Asked] = []
        with contextlib.suppress(OSError):
            for name in sorted(set(storage.names(REQUESTS)) - self._seen):
                path = f"{REQUESTS}/{name}"
                requests += map(ReadmissionAsked, readmissions_among([name]))
                if name.startswith(f"{self._launch}-"):
                    # One that is damaged, or from a later release, is not for us.
                    with contextlib.suppress(OutlastError, FileNotFoundError, IsADirectoryError):
                        if storage.size(path) <= _LARGEST_BYTES:
                            requests.append(checksummed.decode(storage.read(path), Request, path))
                elif not self._removed_stale and name.endswith(".json"):
                    # Remove other launches' requests only at the first poll. Later we may have been
                    # deposed without knowing it, and the request may be for our successor.
                    withdraw(storage, path)
                self._seen.add(name)
        self._removed_stale = True
        return requests
