"""``requests/`` in a run folder: how a command on any machine asks something of a live run.

A request names the launch that it is for, so no later launch obeys it. It stays until that launch
is over, so a coordinator that takes over finds it too. Obeying one twice must do no harm.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from typing import Annotated

import msgspec

from outlast.checkpoints import sealed
from outlast.checkpoints.storage import Storage
from outlast.core.values import Value
from outlast.errands import Errands
from outlast.errors import OutlastError

REQUESTS = "requests"
_LARGEST_BYTES = 2**16


class _Request(Value, tag_field="request", tag=str.lower, omit_defaults=False):
    pass


class Stop(_Request):
    """Stop the whole job. With ``kill``, the workers' grace is over."""

    signal: str  # For a plain script that has no --stop-signal.
    host: str
    kill: bool = False


class Stacks(_Request):
    """Write every worker's stack to ``reply_path(name)``. Whoever asks removes that."""

    name: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


Request = Stop | Stacks


def reply_path(name: str) -> str:
    return f"{REQUESTS}/reply-{name}.json"


def post(storage: Storage, launch: str, request: Request) -> str:
    """Blocks. Returns the request's path in the run folder."""
    path = f"{REQUESTS}/{launch}-{secrets.token_hex(8)}.json"
    storage.create(path, sealed.seal(request))
    return path


def reply(storage: Storage, name: str, answer: object) -> None:
    storage.create(reply_path(name), sealed.seal(answer))


def withdraw(storage: Storage, path: str) -> None:
    with contextlib.suppress(OSError):
        storage.remove(path)


def look_every_s(storage: Storage) -> float:
    return 0.5 if storage.renames else 2.0  # Object stores charge for each listing.


class Mailbox:
    """The coordinator's end."""

    def __init__(self, storage: Storage, launch: str) -> None:
        self._storage = storage
        self._launch = launch
        self._seen: set[str] = set()
        self._tidied = False

    async def serve(self, ready: Callable[[], bool], obey: Callable[[Request], None]) -> None:
        """Runs until it is cancelled. Requests wait while ``ready`` says no."""
        errands, waiting = Errands("outlast-mailbox"), []
        try:
            while True:
                waiting += await errands.run(self._collect)
                while waiting and ready():
                    obey(waiting.pop(0))
                await asyncio.sleep(look_every_s(self._storage))
        finally:
            await errands.finish(0)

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
                            requests.append(sealed.unseal(storage.read(path), Request, path))
                elif not self._tidied and name.endswith(".json"):
                    # Only now: later we may have been deposed, and it may be a successor's.
                    withdraw(storage, path)
                self._seen.add(name)
        self._tidied = True
        return requests
