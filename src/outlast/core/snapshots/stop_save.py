"""Saves the last commit of workers that must stop, and are slow to reach the next one.

A scheduler kills the job when its own grace period is over, which may be far shorter than a step
or an evaluation. So a side thread of each worker copies the last commit while that work goes on.
"""

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.protocol.messages import QueryState, Quiesced

COMMIT_PATIENCE_S = 5.0  # Or a quarter of --shutdown-timeout, if that is less.
ANSWER_PATIENCE_S = 2.0


class StopSave:
    def __init__(self, context: Context, snapshots: SnapshotTracker) -> None:
        self._context = context
        self._offers: dict[Worker, Quiesced] = {}
        self._unanswered: set[Worker] | None = None  # None between two rounds of asking.
        self._saving = False
        self._saver = StateSaver(context, snapshots, self._offers)
        self._next_round = context.deadline()
        self._answers = context.deadline()

    def advance(self, training: dict[Worker, None], quiesced: dict[Worker, Quiesced]) -> None:
        """It asks again and again: a worker that was inside its optimizer's step offers nothing."""
        context = self._context
        patience_s = min(COMMIT_PATIENCE_S, context.settings.shutdown_timeout_s / 4)
        if not self._next_round.waited(patience_s):
            return
        if self._unanswered is None:
            self._unanswered = {worker for worker in training if not worker.dismissed}
            for worker in training:
                context.tell(worker, QueryState())
        if not self._saving:
            if self._unanswered and not self._answers.waited(min(ANSWER_PATIENCE_S, patience_s)):
                return
            self._offers.update(quiesced)
            self._saving = True
        if self._saver.save(durable=True):
            self.cancel()
            self._next_round.set(context.now + max(patience_s, 1))

    def on_offered(self, worker: Worker, offer: Quiesced) -> None:
        if self._unanswered is not None and worker in self._unanswered and not self._saving:
            self._unanswered.remove(worker)
            self._offers[worker] = offer

    def forget(self, worker: Worker) -> None:
        self._offers.pop(worker, None)
        if self._unanswered is not None:
            self._unanswered.discard(worker)

    def cancel(self) -> None:
        self._offers.clear()
        self._unanswered, self._saving = None, False
        self._next_round.cancel()
        self._answers.cancel()
