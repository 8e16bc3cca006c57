"""Saves a survivor's last commit into memory, before a restarting job stops all its workers.

This is the "just-in-time checkpoint" of Gupta et al. (EuroSys 2024). A side thread of each worker
answers, so it does not matter whether the training thread has raised or is stuck in a collective.
"""

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.protocol.messages import QueryState, Quiesced, Release
from outlast.protocol.values import ExitCode

ANSWER_PATIENCE_S = 2.0  # For the other workers, once one has offered a state.
LIMIT_S = 120.0


class Rescue:
    """Serves one failure. A worker that has been asked does not train on until it is released."""

    def __init__(self, context: Context, snapshots: SnapshotTracker, workers: list[Worker]) -> None:
        self._context = context
        self._snapshots = snapshots
        self._asked = dict.fromkeys(workers)
        self._unanswered = set(workers)
        self._offers: dict[Worker, Quiesced] = {}
        self._saver: StateSaver | None = None  # Once the answers are in.
        self._answers = context.deadline()
        self._limit = context.deadline()
        self._began = context.now
        self.over = not workers
        for worker in workers:
            context.tell(worker, QueryState())

    def on_offered(self, worker: Worker, holds: Quiesced) -> None:
        if self.over or worker not in self._asked:
            self._context.tell(worker, Release(ExitCode.FAILED))
        elif worker in self._unanswered and self._saver is None:
            self._unanswered.remove(worker)
            self._offers[worker] = holds

    def forget(self, worker: Worker) -> None:
        self._asked.pop(worker, None)
        self._unanswered.discard(worker)
        self._offers.pop(worker, None)

    def advance(self) -> bool:
        """Returns whether it is over."""
        if not self.over and (self._limit.waited(LIMIT_S) or self._save()):
            self.release()
        return self.over

    def release(self) -> None:
        self.over = True
        for worker in self._asked:
            self._snapshots.on_departure(worker)
            self._context.tell(worker, Release(ExitCode.FAILED))

    def _save(self) -> bool:
        if self._saver is None:
            # The ranks are at most one step apart, and one that is in its update may have the newer
            # state. With no state at all so far, a slow update is worth a longer wait.
            offered = any(holds.version for holds in self._offers.values())
            patience_s = ANSWER_PATIENCE_S if offered else self._context.settings.failure_grace_s
            if self._unanswered and not self._answers.reached(self._began + patience_s):
                return False
            for worker in self._asked:  # A snapshot that is under way will get no further parts.
                self._snapshots.on_departure(worker)
            self._saver = StateSaver(self._context, self._snapshots, self._offers)
        return self._saver.save(durable=False)
