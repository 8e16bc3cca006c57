"""The coordinator's end of the ``mailbox``."""

import asyncio
import contextlib
from collections.abc import Callable

from outlast.checkpoints import checksummed
from outlast.coordinator.mailbox import REQUESTS, Request, look_every_s, withdraw
from outlast.errors import OutlastError
from outlast.storage.base import Storage
from outlast.system.executor import SerialExecutor

_LARGEST_BYTES = 2**16


class Inbox:
    def __init__(self, storage: Storage, launch: str) -> None:
        self._storage = storage
        self._launch = launch
        self._seen: set[str] = set()
        self._tidied = False

    async def serve(self, ready: Callable[[], bool], obey: Callable[[Request], None]) -> None:
        """Runs until it is cancelled. Requests wait while ``ready`` says no."""
        executor, waiting = SerialExecutor("outlast-mailbox"), []
        try:
            while True:
                waiting += await executor.run(self._collect)
                while waiting and ready():
                    obey(waiting.pop(0))
                await asyncio.sleep(look_every_s(self._storage))
        finally:
            await executor.finish(0)

    def _collect(self) -> list[Request]:
        """What is new. Whatever storage fails to give is tried again at the next look."""
        storage, requests = self._storage, []
        with contextlib.suppress(OSError):
            for name in sorted(set(storage.names(REQUESTS)) - self._seen):
                path = f"{REQUESTS}/{name}"
                if name.startswith(f"{self._launch}-"):
                    # One that is damaged, or from a later release, is not for us.
                    with contextlib.suppress(OutlastError, FileNotFoundError, IsADirectoryError):
                        if storage.size(path) <= _LARGEST_BYTES:
                            requests.append(checksummed.unseal(storage.read(path), Request, path))
                elif not self._tidied and name.endswith(".json"):
                    # Only now: later we may have been deposed, and it may be a successor's.
                    withdraw(storage, path)
                self._seen.add(name)
        self._tidied = True
        return requests
