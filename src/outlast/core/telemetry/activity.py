"""What a job is doing, and what it waits for, as its parts' state shows."""

from dataclasses import dataclass

from outlast.core.checkpointing.snapshots import Saves
from outlast.core.context import Context
from outlast.core.failures.handler import FailureHandler
from outlast.core.failures.root_cause import count, name_ranks
from outlast.core.membership.placement import Placement
from outlast.core.membership.rendezvous import Rendezvous
from outlast.core.supervision.elastic import Group
from outlast.core.supervision.report_barrier import ReportBarrier
from outlast.core.telemetry.progress import ProgressLog
from outlast.protocol.records import Activity
from outlast.protocol.values import ExitCode


@dataclass
class ActivityTracker:
    context: Context
    sampler: ProgressLog
    placement: Placement
    rendezvous: Rendezvous
    failures: FailureHandler
    saves: Saves
    reports: ReportBarrier
    shaken: bool  # By a failure or a takeover, and has not trained since.
    _group: Group | None = None
    _staffed: object = None
    _restarts: int = 0
    _trains: bool = False  # The workers have got as far as training.

    def advance(self, group: Group | None, *, rendezvous: bool, closed: bool) -> None:
        context, before = self.context, self._group
        self._group = group
        if group is not before:
            self._trains = False
        if group is None and context.restarts > self._restarts:
            self.shaken, self._trains = True, False  # A lone worker is replaced in one go.
        self._restarts = context.restarts
        staffed = context.generation if group is None else group.generation
        if staffed != self._staffed and staffed is not None and context.membership.workers:
            self._staffed = staffed
            members = group.generation.members if group and group.generation else None
            self.sampler.note_ranks(members or context.membership.workers.values())
        activity = self._of_group(group) if group else self._of_gang(rendezvous=rendezvous)
        self.shaken = activity == "recovery" or (self.shaken and activity != "training")
        stepping = group or before
        step = stepping.step if stepping else self.reports.step
        stepped = group is not None or self.failures.reporting
        self.sampler.advance(
            activity, step, lambda: self._details(activity), stepped=stepped, now=closed
        )

    def _of_group(self, group: Group) -> Activity:
        if group.short:
            return "waiting_for_nodes"
        self._trains |= group.stepping
        if group.failed_at is not None and not group.stepping:
            return "recovery"
        if not group.training and (self.saves.capturing or self.saves.writing):
            return "checkpoint"
        if self._trains and (group.training or self.context.ending is None):
            return "training"
        if self.shaken:
            return "recovery"
        return "startup" if self.context.ending is None else "shutdown"

    def _of_gang(self, *, rendezvous: bool) -> Activity:
        context, failures = self.context, self.failures
        workers = context.membership.workers
        self._trains &= bool(workers)
        if rendezvous and self.rendezvous.short:
            return "waiting_for_nodes"
        if rendezvous and context.generation < 0 and not self.shaken:
            return "waiting_for_nodes" if context.settings.max_nodes > 1 else "startup"
        if failures.open:
            return "recovery"
        if failures.reporting:
            self._trains = bool(workers) and self.reports.stepped
        elif workers and not (failures.declared or failures.elastic):
            probed = next(iter(workers.values())).node.join.probed
            self._trains |= not probed or self.sampler.has_heard_from(len(workers))
        if self._trains:
            return "training"
        if self.reports.busy or self.saves.writing:
            return "checkpoint"
        if context.ending is not None:
            return "shutdown"
        return "recovery" if self.shaken else "startup"

    def _details(self, activity: Activity) -> tuple[str, dict[int, float]]:
        generation = self._group.generation if self._group else None
        stragglers = generation.stragglers.named() if generation and activity == "training" else {}
        return self._waiting_for(activity), stragglers

    def _waiting_for(self, activity: Activity) -> str:
        context, group = self.context, self._group
        membership, stopping = context.membership, context.ending_is(ExitCode.STOPPED)
        if activity == "waiting_for_nodes":
            short = group is not None or self.rendezvous.short
            return f"nodes: {self.placement.shortfall()}" if short else "the last call for nodes"
        if activity == "checkpoint":
            return "a checkpoint to be written"
        if activity == "training":
            if late := self.reports.late_ranks():
                return f"{name_ranks(late)} to report"
            return "a checkpoint, to stop" if stopping else ""
        if group is not None and group.starting:
            return f"{name_ranks(worker.rank for worker in group.starting)} to start"
        if group is not None and group.training:
            ranks = name_ranks(worker.rank for worker in group.training)
            return f"{ranks} to {'come back and regroup' if group.parked else 'make a first step'}"
        if not membership.workers and self.saves.catalog.pending and context.ending is not None:
            return count(len(self.saves.catalog.pending), "validation")
        if membership.workers:
            leaving = context.ending is not None or self.failures.open
            what = "exit" if leaving else "report" if self.reports.active else "start"
            return f"{count(len(membership.workers), 'worker')} to {what}"
        return ""
