"""Acts on an invariant job's audits: takes the run back to before a worker's wrong results.

Such a worker's gradients reach every replica alike, so all later states are spoilt: those of the
survivors, the snapshots and the checkpoints. The rewind is journaled at once, with the generation
that it gives up. So a successor refuses those states too, though the survivors still offer them.

Until that record is stored, the worker stays and no group forms. If the coordinator is lost
meanwhile, its successor then finds the same worker in its first audit.
"""

import functools

import msgspec

from outlast.core.components import Components
from outlast.core.nodes import Worker
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.protocol.agent_messages import StopWorker
from outlast.protocol.audits import FaultyWorker, Vouched
from outlast.protocol.messages import Quiesced
from outlast.protocol.records import RunRewound
from outlast.protocol.values import StateVersion


class Audits:
    def __init__(self, parts: Components, workers: WorkerGroup) -> None:
        self._parts, self._context = parts, parts.context
        self._catalog = parts.checkpoints.catalog
        self._workers = workers

    def on_vouched(self, vouched: Vouched) -> None:
        if self._is_current(vouched.version):
            self._catalog.vouched_step = vouched.version.step

    def on_faulty(self, found: FaultyWorker, members: list[Worker]) -> bool:
        """Returns whether it is news. The group must then be broken."""
        context, parts, vouched = self._context, self._parts, self._catalog.vouched_step
        if not self._is_current(found.sound_at):
            return False
        if vouched is None:  # No audit has passed under this coordinator, or before a checkpoint.
            vouched = before.step if (before := self._catalog.latest()) else 0
        step = min(found.sound_at.step, vouched)  # Workers know only of audits since they joined.
        culprit = None if found.rank is None else members[found.rank]
        undone = parts.checkpoints.rewind(
            StateVersion(context.term, context.generation, step),
            functools.partial(self._remove, culprit, found.reason),
        )
        parts.decisions.rewind(step)
        parts.snapshots.drop_abandoned()
        for worker, holds in self._workers.quiesced.items():
            self._workers.quiesced[worker] = self.vet(holds)
        self._catalog.vouched_step = step
        checkpoint, snapshot = self._catalog.latest(), parts.snapshots.latest
        stored = max(checkpoint.step if checkpoint else 0, snapshot.version.step if snapshot else 0)
        who = f"rank {culprit.rank} on {culprit.node.host}" if culprit else "a worker"
        why = f"since {who} may have computed wrong results after step {step}"
        context.log(RunRewound(stored, why, undone, []))
        if culprit is None:
            context.outcome.fail(found.reason)
        return True

    def _remove(self, culprit: Worker | None, how: str) -> None:
        """A node that the job needs gets one more chance, since the fault may be the process's.

        Its new worker is audited in its first step.
        """
        if culprit is None or culprit.id not in self._context.membership.workers:
            return
        parts, node = self._parts, culprit.node
        reason = f"rank {culprit.rank} computed wrong results ({how})"
        again = node.quarantine is not None and node.quarantine.cause == "audit"
        if again or parts.placement.can_spare(node):
            parts.quarantine.add(node, "wrong_results", reason)
        else:
            parts.quarantine.add(node, "audit", reason)
            culprit.corruption = how
            self._workers.remove(culprit)  # No group takes it in while it dies.
            self._context.send(node, StopWorker(culprit.id, None, 0))

    def vet(self, holds: Quiesced) -> Quiesced:
        """Takes away a state that a rewind has given up."""
        if holds.version is None or not self._catalog.is_abandoned(holds.version):
            return holds
        return msgspec.structs.replace(holds, version=None, revised=False)

    def _is_current(self, version: StateVersion) -> bool:
        """Whether it is of this generation, and no rewind has ended that."""
        context = self._context
        current = (version.term, version.generation) == (context.term, context.generation)
        later = msgspec.structs.replace(version, step=version.step + 1)
        return current and not self._catalog.is_abandoned(later)
