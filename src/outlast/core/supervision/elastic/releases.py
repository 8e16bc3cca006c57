"""Lets the workers of an elastic job go for good, once their state is saved."""

from collections.abc import Callable

from outlast.core.actions import MarkFinished
from outlast.core.components import Components
from outlast.core.nodes import Worker
from outlast.core.outcome import JobResult
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.supervision.elastic.report import GroupReport
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.protocol import messages as m
from outlast.protocol.values import ExitCode

HANDOVER_PATIENCE_S = 10.0


class Releases:
    def __init__(
        self,
        parts: Components,
        workers: WorkerGroup,
        saver: StateSaver,
        report: GroupReport,
        on_lost: Callable[[Worker], None],
    ) -> None:
        self._parts, self._context = parts, parts.context
        self._workers, self._saver, self._report = workers, saver, report
        self._on_lost = on_lost
        self._handover = parts.context.deadline()
        self._join_timeout = parts.context.deadline()

    def finish(self) -> bool:
        """All have returned. The job has finished once that state is saved, with none lost."""
        outcome, workers = self._context.outcome, self._workers
        if not self._saver.save(durable=True) or workers.raising():
            return False
        step = max(
            (each.version.step for each in workers.quiesced.values() if each.version), default=0
        )
        outcome.correct(JobResult(ExitCode.FINISHED, f"finished at step {step}"))
        assert outcome.result is not None
        return self.wind_down(outcome.result)

    def wind_down(self, result: JobResult) -> bool:
        """Returns whether the workers have been released, as ``finish`` does."""
        context, workers = self._context, self._workers
        if not self._saver.save(durable=True):
            return False
        grace_s = context.settings.failure_grace_s
        if result.join_timeout and workers.starting and not self._join_timeout.waited(grace_s):
            return False  # So that @elastic can raise it.
        self._report.flush()
        if not context.outcome.failed and self._saver.unsaved:
            self._saver.fail(result)
        elif result.code == ExitCode.FINISHED:
            context.actions.append(MarkFinished())
        # Even after a failed save, a script gets the chance to store its result by itself.
        release = m.Release(result.code, result.reason if result.join_timeout else None)
        for worker in workers.raising():
            worker.dismissed = True
        for worker in [*workers.starting, *workers.quiesced]:
            self.release(worker, release)
        self._parts.snapshots.forget()  # What could be saved is saved.
        return True

    def release_draining(self) -> bool:
        """Returns whether the others can regroup."""
        context, draining = self._context, self._workers.draining()
        if draining and not self._saver.save(durable=True):
            return False
        for worker in draining:
            self.release(worker, m.Release(ExitCode.STOPPED))
            worker.stepped = False  # Its exit may come after the others have finished.
        # If the coordinator's own node drains, its handover would break a new group in mid-step.
        # So forming that group is left to the successor.
        hands_over = context.own_node in context.membership.draining
        return not hands_over or self._handover.waited(HANDOVER_PATIENCE_S)

    def release(self, worker: Worker, release: m.Release) -> None:
        context, settings = self._context, self._context.settings
        quiesced = self._workers.quiesced.get(worker)
        self._on_lost(worker)
        if quiesced is None:
            context.dismiss(worker, "SIGTERM", settings.failure_grace_s)
            return
        if quiesced.stuck:
            context.dismiss(worker, None, 0)
            return
        context.tell(worker, release)
        if release.code == ExitCode.STOPPED:
            context.dismiss(worker, None, settings.shutdown_timeout_s)
        elif release.code != ExitCode.FINISHED or quiesced.cause != "returned":
            context.dismiss(worker, None, settings.failure_grace_s)
