"""Workers that start together and end together: a plain script's, and any outside ``@elastic``."""

from outlast.core.context import Context, JobResult
from outlast.core.failures.handler import FailureHandler
from outlast.core.failures.hangs import HangDetector
from outlast.core.membership.nodes import Node, Worker
from outlast.core.membership.placement import Placement
from outlast.core.supervision.report_barrier import ReportBarrier
from outlast.protocol.messages import Drain
from outlast.protocol.records import Waiting, WorkerFailed
from outlast.protocol.values import ExceptionInfo, ExitCode, Failure

CULPRIT_PATIENCE_S = 20.0
_IMPORTS_S = 60.0
_UNWATCHED = (
    "the hang timeout has nothing to watch yet: no rank has been seen to use torch.distributed,"
    " to report, or to call outlast.heartbeat()"
)


class Gang:
    def __init__(
        self,
        context: Context,
        placement: Placement,
        failures: FailureHandler,
        hangs: HangDetector,
        reports: ReportBarrier,
    ) -> None:
        self._context = context
        self._placement = placement
        self._failures = failures
        self._hangs = hangs
        self._reports = reports
        self._watched = False  # An earlier launch has used torch.distributed.

    def begin(self) -> None:
        self._watched |= self._hangs.distributed
        self._hangs.distributed = False
        self._hangs.restart()
        self._reports.begin()
        self._failures.done.clear()
        self._context.cancel("last call", "resize", "verdict", "farewell", "uploads", "unwatched")

    def on_exit(self, worker: Worker, failure: Failure) -> None:
        context, death = self._context, failure.death
        self._reports.on_exit(worker, clean=death.clean)
        if death.clean:
            if not worker.dismissed:
                self._failures.done.append((worker, failure))
        elif not worker.dismissed or self._failures.pending:
            self._failures.add(worker, failure)
        elif context.ending_is(ExitCode.FINISHED) and worker.stepped and worker.node.drain_signal:
            reason = f"training is saved, but a stop cut short what rank {worker.rank} did after it"
            context.ending = JobResult(ExitCode.STOPPED, reason)
        elif death.error is not None and _is_crash(death.error):
            context.log(WorkerFailed(failure, [], "it was being stopped, and may not have saved"))

    def on_drain(self, node: Node, drain: Drain) -> bool:
        """Returns whether all workers are being ended."""
        context, settings = self._context, self._context.settings
        if context.ending_is(ExitCode.FINISHED):
            # What follows an @elastic function is often the last save, and handles no signal.
            for worker in (context.membership if drain.whole_job else node).workers.values():
                worker.node.drain_signal = drain.signal
                context.dismiss(worker, None, settings.shutdown_timeout_s)
            return False
        if not node.workers and context.ending is None:
            return False
        signal = settings.stop_signal or drain.signal
        if not self._reports.active or self._failures.open:
            return self._end_all(signal, settings.shutdown_timeout_s)
        self._reports.wind_up(signal, f"for up to {settings.shutdown_timeout_s:g} s")
        return self._end_all(None, settings.shutdown_timeout_s)

    def advance(self) -> bool:
        """Returns whether all workers have ended, or are being ended."""
        context, settings = self._context, self._context.settings
        workers, ending = context.membership.workers, context.ending
        if (self._failures.open or context.ending_is_bad) and self._awaits_uploads():
            return False
        if self._failures.open:
            # After @elastic a sibling may be exporting the result, and needs the dead one no more.
            signal = None if context.ending_is(ExitCode.FINISHED) else "SIGTERM"
            return not self._awaits_evidence() and self._end_all(signal, settings.failure_grace_s)
        if not workers:
            context.end(JobResult(ExitCode.FINISHED, "finished"))
            return True
        if ending is not None:
            raising = ending.join_timeout and not context.due("farewell", settings.failure_grace_s)
            over = ending.code in (ExitCode.FAILED, ExitCode.USAGE) and not raising
            return over and self._end_all("SIGTERM", settings.failure_grace_s)
        if self._reports.over:
            return self._end_all(None, settings.shutdown_timeout_s)
        if self._should_grow() and self._reports.active:
            self._reports.wind_up(None, "to take in more nodes")
        elif self._should_grow():
            context.log(Waiting("restarting the workers to take in more nodes"))
            return self._end_all(settings.stop_signal or "SIGTERM", settings.shutdown_timeout_s)
        if self._hangs.distributed or self._watched:
            timeout_s = settings.hang_timeout_s or settings.hang_report_s
            if not self._hangs.distributed:  # The script is starting, which shows no progress.
                timeout_s = max(timeout_s, settings.join_timeout_s)
            self._hangs.check(workers.values(), timeout_s, kill=bool(settings.hang_timeout_s))
        elif settings.hang_timeout_s and not self._failures.declared:
            patience_s = max(settings.hang_timeout_s, _IMPORTS_S)
            if context.due("unwatched", patience_s):
                context.warn(_UNWATCHED)
        return False

    def _awaits_uploads(self) -> bool:
        """Whatever failed, a checkpoint that the other ranks can still complete is worth having."""
        grace_s = self._context.settings.failure_grace_s
        return self._reports.uploads.under_way and not self._context.due("uploads", grace_s)

    def _awaits_evidence(self) -> bool:
        context, failures = self._context, self._failures
        workers, grace_s = context.membership.workers, context.settings.failure_grace_s
        if not workers or context.ending is not None:
            return False
        if failures.declared and not (self._hangs.distributed or self._watched):
            # If a sibling reaches @elastic, what failed can be replaced alone after all.
            return not context.due("verdict", grace_s)
        suspects = [worker for worker in workers.values() if worker.left_with is None]
        if not failures.lacks_culprit(workers.values()) or not suspects:
            return False
        # The culprit may be in a `finally` block. Ending it now would hide its exception.
        if context.due("verdict", min(grace_s, CULPRIT_PATIENCE_S)):
            self._hangs.kill_among(suspects, "its peers lost it, or timed out waiting for it")
        return True

    def _should_grow(self) -> bool:
        context, settings = self._context, self._context.settings
        if self._failures.declared or self._failures.done:
            return False
        newcomers = len(self._placement.promotable())
        full = len(context.membership.active) + newcomers >= settings.max_nodes
        return newcomers > 0 and (full or context.due("resize", settings.last_call_s))

    def _end_all(self, signal: str | None, grace_s: float) -> bool:
        for worker in self._context.membership.workers.values():
            if not worker.dismissed:
                self._context.dismiss(worker, signal, grace_s)
        return True


def _is_crash(error: ExceptionInfo) -> bool:
    expected = error.summary.startswith(("KeyboardInterrupt", "outlast.errors."))
    return bool(error.traceback) and not (expected or error.lost_peer or error.refusal)
