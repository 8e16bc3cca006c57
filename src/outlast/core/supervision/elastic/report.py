"""What an elastic job says of its progress, in the event log."""

from outlast.core.components import Components
from outlast.core.supervision.elastic.phases import GroupPhase, is_below_minimum, is_stepping
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.core.supervision.generation import Generation
from outlast.core.telemetry.metrics import Curve
from outlast.protocol import messages as m
from outlast.protocol import records
from outlast.wording import count, name_ranks


class GroupReport:
    def __init__(self, parts: Components, workers: WorkerGroup) -> None:
        self._parts, self._context = parts, parts.context
        self._workers = workers
        self._curve = Curve(parts.context.now)
        self._has_trained = False
        self.step: int | None = None  # The furthest of this generation.
        self.failed_at: float | None = None  # Until all ranks have made a step again.

    def note_step(self, step: int) -> None:
        self.step = max(self.step or 0, step)

    def note_failure(self, at: float | None = None) -> None:
        if self.failed_at is None:
            self.failed_at = self._context.now if at is None else at

    def on_heartbeat(self, heartbeat: m.Heartbeat) -> None:
        self.note_step(heartbeat.step)
        if record := self._curve.add(heartbeat, self._context.now):
            self._context.log(record)

    def flush(self) -> None:
        if record := self._curve.flush():
            self._context.log(record)

    def on_generation(self, before: Generation | None, new: Generation, step: int) -> None:
        """Call it while the new members still count as quiesced."""
        context, ranks, quiesced = self._context, len(new.members), self._workers.quiesced
        self.flush()
        self._curve.begin(ranks)
        self.step = step
        if before is None or before.members != new.members or new.origin != "peers":
            sizes = [len(before.members)] if before else [each.ranks for each in quiesced.values()]
            resized = any(size not in (0, ranks) for size in sizes)
            size = ranks, len(new.nodes)
            context.log(records.GroupFormed(context.generation, *size, step, new.origin, resized))

    def on_stepping(self, generation: Generation, step: int, *, full_size: bool) -> None:
        """Every member has made its first step."""
        context = self._context
        if self.failed_at is not None:
            seconds = round(context.now - self.failed_at, 4)
            size, origin = len(generation.members), generation.origin
            context.log(records.Recovered(context.generation, size, step, origin, seconds))
            if full_size:
                self.failed_at = None

    def activity(self, phase: GroupPhase) -> records.Activity:
        parts, training, ending = self._parts, self._workers.training, self._context.outcome.decided
        if is_below_minimum(phase):
            return "waiting_for_nodes"
        self._has_trained |= is_stepping(phase)
        if self.failed_at is not None and not is_stepping(phase):
            return "recovery"
        if not training and (parts.snapshots.staging or parts.writer.writes):
            return "checkpoint"
        if self._has_trained and (training or not ending):
            return "training"
        if parts.progress.recovering:
            return "recovery"
        return "shutdown" if ending else "startup"

    def waiting_for(self, activity: records.Activity) -> str:
        workers, running = self._workers, self._context.membership.workers
        if activity == "waiting_for_nodes":
            return f"nodes: {self._parts.placement.shortfall()}"
        if activity == "training":
            return ""
        if workers.starting:
            return f"{name_ranks(worker.rank for worker in workers.starting)} to start"
        if workers.training:
            what = "come back and regroup" if workers.quiesced else "make a first step"
            return f"{name_ranks(worker.rank for worker in workers.training)} to {what}"
        what = "exit" if self._context.outcome.decided else "start"
        return f"{count(len(running), 'worker')} to {what}" if running else ""
