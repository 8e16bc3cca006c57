"""Deals with the members of a broken group that do not come back to regroup.

One that is stuck quiesces from a side thread. Its state is staged if it is needed, and the worker
is restarted, which costs no step and is no failure of its own. One that is only slow is waited for.
"""

from outlast.core.components import Components
from outlast.core.nodes import Worker
from outlast.core.snapshots import rescue, restore_sources
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.supervision.elastic.phases import Interrupted
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.protocol import records
from outlast.protocol.messages import HandOver
from outlast.wording import name_ranks


class Survivors:
    def __init__(self, parts: Components, workers: WorkerGroup, saver: StateSaver) -> None:
        self._parts, self._context = parts, parts.context
        self._workers = workers
        self._saver = saver
        self._restarting: set[Worker] = set()
        self._staging = parts.context.deadline()
        self.stalled = False  # The group was broken because all waited for their GPUs.

    def await_late(self, phase: Interrupted) -> None:
        context, workers = self._context, self._workers
        giving_up = context.outcome.decided and not context.outcome.stopped
        timeout_s = context.settings.regroup_timeout_s
        if giving_up:
            timeout_s = min(timeout_s, context.settings.failure_grace_s)
        if not phase.come_back.waited(timeout_s):
            return
        holds = next((each for each in workers.quiesced.values() if each.version), None)
        if holds is None and not giving_up:
            return  # While the late workers hold the only state, the hang detector has them.
        if holds is not None and (holds.divided or holds.per_rank):  # They may hold a part of it.
            if not phase.asked:
                phase.asked = True
                for worker in workers.training:
                    context.tell(worker, HandOver())
            if not phase.answers.waited(rescue.ANSWER_PATIENCE_S):
                return
        for worker in workers.training:
            workers.kill(worker, f"it did not come back to regroup within {timeout_s:g} s")

    def kill_slow_stagers(self) -> None:
        """Kills quiesced workers that are stuck in staging, which the hang detector ignores."""
        snapshots, limit_s = self._parts.snapshots, self._context.settings.elastic_hang_timeout_s
        if self._workers.stuck:  # Their GPUs may not answer.
            limit_s = min(limit_s, rescue.LIMIT_S)
        if self._workers.training or self._parts.writer.writes or not snapshots.staging:
            self._staging.cancel()
        elif self._staging.waited(limit_s):
            for worker in [w for snapshot in snapshots.staging.values() for w in snapshot.awaited]:
                self._workers.kill(worker, f"it did not copy its state within {limit_s:g} s")

    def restart_stuck(self) -> bool:
        """Once all have quiesced. Returns whether none is left that is stuck."""
        context, workers = self._context, self._workers
        if not workers.stuck:
            return True
        if self._parts.snapshots.staging or (
            self._needed() and not self._saver.save(durable=False)
        ):
            return False
        stuck = list(workers.stuck)
        to_blame = self.stalled and len(stuck) < len(workers.quiesced)
        if not to_blame:
            ranks = name_ranks(worker.rank for worker in stuck)
            context.log(records.Waiting(f"restarting {ranks}, stuck in the broken process group"))
        for worker in stuck:
            workers.remove(worker)
            if to_blame:
                workers.kill(worker, "its GPU stayed busy after the collectives were aborted")
            else:
                self._restarting.add(worker)
                context.dismiss(worker, None, 0)
        return True

    def on_exit(self, worker: Worker) -> None:
        """A successor starts only now, since it needs the GPU's memory."""
        if worker in self._restarting:
            self._restarting.remove(worker)
            self._parts.placement.vacate(worker)

    def _needed(self) -> bool:
        """Whether the stuck workers hold anything that the others do not."""
        quiesced = self._workers.quiesced
        free = {worker: each for worker, each in quiesced.items() if not each.stuck}
        best, without = restore_sources.newest_whole(quiesced), restore_sources.newest_whole(free)
        if best is None:
            return False
        if without is None or without[0] != best[0]:
            return True
        revised = [worker for worker in best[1] if quiesced[worker].revised]
        return bool(revised) and not any(worker in free for worker in revised)
