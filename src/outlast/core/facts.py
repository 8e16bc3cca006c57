"""The parts of a job, and how each event changes them. ``Job`` acts on the result."""

from collections import deque
from enum import Enum, auto
from typing import assert_never

import msgspec

from outlast.core.actions import (
    Close,
    CommitFinished,
    Event,
    NodeLost,
    Received,
    ScriptCheckpointsVerified,
    ScriptSaved,
    Slept,
    StacksAsked,
    StagingReady,
    StopAsked,
    Tick,
)
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.script_checkpoints import ScriptCheckpoints
from outlast.core.checkpointing.snapshots import Saves
from outlast.core.checkpointing.validations import Validations
from outlast.core.context import Context, JobResult
from outlast.core.failures.handler import FailureHandler
from outlast.core.failures.hangs import HangDetector
from outlast.core.membership.nodes import Node, Worker
from outlast.core.membership.placement import Placement
from outlast.core.membership.rendezvous import Rendezvous, Succession
from outlast.core.supervision.elastic import Group
from outlast.core.supervision.report_barrier import ReportBarrier
from outlast.core.supervision.restarting import Gang
from outlast.core.telemetry import elastic_flags
from outlast.core.telemetry.activity import ActivityTracker
from outlast.core.telemetry.progress import ProgressLog
from outlast.core.telemetry.stacks import StackCollector
from outlast.protocol import records
from outlast.protocol.messages import (
    Dismiss,
    Drain,
    ElasticDeclared,
    Exited,
    FromWorker,
    Heartbeat,
    Join,
    NodeMessage,
    Quiesced,
    SnapshotWritten,
    StackDumped,
    Stepped,
    StopWorker,
    Warn,
    WorkerMessage,
    WorkerRaised,
)
from outlast.protocol.report_messages import Registered, Scanned, Validated
from outlast.protocol.values import ExitCode, ExitStatus, Failure, Settings


class Phase(Enum):
    GATHERING = auto()  # No worker runs.
    RUNNING = auto()
    CLEARING = auto()  # All workers are on their way out; a restart or the end follows.
    CLOSED = auto()


