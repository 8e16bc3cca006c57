"""Tells the workers of a broken group when they may abort NCCL.

One rank's abort lets the kernels of others finish on garbage, on any node, and they see no error.
A rank that knows that the group is broken commits nothing more. So the abort waits until every
member has said that it knows, has come back, or has gone. A healthy step pays nothing for that.

A member may be frozen or cut off, and the others do not wait long for it. If it returns, its state
counts only up to the step at which all the others' collectives had finished.
"""

import msgspec

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.protocol.messages import Abort, Quiesced
from outlast.protocol.values import StateVersion

PATIENCE_S = 5.0


class AbortGate:
    def __init__(self, context: Context, workers: WorkerGroup) -> None:
        self._context = context
        self._workers = workers
        self._waiting: dict[Worker, StateVersion] = {}
        self._waiting_members: set[Worker] = set()  # Those of them that have not come back.
        self._open = False
        self._patience = context.deadline()
        # By term and generation: the last step that no abort can have spoilt, and who knew in time.
        self._aborted: dict[tuple[int, int], tuple[int, set[str]]] = {}

    def begin(self) -> None:
        """A generation starts. Its members abort what is left of the last one as they join."""
        self._open = False
        self._waiting.clear()
        self._waiting_members.clear()
        self._patience.cancel()

    def on_stepping(self) -> None:
        """All members have made a step, so no state of an earlier generation will be chosen."""
        self._aborted.clear()

    def add(self, worker: Worker, settled: StateVersion) -> None:
        if self._open:
            self._context.tell(worker, Abort())
            return
        self._waiting[worker] = settled
        if worker in self._workers.training:
            self._waiting_members.add(worker)

    def on_left(self, worker: Worker) -> None:
        """The worker no longer trains. One that is exiting still waits for the answer."""
        self._waiting_members.discard(worker)

    def advance(self) -> None:
        context, workers = self._context, self._workers
        if not self._waiting:
            return
        all_know = len(self._waiting_members) == len(workers.training)
        if not all_know and not self._patience.waited(PATIENCE_S):
            return
        # An abort also waits for those of the other ranks on its node, so all must abort together.
        told = [*self._waiting, *(w for w in workers.quiesced if w not in self._waiting)]
        knew = {worker.id for worker in told}
        held = [each.version for each in workers.quiesced.values() if each.version]
        for version in sorted([*self._waiting.values(), *held]):
            self._aborted.setdefault((version.term, version.generation), (version.step, knew))
        for worker in told:
            if worker.id in context.membership.workers:
                context.tell(worker, Abort())
        self.begin()
        self._open = True

    def vet(self, worker: Worker, holds: Quiesced) -> Quiesced:
        """Takes away a state that may have come from an aborted collective."""
        version = holds.version
        if version is None or (version.term, version.generation) not in self._aborted:
            return holds
        unspoilt, knew = self._aborted[version.term, version.generation]
        if worker.id in knew or version.step <= unspoilt:
            return holds
        return msgspec.structs.replace(holds, version=None)
