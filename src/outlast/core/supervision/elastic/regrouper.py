"""Decides, once no worker trains, when the next generation forms, of whom, and from what state."""

from dataclasses import dataclass

from outlast.core.components import Components
from outlast.core.nodes import Worker, assign_ranks
from outlast.core.outcome import JobResult
from outlast.core.snapshots import restore_sources
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.supervision.elastic.phases import Regrouping, Restarting
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.core.supervision.generation import may_grow
from outlast.core.supervision.group_size import GroupSize
from outlast.protocol import messages as m
from outlast.protocol.values import ExceptionInfo, ExitCode, ExitStatus
from outlast.wording import count

UNEXPLAINED_BREAKS = 5


@dataclass(frozen=True, slots=True)
class Plan:
    ranked: list[Worker]
    decision: restore_sources.RestoreDecision


class Regrouper:
    def __init__(self, parts: Components, workers: WorkerGroup, saver: StateSaver) -> None:
        self._parts, self._context = parts, parts.context
        self._workers, self._saver = workers, saver
        self._size = GroupSize()
        self._has_replicas = False  # Of the workers that have come back from this generation.
        self.unexplained = 0  # Generations in a row that broke with no step, and no known cause.

    @property
    def can_grow(self) -> bool:
        """Whether the workers that wait would make a larger group."""
        training, waiting = len(self._workers.training), len(self._workers.quiesced)
        return self._size.largest(training + waiting) > training

    def learn(self, quiesced: m.Quiesced) -> None:
        self._size.learn(quiesced)
        self._has_replicas |= quiesced.replica is not None

    def begin(self, members: int) -> None:
        """A generation starts."""
        self._stand_by(members)
        self._has_replicas = False
        self.unexplained += 1

    def plan(self, *, rebuild: bool, first: bool) -> Plan | Regrouping | Restarting:
        """``Regrouping`` means not yet. With ``rebuild``, only new processes can form a group."""
        context, parts, quiesced = self._context, self._parts, self._workers.quiesced
        if self._has_replicas:
            self._saver.save(durable=False)  # At once, before a shard's last holder is lost too.
        if not rebuild and (waiting := self._await_workers(first=first)):
            return waiting
        if not self._has_saved(rebuild=rebuild):
            return Regrouping()
        catalog, ranked = parts.checkpoints.catalog, assign_ranks(self._size.choose(quiesced))
        snapshot = parts.snapshots.latest
        if (
            snapshot
            and not snapshot.finite
            and any(d.cause == "weights" for d in parts.decisions.all)
        ):
            snapshot = None  # The run is going back to its last finite state, or else to its first.
        decision = restore_sources.choose(
            ranked,
            quiesced,
            snapshot,
            parts.checkpoints.resumable(),
            may_start_over=not catalog.had_any,
            nonfinite=context.settings.resume_nonfinite,
        )
        # If a node that holds a part of the snapshot has no worker here, go by way of storage.
        behind = restore_sources.passes_over(decision, parts.snapshots.latest)
        if behind and not rebuild and not self._saver.save(durable=True):
            return Regrouping()
        if any(decision is None or decision.step < version.step for version in parts.writer.writes):
            return Regrouping()  # A newer state is on its way to storage.
        if self.unexplained > UNEXPLAINED_BREAKS:
            errors = (each.error for each in quiesced.values() if each.error)
            error = next(errors, ExceptionInfo("no error was reported"))
            reason = f"the workers cannot keep a process group together: {error.summary}"
            context.outcome.decide(JobResult(ExitCode.FAILED, reason, ExitStatus(1, error=error)))
        elif decision is None and catalog.had_any and not rebuild:
            context.outcome.fail(catalog.refusal())
        elif decision is None or rebuild:
            return Restarting(context.deadline())
        else:
            return Plan(ranked, decision)
        return Regrouping()

    def _await_workers(self, *, first: bool) -> Regrouping | None:
        """The first generation waits for all who are starting; later ones only for the minimum."""
        context, workers = self._context, self._workers
        short = self._size.largest(len(workers.quiesced)) < context.min_workers
        if self._parts.snapshots.staging or (workers.starting and (short or first)):
            return Regrouping()
        if short and len(context.membership.workers) == len(workers.quiesced):  # None is exiting.
            self._saver.save(durable=True)
            if len(workers.quiesced) >= context.min_workers:
                self._on_unusable_size()
            return Regrouping(below_minimum=True)
        return Regrouping() if short else None

    def _on_unusable_size(self) -> None:
        """There are as many workers as the job needs, but the script's mesh cannot use them."""
        context, workers = self._context, len(self._workers.quiesced)
        staying = sum(not node.drain_signal for node in context.membership.active.values())
        if may_grow(context, staying, workers):
            context.warn(f"{count(workers, 'worker')} cannot train: {self._size.describe()}")
        else:
            context.outcome.refuse(self._size.describe())

    def _has_saved(self, *, rebuild: bool) -> bool:
        """Starts the saves that must come before a new generation. Returns whether it may form."""
        snapshots = self._parts.snapshots
        if snapshots.staging:
            return False
        if rebuild and self._parts.placement.capacity() < self._context.min_workers:
            return self._saver.save(durable=True)  # The wait for nodes may be long.
        if snapshots.checkpoint_owed and not self._parts.writer.writes:
            snapshots.checkpoint_owed = False
            # Only the copy into memory is waited for. It is written while training goes on.
            if not self._saver.save(durable=True) and snapshots.staging:
                return False
        # New processes, and workers that each hold only a part, get the state through a snapshot.
        divided = any(quiesced.divided for quiesced in self._workers.quiesced.values())
        return not (rebuild or divided) or self._saver.save(durable=False)

    def _stand_by(self, members: int) -> None:
        """The workers that a generation leaves out wait as newcomers do, and hold nothing new."""
        quiesced = self._workers.quiesced
        for rank, worker in enumerate(quiesced, members):
            if quiesced[worker].ranks:  # The aborts of its former peers may wait for its own.
                self._context.tell(worker, m.Abort())
            worker.rank, worker.stepped, quiesced[worker] = rank, False, m.Quiesced("start")
        if quiesced:
            idle = f"{len(quiesced)} of {members + len(quiesced)} workers will stand by"
            self._context.warn(f"{idle}: {self._size.describe()}")
