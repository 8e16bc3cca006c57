"""Tells the workers that a failure has caught in the barrier before an update whether to apply it.

They follow those that have come back. If one of those has the next step, it passed the barrier, so
all had entered it. If one has the same step, it never entered, so none has passed. A stuck
worker with the same step may be in the barrier still, and proves nothing.
"""

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.protocol.messages import DecideUpdate, Quiesced
from outlast.protocol.values import StateVersion


class PendingUpdates:
    def __init__(self, context: Context, workers: WorkerGroup) -> None:
        self._context = context
        self._workers = workers
        self._waiting: dict[Worker, StateVersion] = {}
        self._version: StateVersion | None = None  # The newest at which one waits.
        self._held: set[StateVersion | None] = set()  # By those that have come back.
        self._held_outside: set[StateVersion | None] = set()  # By those that are not stuck.
        self._patience = context.deadline()

    def begin(self) -> None:
        """A generation starts."""
        self._version = None
        self._held.clear()
        self._held_outside.clear()

    def add(self, worker: Worker, version: StateVersion) -> None:
        self._waiting[worker] = version
        self._version = max(version, self._version or version)

    def on_back(self, worker: Worker, quiesced: Quiesced) -> None:
        self.forget(worker)
        self._held.add(quiesced.version)
        if not quiesced.stuck:
            self._held_outside.add(quiesced.version)

    def forget(self, worker: Worker) -> None:
        self._waiting.pop(worker, None)

    def advance(self) -> None:
        training, version, held = self._workers.training, self._version, self._held
        if not self._waiting or version is None:
            self._patience.cancel()
            return
        following = StateVersion(version.term, version.generation, version.step + 1)
        if (
            following in held
            or version in self._held_outside
            or len(self._waiting) == len(training)
            # The rest may be slow to apply theirs. The waiting ones must not be killed for that.
            or self._patience.waited(self._context.settings.regroup_timeout_s / 2)
        ):
            for worker, at in self._waiting.items():
                self._context.tell(worker, DecideUpdate(at == version and following in held))
            self._waiting.clear()
            self._patience.cancel()
