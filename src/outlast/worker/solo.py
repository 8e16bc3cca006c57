"""Stands in for the agent under plain ``python``: one worker, and nowhere to save."""

import secrets
import warnings
from collections.abc import Callable

from outlast.core.messages import (
    Borrow,
    Captured,
    Digests,
    Form,
    FromOwnWorker,
    FromPeers,
    Lent,
    Parked,
    Prepare,
    Prepared,
    Release,
    Saved,
    StoreCall,
    ToOwnWorker,
    Warn,
)
from outlast.core.store import Store
from outlast.core.values import ExitCode, Raised, Stamp


class Solo:
    run_dir = ""

    def __init__(self) -> None:
        self._run_id = secrets.token_hex(8)
        self._generation = -1
        self._store = Store()

    def listen(self, handler: Callable[[ToOwnWorker], None]) -> None:
        self._tell = handler

    def send(self, message: FromOwnWorker) -> None:
        match message:
            case Parked(cause="returned"):
                self._tell(Release(ExitCode.FINISHED))
            case Parked(stamp=stamp):
                self._generation += 1
                self._store = Store()
                source, step = FromPeers([0]), stamp.step if stamp else 0
                self._tell(
                    Form(0, self._generation, 0, 1, source, step, self._run_id, interface="lo")
                )
            case StoreCall():
                for _, reply in self._store.handle("", message):
                    self._tell(reply)
            case Warn():
                warnings.warn(message.text, stacklevel=1)
            case Borrow():
                self._tell(Lent(problem="there is no run folder"))
            case Prepare():
                self._tell(Prepared([]))
            case Captured():
                self._tell(Saved(message.stamp, message.problem))
                warnings.warn("no checkpoint is saved without `outlast run`", stacklevel=1)

    def leave(self, error: Raised) -> None:
        pass

    def publish_digests(self, stamp: Stamp, digests: Digests) -> None:
        pass

    def publish_step(self, step: int) -> None:
        pass
