"""Rules on failures: whose fault each is, whether to try again, and what to tell the user."""

from collections.abc import Iterable

from outlast.core.context import Context, JobResult
from outlast.core.failures import root_cause
from outlast.core.failures.policy import RestartBudget, Verdict
from outlast.core.membership.nodes import Node, Worker
from outlast.core.membership.placement import Placement
from outlast.protocol.records import Waiting, WorkerFailed
from outlast.protocol.values import ExitCode, Failure

_PREEMPTIONS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")


class FailureHandler:
    def __init__(self, context: Context, placement: Placement) -> None:
        self._context = context
        self._placement = placement
        self.budget = RestartBudget(context.settings.max_restarts)
        self.declared = False  # The script looks as if it will call @elastic.
        self.elastic = False  # It has done so.
        self.reporting = False  # It uses outlast.train.
        # The evidence on a gang, since it last started.
        self.pending: list[tuple[float, Worker, Failure]] = []
        self.done: list[tuple[Worker, Failure]] = []  # Those that exited with 0.
        self.lost_node: str | None = None
        self.restarted_at: float | None = None  # When the failure behind a restart was noticed.
        # Each a headline and an explanation.
        self._first: tuple[str, str] | None = None
        self._latest = "", "a step raised, and no worker holds a whole state to redo it from"

    @property
    def open(self) -> bool:
        return bool(self.pending) or self.lost_node is not None

    def add(self, worker: Worker, failure: Failure) -> None:
        """A worker that raised failed then, however long it took to exit."""
        at = self._context.now if worker.left_at is None else worker.left_at
        self.pending.append((at, worker, failure))

    def lacks_culprit(self, running: Iterable[Worker]) -> bool:
        """Whether all that is known is that some ranks have lost a peer."""
        raised = any(w.left_with is not None and not w.left_with.lost_peer for w in running)
        victims = all(root_cause.is_victim(failure) for _, _, failure in self.pending)
        return victims and not (raised or self.done or self.lost_node)

    def take_pending(self) -> list[tuple[Worker, Failure]]:
        pending, self.pending = sorted(self.pending, key=lambda item: item[0]), []
        return [(worker, failure) for _, worker, failure in pending]

    def rule_on_gang(self) -> None:
        """Every worker is gone, so all the evidence is in. Ends the job unless it may restart."""
        context = self._context
        self.restarted_at = min((at for at, _, _ in self.pending), default=None)
        pending, lost_node, self.lost_node = self.take_pending(), self.lost_node, None
        if lost_node is None and all(root_cause.is_victim(failure) for _, failure in pending):
            pending += self.done[:1]  # It left while the others still needed it.
        failures = [failure for _, failure in pending]
        worker, cause = None, None
        victims: list[int] = []
        if lost_node is not None and all(map(root_cause.is_victim, failures)):
            self._note(lost_node, lost_node)
        else:
            cause, victims = root_cause.first_cause(failures)
            worker = next(worker for worker, failure in pending if failure is cause)
            self._note(root_cause.headline(cause), root_cause.explain(cause, victims))
        preempted = cause is None or cause.death.signal in _PREEMPTIONS
        if context.refused or (context.membership.draining and preempted):
            return
        if context.ending is None or context.ending_is(ExitCode.STOPPED):
            with_node = lost_node and (
                worker is None or worker.node.id not in context.membership.nodes
            )
            verdict = (self._do_without_node() if with_node else None) or self._judge(worker)
            if not verdict.allowed and (cause is None or cause.death.error is None):
                verdict = self._shrink(worker) or verdict
        else:
            finished = context.ending_is(ExitCode.FINISHED) and self.elastic
            verdict = Verdict(False, "training has finished" if finished else "the run was ending")
        if worker is not None and cause is not None:
            context.log(WorkerFailed(cause, victims, _outcome("restarting", verdict)))
            self._placement.strike(worker.node, lost=False)
            self._placement.bench_if_due(worker.node)
        if not verdict.allowed:
            context.end(self._failed(verdict, cause))

    def rule_on_worker(self, worker: Worker, failure: Failure, *, alone: bool) -> JobResult | None:
        """For an elastic job. Has the worker replaced, or returns what to say if that ends things.

        Unless it can be replaced ``alone``, the ruling waits for ``allow_restart``.
        """
        context, node = self._context, worker.node
        self._note(root_cause.headline(failure), root_cause.explain(failure, []))
        if context.refused:
            return None
        if context.ending is not None or node.drain_signal is not None or not alone:
            why = "the run is ending" if alone else "its script made the process group"
            context.log(WorkerFailed(failure, [], f"not replacing it alone ({why})"))
            return None
        verdict = self._judge(worker)
        self._placement.strike(node, lost=False)
        context.log(WorkerFailed(failure, [], _outcome("replacing it", verdict)))
        if not verdict.allowed:
            return self._failed(verdict, failure)
        self._placement.vacate(worker)
        if self._placement.bench_if_due(node):
            for sibling in node.workers.values():
                context.dismiss(sibling, None, 0)
        return None

    def allow_restart(self, failed_at: float | None) -> bool:
        """Of all an elastic job's workers. Ends the job if a failure has used up the budget."""
        self.restarted_at = failed_at
        if failed_at is None:
            return True
        verdict = self._judge(None)
        if verdict.allowed:
            self._context.log(Waiting(f"restarting all workers ({verdict.reason})"))
        else:
            self._context.end(self._failed(verdict, None))
        return verdict.allowed

    def _judge(self, worker: Worker | None) -> Verdict:
        context = self._context
        # A signal can strike before the script gets as far as @elastic; a bug there is just a bug.
        early = self.declared and (worker is None or not worker.left_with)
        verdict = self.budget.judge(
            context.restarts,
            worker,
            elastic=self.elastic or self.reporting or early,
            generation=context.generation,
            now=context.now,
        )
        context.restarts += verdict.allowed
        return verdict

    def _do_without_node(self) -> Verdict | None:
        """A job that is sized in workers spends no restart while its minimum is left."""
        context = self._context
        left = sum(node.size for node in self._survivors())
        if context.settings.max_workers is None or left < context.min_workers:
            return None
        return Verdict(True, f"with {root_cause.count(left, 'worker')}")

    def _survivors(self) -> list[Node]:
        """The nodes that were at work. To a successor, they are spares until its first launch."""
        membership = self._context.membership
        if self._context.announced:
            return list(membership.active.values())
        return [node for node in membership.nodes.values() if node.join.standing.is_heir]

    def _shrink(self, dead: Worker | None) -> Verdict | None:
        """With no restart left, a job that reports may go on without a worker, or a lost node."""
        context = self._context
        nodes = self._survivors()
        ours = dead is not None and dead.node in nodes
        left = sum(node.size for node in nodes) - ours
        enough = left >= context.min_workers and len(nodes) >= context.settings.min_nodes
        if not self.reporting or not enough or (dead is not None and ours and dead.node.size < 2):
            return None
        if dead is not None and ours:
            dead.node.retired += 1
        return Verdict(True, f"with {root_cause.count(left, 'worker')}, as no replacement is left")

    def _failed(self, verdict: Verdict, cause: Failure | None) -> JobResult:
        """The latest failure in full, and the original one if it was another."""
        text = f"{self._latest[1]}\n  No restart: {verdict.reason}."
        if self._first is not None and self._first[0] != self._latest[0]:
            text += f"\n  The run's first failure: {self._first[1]}"
        if cause is None:
            return JobResult(ExitCode.FAILED, text)
        return JobResult(ExitCode.FAILED, text, cause.death, rank=cause.rank)

    def _note(self, headline: str, explanation: str) -> None:
        self._latest = headline, explanation
        self._first = self._first or self._latest


def _outcome(action: str, verdict: Verdict) -> str:
    return f"{'' if verdict.allowed else 'not '}{action} ({verdict.reason})"
