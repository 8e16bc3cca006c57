"""The reports of a gang that uses ``outlast.train``: their barrier, and stopping at one."""

from outlast.core.actions import Reserve, StagingReady
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.queries import CatalogQueries
from outlast.core.checkpointing.scans import Scans
from outlast.core.checkpointing.uploads import Upload, Uploads
from outlast.core.context import Context, JobResult
from outlast.core.failures.handler import FailureHandler
from outlast.core.failures.root_cause import count, name_ranks
from outlast.core.membership.nodes import Node, Worker
from outlast.core.supervision.step_agreement import StepAgreement
from outlast.core.telemetry import unused_settings
from outlast.core.telemetry.metrics import Curve, scalars
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.messages import StepHeld, WorkerMessage
from outlast.protocol.records import Recovered, Waiting
from outlast.protocol.report_messages import (
    BarrierPassed,
    BarrierReached,
    MetricsLogged,
    QueryCatalog,
    Registered,
    Stopping,
    UploadFinished,
)
from outlast.protocol.values import ExitCode, Metrics, StateVersion


class ReportBarrier:
    def __init__(self, context: Context, catalog: Catalog, failures: FailureHandler) -> None:
        self._context = context
        self._catalog = catalog
        self._failures = failures
        self._curve = Curve(context.now)
        self._curve.begin(1)
        self.scans = Scans(context)
        self.uploads = Uploads(context, catalog, self.scans)
        self._inquiries = CatalogQueries(context, catalog, self.uploads, self.scans)
        self._reserving: Upload | None = None
        self.begin()

    def begin(self) -> None:
        """A launch starts."""
        self.active = False  # A worker of this launch has enrolled.
        self.over = False  # The workers have made their last report, as they were asked to.
        self._members = list(self._context.membership.workers.values())
        self._arrivals: dict[Worker, BarrierReached] = {}
        self._gone: list[tuple[Worker, bool]] = []  # Each with whether it had simply finished.
        self._count = 0
        self._step = 0
        self._stop: StepAgreement | None = None
        if self._members:
            unused_settings.check_at_start(self._context)

    @property
    def busy(self) -> bool:
        return bool(self.uploads.open) or self._reserving is not None

    @property
    def stepped(self) -> bool:
        """Whether this launch has made a step."""
        return self._step > 0

    @property
    def step(self) -> int | None:
        """The run's reports so far, or None if it makes none."""
        if self.stepped:
            return self._step
        latest = self._resumable()
        return latest.step if latest else 0 if self._failures.reporting else None

    def late_ranks(self) -> list[int]:
        arrivals = self._arrivals
        return (
            [worker.rank for worker in self._members if worker not in arrivals] if arrivals else []
        )

    def clear(self) -> None:
        """All workers are gone, and nothing is ``busy``."""
        self.uploads.clear()
        self._inquiries.clear()
        self.active = False
        if record := self._curve.flush():
            self._context.log(record)
        if self._context.ending_is(ExitCode.FINISHED):
            asked = self.uploads.asked_to_validate
            unused_settings.check_at_end(self._context, self._catalog, asked_to_validate=asked)

    def wind_up(self, signal: str | None, why: str) -> None:
        """Has all ranks leave after the next report that has a checkpoint."""
        if self._stop is None:
            self._stop = StepAgreement(self._context, self._members)
            self._stop.want("park")
            self._context.log(Waiting(f"waiting for the next reported checkpoint, {why}"))
        for worker in self._context.membership.workers.values() if signal else ():
            self._context.tell(worker, Stopping(str(signal)))

    def on_report(self, worker: Worker, report: WorkerMessage) -> None:
        match report:
            case Registered():
                self.active = self._failures.reporting = True
                if any(entry.kind == "state" for entry in self._catalog.entries[-1:]):
                    reason = "this run has checkpoints of a State, which report() cannot add to"
                    self._context.end(JobResult(ExitCode.USAGE, reason))
            case BarrierReached():
                self._arrivals[worker] = report
            case MetricsLogged():
                self._reach(report.step, report.metrics)
            case UploadFinished():
                self.uploads.on_delivered(worker, report)
            case QueryCatalog():
                self._inquiries.on_ask(worker, report)
            case StepHeld() if self._stop is not None:
                self._stop.on_holding(worker, report)

    def on_exit(self, worker: Worker, *, clean: bool) -> None:
        self.uploads.on_departure(worker)
        self._arrivals.pop(worker, None)
        self._gone.append((worker, clean and not worker.dismissed))

    def on_node_gone(self, node: Node, workers: list[Worker]) -> None:
        for worker in workers:
            self.on_exit(worker, clean=False)
        self.scans.on_node_gone(node)

    def on_staged(self, staged: StagingReady) -> None:
        upload, self._reserving = self._reserving, None
        assert upload is not None
        if staged.problem is not None:
            upload.problem = f"cannot make a checkpoint's folder: {staged.problem}"
            self._context.end(JobResult(ExitCode.FAILED, upload.problem))
        else:
            upload.reserved = staged.folder
            self._pass(staged.folder)

    def advance(self) -> None:
        if not self.active:
            return
        if self._arrivals and self._gone:
            self._break_barrier()
        elif len(self._arrivals) == len(self._members) and not self._context.ending_is_bad:
            self._open_report()
        if self._stop is not None:
            self._stop.advance()
        if self._reserving is None:
            self.uploads.advance()
        if self.uploads.latest is not None:
            self._failures.budget.note_step(self.uploads.latest.step)
        self._inquiries.advance()

    def _resumable(self) -> CatalogEntry | None:
        return self._catalog.latest(nonfinite=self._context.settings.resume_nonfinite)

    def _open_report(self) -> None:
        context = self._context
        ranked = sorted(self._arrivals.items(), key=lambda item: item[0].rank)
        self._arrivals, arrivals = {}, [arrived for _, arrived in ranked]
        self._count += 1
        self._reach(arrivals[0].step, arrivals[0].metrics)
        offers = {worker: arrived.offer for worker, arrived in ranked if arrived.offer}
        if not offers:
            self._pass("")
            return
        stamp = StateVersion(context.term, context.generation, self._step)
        task = next((offer.task for offer in offers.values() if offer.task), None)
        upload = Upload(
            stamp, arrivals[0].metrics, task, set(offers), context.now, arrivals[0].wish
        )
        self.uploads.open[self._step] = upload
        if placed := next((offer.placed for offer in offers.values() if offer.placed), None):
            self._pass(placed)
            return
        names = [a for a in arrivals if a.named] or [a for a in arrivals if a.offer]
        self._reserving = upload
        context.actions.append(Reserve(stamp, names[0].name))

    def _reach(self, step: int | None, metrics: Metrics) -> None:
        """Goes to a framework's step, or else to the next."""
        first, latest = not self.stepped, None
        if first and (latest := self._resumable()):
            self._step = latest.step
        self._step = step or self._step + 1
        while self._step in self.uploads.open:
            self._step += 1
        if first:
            self._note_first_report(resumed=latest is not None)
        if record := self._curve.add([(self._step, {}, scalars(metrics))], self._context.now):
            self._context.log(record)

    def _note_first_report(self, *, resumed: bool) -> None:
        context = self._context
        for worker in self._members:
            worker.stepped = True
        if (failed_at := self._failures.restarted_at) is not None:
            self._failures.restarted_at = None
            context.log(
                Recovered(
                    context.generation,
                    len(self._members),
                    self._step,
                    "storage" if resumed else "script",
                    round(context.now - failed_at, 4),
                )
            )

    def _pass(self, folder: str) -> None:
        self.over = bool(folder) and self._stop is not None
        latest = self.uploads.latest
        passed = BarrierPassed(
            self._step, folder, self.over, (latest.step, latest.folder) if latest else None
        )
        for worker in self._members:
            self._context.tell(worker, passed)

    def _break_barrier(self) -> None:
        context = self._context
        finished = [worker.rank for worker, finished in self._gone if finished]
        if len(finished) == len(self._gone):
            waiting = name_ranks(worker.rank for worker in self._arrivals)
            reason = (
                f"{name_ranks(finished)} finished after {count(self._count, 'report')}, and"
                f" {waiting} reported once more. Every rank must call report() equally often."
            )
            context.end(JobResult(ExitCode.FAILED, reason))
        elif self._stop is not None:  # After a failure, the gang is ended anyway.
            for worker in self._arrivals:
                context.tell(worker, BarrierPassed(None))
            self._arrivals.clear()