class Facts:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        *,
        run_id: str,
        term: int,
        own_node: str,
        succession: Succession,
        now: float,
    ) -> None:
        self.context = Context(settings, run_id, term, own_node, now)
        self.phase = Phase.GATHERING
        self.group: Group | None = None
        self.saves = Saves(self.context, catalog)
        self.recent: deque[Event] = deque(maxlen=64)
        self._placement = Placement(self.context)
        self._hangs = HangDetector(self.context)
        self._failures = FailureHandler(self.context, self._placement)
        self._rendezvous = Rendezvous(self.context, self._placement, succession)
        self._script_saves = ScriptCheckpoints(self.context)
        self._reports = ReportBarrier(self.context, catalog, self._failures)
        self._validations = Validations(self.context, catalog)
        self._gang = Gang(self.context, self._placement, self._failures, self._hangs, self._reports)
        self._stop: JobResult | None = None  # What the latest drain would end the job with.
        self._stacks = StackCollector(self.context)
        self._sampler = ProgressLog(self.context)
        parts = self._sampler, self._placement, self._rendezvous, self._failures, self.saves
        self._activity = ActivityTracker(
            self.context, *parts, self._reports, shaken=succession != "none"
        )

    def _note(self, event: Event) -> None:
        context = self.context
        match event:
            case Received(node=name, message=Join() as join):
                self._on_join(name, join)
            case Received(node=name) | NodeLost(node=name) if name not in context.membership.nodes:
                if isinstance(event, NodeLost):  # Otherwise we have dismissed it.
                    self._rendezvous.withdraw(name)
                elif isinstance(event.message, Drain):
                    self._rendezvous.see_off(name)
            case Received():
                self._on_message(context.membership.nodes[event.node], event.message)
            case NodeLost():
                self._on_node_lost(context.membership.nodes[event.node], event.reason)
            case StagingReady():
                (self._reports if self._reports.active else self.saves).on_staged(event)
            case CommitFinished():
                (self._reports.uploads if self._reports.active else self.saves).on_committed(event)
            case Slept():
                context.postpone(event.seconds)
                self._hangs.restart()
            case StopAsked():
                self._on_stop_asked(event)
            case ScriptCheckpointsVerified():
                self._script_saves.on_surveyed(event)
            case ScriptSaved():
                self._sampler.note_progress()
                self._hangs.restart()
                self._failures.budget.note_progress()
            case StacksAsked():
                self._stacks.ask(event.request)
            case Tick():
                pass
            case _:
                assert_never(event)

    def _on_join(self, name: str, join: Join) -> None:
        context, membership = self.context, self.context.membership
        if membership.holder_of(join.node_rank) is not None:
            self._rendezvous.contend(name, join)
            return
        node = Node(name, join, join.address)
        membership.add_node(node, context.own_node)
        context.log(records.NodeJoined(name, node.host, join.workers))
        self._placement.note_arrival(node)
        self._failures.declared |= join.declared
        self._failures.reporting |= join.reporting
        self._rendezvous.remember(join)
        context.announce_to(node)
        self.saves.inherit(node, join.held)
        if not join.survivors:
            return
        over = context.ending is not None and self.phase is not Phase.GATHERING
        # A stop that comes during a takeover has these workers' state to save.
        if self.group is None and self.phase is not Phase.CLEARING and not over:
            self._become_elastic(own_group=False)
            if self.group is not None and self._rendezvous.succession != "handover":
                self.group.note_failure()
        for survivor in join.survivors:
            worker = Worker(survivor.worker, node, survivor.local_rank, survivor.rank, context.now)
            membership.add_worker(worker)
        if self.group is None or len(membership.active) >= context.settings.max_nodes:
            for worker in node.workers.values():
                context.dismiss(worker, None, 0)
            return
        self._placement.adopt(node)
        for survivor in join.survivors:
            worker = membership.workers[survivor.worker]
            self.group.adopt(worker, member=survivor.member, parked=survivor.parked)

    def _on_message(self, node: Node, message: NodeMessage) -> None:
        context = self.context
        match message:
            case SnapshotWritten():
                self.saves.on_written(node, message)
            case Scanned():
                self._reports.scans.on_scanned(node, message)
            case Validated():
                self._validations.on_validated(message)
            case Drain():
                self._on_drain(node, message)
            case FromWorker() | Exited() | StackDumped():
                worker = context.membership.workers.get(message.worker)
                if worker is None or worker.node is not node:
                    return
                if isinstance(message, FromWorker):
                    self._on_report(worker, message.report)
                elif isinstance(message, Exited):
                    self._on_exit(worker, message.death)
                else:
                    self._stacks.on_inspected(worker, message.stack)
                    self._hangs.on_inspected(worker, message)

    def _on_stop_asked(self, asked: StopAsked) -> None:
        membership = self.context.membership
        drain = Drain(asked.signal, True, asked.host, asked.reason)
        self._on_drain(next(iter(membership.nodes.values())), drain)
        for worker in membership.workers.values() if asked.kill else ():
            self.context.dismiss(worker, None, 0)

    def _on_drain(self, node: Node, drain: Drain) -> None:
        context, membership = self.context, self.context.membership
        if not context.ending_is(ExitCode.STOPPED) and (
            drain.whole_job or node.drain_signal is None
        ):
            host, by_command = drain.asked_on or node.host, bool(drain.asked_on)
            context.log(
                records.StopRequested(host, drain.signal, drain.whole_job, by_command, drain.reason)
            )
        node.drain_signal = drain.signal
        membership.draining[node.id] = node
        cause = "outlast stop" if drain.asked_on else drain.reason or drain.signal
        self._stop = JobResult(ExitCode.STOPPED, f"stopped on request ({cause})")
        if drain.whole_job:
            context.end(self._stop)
        self._stop_if_all_drain()
        running = self.phase is Phase.RUNNING and self.group is None
        if running and self._gang.on_drain(node, drain):
            self.phase = Phase.CLEARING

    def _stop_if_all_drain(self) -> None:
        """Not before a former coordinator's nodes are back: those may be staying."""
        membership, settled = self.context.membership, self._rendezvous.succession == "none"
        if self._stop is not None and settled and len(membership.draining) == len(membership.nodes):
            self.context.end(self._stop)

    def _on_report(self, worker: Worker, report: WorkerMessage) -> None:
        context = self.context
        if isinstance(report, Registered | Quiesced) and worker.node.join.cannot_save:
            context.end(JobResult(ExitCode.USAGE, worker.node.join.cannot_save))
        match report:
            case ElasticDeclared():
                self._failures.declared = True
            case Warn():
                context.warn(report.text)
            case WorkerRaised(error=error):
                self._on_left(worker, report)
                if error.refusal:
                    death = ExitStatus(1, error=error)
                    context.end(JobResult(error.refusal, error.summary, death, rank=worker.rank))
            case Registered() if not worker.node.join.sees_folder:
                self._refuse_blind(worker.node)
            case Heartbeat():
                self._hangs.on_pulse(worker, report)
                self._sampler.on_pulse(worker, report)
                self._failures.budget.note_step(report.step)
            case Stepped():
                self._failures.budget.note_step(report.step)
            case Quiesced():
                self._failures.budget.note_step(report.stamp.step if report.stamp else 0)
                if not worker.node.join.sees_folder and not worker.dismissed:
                    self._refuse_blind(worker.node)
                if self.group is None and self.phase is Phase.RUNNING and not worker.dismissed:
                    self._become_elastic(own_group=report.own_group)
        if self.group is not None:
            self.group.on_report(worker, report)
        else:
            elastic_flags.on_report(context, worker, report)
            self._reports.on_report(worker, report)

    def _on_left(self, worker: Worker, left: WorkerRaised) -> None:
        if worker.left_with is not None:
            return
        worker.left_with, worker.left_at = left.error, self.context.now
        settings = self._settings
        grace_s = settings.failure_grace_s if self._reports.active else settings.hang_timeout_s
        if self.group is None and grace_s and not worker.dismissed:
            # An upload, or a thread that is no daemon, can keep it from ever exiting.
            self.context.send(worker.node, StopWorker(worker.id, None, grace_s))
        elif self.group is not None and not worker.dismissed:
            self.group.note_failure()
            self.group.lose(worker)
            if (
                len(self.context.membership.workers) > self.context.min_workers
                and not left.error.refusal
            ):
                # The others will be training again before it has exited.
                what = left.error.summary.splitlines()[0]
                self.context.log(records.Waiting(f"rank {worker.rank} is leaving with {what}"))
            self.context.send(
                worker.node, StopWorker(worker.id, None, self._settings.failure_grace_s)
            )

    def _become_elastic(self, *, own_group: bool) -> None:
        self._failures.elastic = True
        if any(entry.kind == "files" for entry in self.saves.catalog.entries[-1:]):
            reason = "this run has checkpoints from report(), which a State cannot resume"
            self.context.end(JobResult(ExitCode.USAGE, reason))
            return
        if self._failures.pending and own_group:
            return  # Its group has lost a member already, so the gang restarts.
        self.group = Group(self.context, self.saves, self._hangs)
        self.group.starting.update(dict.fromkeys(self.context.membership.workers.values()))
        self._failures.lost_node = None
        if self._failures.restarted_at is not None:
            self.group.note_failure(self._failures.restarted_at)
        for worker, failure in self._failures.take_pending():
            self._replace(self.group, worker, failure)

    def _refuse_blind(self, node: Node) -> None:
        reason = (
            f"{node.host} at {node.address} does not see the run folder that the coordinator"
            " sees, so its part of a checkpoint would be lost. Give every node a --run-dir on"
            " shared storage."
        )
        if self.group is None or self.group.generation is None:
            self.context.end(JobResult(ExitCode.USAGE, reason))
        else:
            self._dismiss(node, Dismiss(ExitCode.USAGE, reason))

    def _on_exit(self, worker: Worker, death: ExitStatus) -> None:
        context = self.context
        context.membership.remove_worker(worker)
        self._hangs.forget(worker)
        self._sampler.forget(worker)
        self._failures.budget.note_step(death.step or 0)
        if worker.left_with is not None and not death.provoked and death.error is None:
            death = msgspec.structs.replace(death, error=worker.left_with)
        failure = Failure(worker.rank, worker.node.host, death, worker.hang)
        if self.group is not None:
            if worker in self.group.training:
                self.group.note_step(death.step or 0)
            self.group.lose(worker)
            if not worker.dismissed:
                self._replace(self.group, worker, failure)
        else:
            self._gang.on_exit(worker, failure)
            plain = not (self._failures.declared or self._failures.reporting)
            if plain and death.clean and not context.membership.workers:
                elastic_flags.on_plain_end(context)

    def _replace(self, group: Group, worker: Worker, failure: Failure) -> None:
        context, node = self.context, worker.node
        group.note_failure()
        group.needs_restart |= group.own_group
        ending = self._failures.rule_on_worker(worker, failure, alone=not group.own_group)
        if ending is None:
            return
        left = len(context.membership.workers) + len(node.vacancies)
        growable = self._settings.min_nodes < self._settings.max_nodes and left > 0
        if left < context.min_workers and not growable and not context.membership.spares:
            context.end(ending)
        elif not node.workers and not node.vacancies:
            self._dismiss(node, Dismiss(ending.code, ending.reason, ending.death))

    def _on_node_lost(self, node: Node, reason: str) -> None:
        self.context.log(records.NodeLeft(node.id, node.host, reason, lost=True))
        self._placement.strike(node, lost=True)
        if any(not worker.dismissed for worker in node.workers.values()):
            if self.group is not None:
                self.group.note_failure()
            elif node.drain_signal is None and not self.context.ending_is(ExitCode.FINISHED):
                self._failures.lost_node = f"{node.host} at {node.address} was lost: {reason}"
        self._remove(node)

    def _dismiss(self, node: Node, dismiss: Dismiss) -> None:
        reason = "it was drained" if node.drain_signal else dismiss.text.splitlines()[0]
        self.context.send(node, dismiss)
        self.context.log(records.NodeLeft(node.id, node.host, reason, lost=False))
        self._remove(node)
        if node.id == self.context.own_node and node.drain_signal is not None:
            self._close(Close(None))

    def _remove(self, node: Node) -> None:
        self._placement.free_ranks(node)
        workers = list(node.workers.values())
        self.context.membership.remove_node(node)
        self.saves.on_node_gone(node)
        self._reports.on_node_gone(node, workers)
        self._validations.on_node_gone(node)
        for worker in workers:
            self._hangs.forget(worker)
            self._sampler.forget(worker)
            if self.group is not None:
                self.group.lose(worker)

    def _close(self, close: Close) -> None:
        self.context.actions.append(close)
        self.phase = Phase.CLOSED

    @property
    def _settings(self) -> Settings:
        return self.context.settings
