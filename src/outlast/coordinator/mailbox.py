"""``requests/`` in a run folder: how a command on any machine asks something of a live run.

A request names the launch that it is for, so no later launch obeys it. It stays until that launch
is over, so a coordinator that takes over finds it too. Obeying one twice must do no harm.
"""

import contextlib
import secrets
from typing import Annotated

import msgspec

from outlast.checkpoints import checksummed
from outlast.protocol.values import Value
from outlast.storage.base import Storage

REQUESTS = "requests"


class _Request(Value, tag_field="request", omit_defaults=False):
    pass


class StopRequest(_Request, tag="stop"):
    """Stop the whole job. With ``kill``, the workers' grace is over."""

    signal: str  # For a plain script that has no --stop-signal.
    host: str
    kill: bool = False


class StacksRequest(_Request, tag="stacks"):
    """Write every worker's stack to ``reply_path(name)``. Whoever asks removes that."""

    name: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


Request = StopRequest | StacksRequest


def reply_path(name: str) -> str:
    return f"{REQUESTS}/reply-{name}.json"


def post(storage: Storage, launch: str, request: Request) -> str:
    """Blocks. Returns the request's path in the run folder."""
    path = f"{REQUESTS}/{launch}-{secrets.token_hex(8)}.json"
    storage.create(path, checksummed.encode(request))
    return path


def reply(storage: Storage, name: str, answer: object) -> None:
    storage.create(reply_path(name), checksummed.encode(answer))


def withdraw(storage: Storage, path: str) -> None:
    with contextlib.suppress(OSError):
        storage.remove(path)


def poll_interval_s(storage: Storage) -> float:
    return 0.5 if storage.is_local else 2.0  # Object stores charge for each listing.
