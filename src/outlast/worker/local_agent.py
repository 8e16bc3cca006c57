"""Stands in for the agent under plain ``python``: one worker, and nowhere to save."""

import secrets
import sys
import warnings
from collections.abc import Callable

from outlast.core.membership.store import RendezvousStore
from outlast.core.telemetry import decision_text
from outlast.protocol.decisions import Decision
from outlast.protocol.local_messages import (
    AcquireBuffer,
    BufferGranted,
    BuffersPrepared,
    FromOwnWorker,
    PrepareBuffers,
    ToOwnWorker,
)
from outlast.protocol.messages import (
    Decided,
    Digests,
    FromPeers,
    InitGroup,
    Quiesced,
    Release,
    SaveFinished,
    SnapshotStaged,
    StoreCall,
    Warn,
)
from outlast.protocol.values import ExceptionInfo, ExitCode, StateVersion


class LocalAgent:
    run_dir = ""

    def __init__(self) -> None:
        self._run_id = secrets.token_hex(8)
        self._generation = -1
        self._decisions: tuple[Decision, ...] = ()
        self._store = RendezvousStore()

    def listen(self, handler: Callable[[ToOwnWorker], None]) -> None:
        self._deliver = handler

    def send(self, message: FromOwnWorker) -> None:
        match message:
            case Quiesced(cause="returned"):
                self._deliver(Release(ExitCode.FINISHED))
            case Quiesced(version=version):
                if message.proposal is not None:
                    self._decide(message.proposal)
                self._generation += 1
                self._store = RendezvousStore()
                source, step = FromPeers([0]), version.step if version else 0
                place = 0, self._generation, 0, 1
                self._deliver(
                    InitGroup(
                        *place,
                        source,
                        step,
                        self._run_id,
                        decisions=self._decisions,
                        interface="lo",
                    )
                )
            case Decided():
                self._decide(message.decision)
            case StoreCall():
                for _, reply in self._store.handle("", message):
                    self._deliver(reply)
            case Warn():
                warnings.warn(message.text, stacklevel=1)
            case AcquireBuffer():
                self._deliver(BufferGranted(problem="there is no run folder"))
            case PrepareBuffers():
                self._deliver(BuffersPrepared([]))
            case SnapshotStaged():
                self._deliver(SaveFinished(message.version, message.problem))
                warnings.warn("no checkpoint is saved without `outlast run`", stacklevel=1)

    def _decide(self, decision: Decision) -> None:
        self._decisions += (decision,)
        print(f"outlast: {decision_text.describe(decision)}", file=sys.stderr)

    def leave(self, error: ExceptionInfo) -> None:
        pass

    def publish_digests(self, version: StateVersion, digests: Digests) -> None:
        pass

    def publish_step(self, step: int) -> None:
        pass
