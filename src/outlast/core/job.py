"""The state machine of a job. ``Job.handle`` is the core's one entrance.

An event first changes the facts; ``_advance`` then does whatever the facts call for. A job begins
as a ``Gang``. Once a worker calls an ``@elastic`` function, a ``Group`` steers them instead.
"""

from collections import deque
from enum import Enum, auto
from typing import assert_never

import msgspec

from outlast.core import records
from outlast.core.actions import (
    Action,
    Close,
    Committed,
    Event,
    NodeLost,
    Received,
    ScriptSaved,
    Slept,
    StacksAsked,
    Staged,
    StopAsked,
    Surveyed,
    Tick,
)
from outlast.core.catalog import Catalog
from outlast.core.context import Context, Ending
from outlast.core.doings import Doings
from outlast.core.gang import Gang
from outlast.core.gathering import Gathering, Succession
from outlast.core.group import Group
from outlast.core.hangs import HangWatch
from outlast.core.inquest import Inquest
from outlast.core.messages import (
    Declared,
    Dismiss,
    Drain,
    End,
    Exited,
    FromWorker,
    Inspected,
    Join,
    Left,
    NodeMessage,
    Parked,
    Pulse,
    Report,
    Stepped,
    Written,
)
from outlast.core.report_messages import Enrolled, Scanned, Validated
from outlast.core.reports import Reports
from outlast.core.roster import Node, Worker
from outlast.core.sampling import Sampler
from outlast.core.saves import Saves
from outlast.core.script_saves import ScriptSaves
from outlast.core.stacks import Stacks
from outlast.core.staffing import Staffing
from outlast.core.validations import Validations
from outlast.core.values import Death, ExitCode, Failure, Settings


class Phase(Enum):
    GATHERING = auto()  # No worker runs.
    RUNNING = auto()
    CLEARING = auto()  # All workers are on their way out; a restart or the end follows.
    CLOSED = auto()


class Job:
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
        self._staffing = Staffing(self.context)
        self._hangs = HangWatch(self.context)
        self._inquest = Inquest(self.context, self._staffing)
        self._gathering = Gathering(self.context, self._staffing, succession)
        self._script_saves = ScriptSaves(self.context)
        self._reports = Reports(self.context, catalog, self._inquest)
        self._validations = Validations(self.context, catalog)
        self._gang = Gang(self.context, self._staffing, self._inquest, self._hangs, self._reports)
        self._stacks = Stacks(self.context)
        self._sampler = Sampler(self.context)
        parts = self._sampler, self._staffing, self._inquest, self.saves, self._reports
        self._doings = Doings(self.context, *parts, shaken=succession != "none")

    @property
    def takes_requests(self) -> bool:
        """Not before a former coordinator's nodes are back: they hold what a stop must save."""
        return bool(self.context.roster.nodes) and self._gathering.succession == "none"

    @property
    def furthest_step(self) -> int | None:
        """Known only under ``@elastic``: a script that reports has worked since its last report."""
        inquest = self._inquest
        return inquest.budget.furthest_step if inquest.declared or inquest.elastic else None

    @property
    def keeps_checkpoints(self) -> bool:
        return self.furthest_step is not None or self._inquest.reporting

    @property
    def store_port(self) -> int | None:
        """The port of the coordinator's own node that rank 0 may be serving."""
        own = self.context.roster.nodes.get(self.context.own_node)
        gang = self.group is None and self.context.roster.workers
        return own.join.store_port if own and gang else None

    @property
    def deadline(self) -> float | None:
        """When to send a ``Tick``, if nothing else comes first."""
        return None if self.phase is Phase.CLOSED else self.context.deadline

    def handle(self, event: Event, now: float) -> list[Action]:
        context = self.context
        if self.phase is Phase.CLOSED:
            return []
        context.now = now
        self.recent.append(event)
        match event:
            case Received(node=name, message=Join() as join):
                self._on_join(name, join)
            case Received(node=name) | NodeLost(node=name) if name not in context.roster.nodes:
                if isinstance(event, NodeLost):  # Otherwise we have dismissed it.
                    self._gathering.withdraw(name)
                elif isinstance(event.message, Drain):
                    self._gathering.see_off(name)
            case Received():
                self._on_message(context.roster.nodes[event.node], event.message)
            case NodeLost():
                self._on_node_lost(context.roster.nodes[event.node], event.reason)
            case Staged():
                (self._reports if self._reports.active else self.saves).on_staged(event)
            case Committed():
                (self._reports.uploads if self._reports.active else self.saves).on_committed(event)
            case Slept():
                context.postpone(event.seconds)
                self._hangs.restart()
            case StopAsked():
                self._on_stop_asked(event)
            case Surveyed():
                self._script_saves.on_surveyed(event)
            case ScriptSaved():
                self._sampler.note_progress()
                self._hangs.restart()
                self._inquest.budget.note_progress()
            case StacksAsked():
                self._stacks.ask(event.request)
            case Tick():
                pass
            case _:
                assert_never(event)
        while self._advance():
            pass
        self._stacks.advance()
        self._sample()
        actions, context.actions = context.actions, []
        return actions

    # The facts.

    def _on_join(self, name: str, join: Join) -> None:
        context, roster = self.context, self.context.roster
        if roster.holder_of(join.node_rank) is not None:
            self._gathering.contend(name, join)
            return
        node = Node(name, join, join.address)
        roster.add_node(node, context.own_node)
        context.log(records.NodeJoined(name, node.host, join.workers))
        self._staffing.note_arrival(node)
        self._inquest.declared |= join.declared
        self._inquest.reporting |= join.reporting
        self._gathering.remember(join)
        context.announce_to(node)
        self.saves.inherit(node, join.held)
        if not join.survivors:
            return
        if self.group is None and self.phase is not Phase.CLEARING and context.ending is None:
            self._become_elastic(own_group=False)
            if self.group is not None and self._gathering.succession != "handover":
                self.group.note_failure()
        for survivor in join.survivors:
            worker = Worker(survivor.worker, node, survivor.local_rank, survivor.rank, context.now)
            roster.add_worker(worker)
        if self.group is None or len(roster.active) >= context.settings.max_nodes:
            for worker in node.workers.values():
                context.dismiss(worker, None, 0)
            return
        self._staffing.adopt(node)
        for survivor in join.survivors:
            worker = roster.workers[survivor.worker]
            self.group.adopt(worker, member=survivor.member, parked=survivor.parked)

    def _on_message(self, node: Node, message: NodeMessage) -> None:
        context = self.context
        match message:
            case Written():
                self.saves.on_written(node, message)
            case Scanned():
                self._reports.scans.on_scanned(node, message)
            case Validated():
                self._validations.on_validated(message)
            case Drain():
                self._on_drain(node, message)
            case FromWorker() | Exited() | Inspected():
                worker = context.roster.workers.get(message.worker)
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
        roster = self.context.roster
        drain = Drain(asked.signal, True, asked.host, asked.reason)
        self._on_drain(next(iter(roster.nodes.values())), drain)
        for worker in roster.workers.values() if asked.kill else ():
            self.context.dismiss(worker, None, 0)

    def _on_drain(self, node: Node, drain: Drain) -> None:
        context, roster = self.context, self.context.roster
        if not context.ending_is(ExitCode.STOPPED) and (
            drain.whole_job or node.drain_signal is None
        ):
            host, by_command = drain.asked_on or node.host, bool(drain.asked_on)
            context.log(
                records.StopRequested(host, drain.signal, drain.whole_job, by_command, drain.reason)
            )
        node.drain_signal = drain.signal
        roster.draining[node.id] = node
        if drain.whole_job or len(roster.draining) == len(roster.nodes):
            cause = "outlast stop" if drain.asked_on else drain.reason or drain.signal
            context.end(Ending(ExitCode.STOPPED, f"stopped on request ({cause})"))
        running = self.phase is Phase.RUNNING and self.group is None
        if running and self._gang.on_drain(node, drain):
            self.phase = Phase.CLEARING

    def _on_report(self, worker: Worker, report: Report) -> None:
        context = self.context
        if isinstance(report, Enrolled | Parked) and worker.node.join.cannot_save:
            context.end(Ending(ExitCode.USAGE, worker.node.join.cannot_save))
        match report:
            case Declared():
                self._inquest.declared = True
            case Left(error=error):
                self._on_left(worker, report)
                if error.refusal:
                    death = Death(1, error=error)
                    context.end(Ending(error.refusal, error.summary, death, rank=worker.rank))
            case Enrolled() if not worker.node.join.sees_folder:
                self._refuse_blind(worker.node)
            case Pulse():
                self._hangs.on_pulse(worker, report)
                self._sampler.on_pulse(worker, report)
                self._inquest.budget.note_step(report.step)
            case Stepped():
                self._inquest.budget.note_step(report.step)
            case Parked():
                self._inquest.budget.note_step(report.stamp.step if report.stamp else 0)
                if not worker.node.join.sees_folder and not worker.dismissed:
                    self._refuse_blind(worker.node)
                if self.group is None and self.phase is Phase.RUNNING and not worker.dismissed:
                    self._become_elastic(own_group=report.own_group)
        if self.group is not None:
            self.group.on_report(worker, report)
        else:
            self._reports.on_report(worker, report)

    def _on_left(self, worker: Worker, left: Left) -> None:
        if worker.left_with is not None:
            return
        worker.left_with, worker.left_at = left.error, self.context.now
        settings = self._settings
        grace_s = settings.failure_grace_s if self._reports.active else settings.hang_timeout_s
        if self.group is None and grace_s and not worker.dismissed:
            # An upload, or a thread that is no daemon, can keep it from ever exiting.
            self.context.send(worker.node, End(worker.id, None, grace_s))
        elif self.group is not None and not worker.dismissed:
            self.group.note_failure()
            self.group.lose(worker)
            if (
                len(self.context.roster.workers) > self.context.min_workers
                and not left.error.refusal
            ):
                # The others will be training again before it has exited.
                what = left.error.summary.splitlines()[0]
                self.context.log(records.Waiting(f"rank {worker.rank} is leaving with {what}"))
            self.context.send(worker.node, End(worker.id, None, self._settings.failure_grace_s))

    def _become_elastic(self, *, own_group: bool) -> None:
        self._inquest.elastic = True
        if any(entry.kind == "files" for entry in self.saves.catalog.entries[-1:]):
            reason = "this run has checkpoints from report(), which a State cannot resume"
            self.context.end(Ending(ExitCode.USAGE, reason))
            return
        if self._inquest.pending and own_group:
            return  # Its group has lost a member already, so the gang restarts.
        self.group = Group(self.context, self.saves, self._hangs)
        self.group.starting.update(dict.fromkeys(self.context.roster.workers.values()))
        self._inquest.lost_node = None
        if self._inquest.restarted_at is not None:
            self.group.note_failure(self._inquest.restarted_at)
        for worker, failure in self._inquest.take_pending():
            self._replace(self.group, worker, failure)

    def _refuse_blind(self, node: Node) -> None:
        reason = (
            f"{node.host} at {node.address} does not see the run folder that the coordinator"
            " sees, so its part of a checkpoint would be lost. Give every node a --run-dir on"
            " shared storage."
        )
        if self.group is None or self.group.generation is None:
            self.context.end(Ending(ExitCode.USAGE, reason))
        else:
            self._dismiss(node, Dismiss(ExitCode.USAGE, reason))

    def _on_exit(self, worker: Worker, death: Death) -> None:
        context = self.context
        context.roster.remove_worker(worker)
        self._hangs.forget(worker)
        self._sampler.forget(worker)
        self._inquest.budget.note_step(death.step or 0)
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

    def _replace(self, group: Group, worker: Worker, failure: Failure) -> None:
        context, node = self.context, worker.node
        group.note_failure()
        group.needs_restart |= group.own_group
        ending = self._inquest.rule_on_worker(worker, failure, alone=not group.own_group)
        if ending is None:
            return
        left = len(context.roster.workers) + len(node.vacancies)
        growable = self._settings.min_nodes < self._settings.max_nodes and left > 0
        if left < context.min_workers and not growable and not context.roster.spares:
            context.end(ending)
        elif not node.workers and not node.vacancies:
            self._dismiss(node, Dismiss(ending.code, ending.reason, ending.death))

    def _on_node_lost(self, node: Node, reason: str) -> None:
        self.context.log(records.NodeLeft(node.id, node.host, reason, lost=True))
        self._staffing.strike(node, lost=True)
        if any(not worker.dismissed for worker in node.workers.values()):
            if self.group is not None:
                self.group.note_failure()
            elif node.drain_signal is None and not self.context.ending_is(ExitCode.FINISHED):
                self._inquest.lost_node = f"{node.host} at {node.address} was lost: {reason}"
        self._remove(node)

    def _dismiss(self, node: Node, dismiss: Dismiss) -> None:
        reason = "it was drained" if node.drain_signal else dismiss.text.splitlines()[0]
        self.context.send(node, dismiss)
        self.context.log(records.NodeLeft(node.id, node.host, reason, lost=False))
        self._remove(node)
        if node.id == self.context.own_node and node.drain_signal is not None:
            self._close(Close(None))

    def _remove(self, node: Node) -> None:
        self._staffing.free_ranks(node)
        workers = list(node.workers.values())
        self.context.roster.remove_node(node)
        self.saves.on_node_gone(node)
        self._reports.on_node_gone(node, workers)
        self._validations.on_node_gone(node)
        for worker in workers:
            self._hangs.forget(worker)
            self._sampler.forget(worker)
            if self.group is not None:
                self.group.lose(worker)

    # What the facts call for.

    def _advance(self) -> bool:
        """Returns whether it changed something that calls for another look."""
        if contender := self._gathering.successful_contender():
            self._on_join(*contender)
        before = self.phase, self.context.ending, len(self.context.roster.nodes)
        if self.phase is not Phase.CLOSED:
            self._reports.advance()
            self._validations.advance()
        match self.phase:
            case Phase.GATHERING:
                self._gather()
            case Phase.RUNNING if self.group is not None:
                self._run_group(self.group)
            case Phase.RUNNING:
                self.phase = Phase.CLEARING if self._gang.advance() else self.phase
            case Phase.CLEARING:
                self._finish_clearing()
            case Phase.CLOSED:
                return False
        if self.context.ending is None and self.context.roster.draining:
            self._see_off_drained_nodes()
        return before != (self.phase, self.context.ending, len(self.context.roster.nodes))

    def _gather(self) -> None:
        context, gathering, saves = self.context, self._gathering, self._script_saves
        if not context.roster.nodes or gathering.awaits_heirs():
            return
        succession, gathering.succession = gathering.succession, "none"
        if self.group is not None:
            self.phase = Phase.RUNNING
        elif succession == "crash" and context.generation >= 0:
            self._inquest.lost_node = "the coordinator was lost, and its workers were ended"
            self.phase = Phase.CLEARING
        elif context.ending is not None:
            self.phase = Phase.CLEARING
        elif gathering.wait_if(gathering.short):
            if context.ending is not None and self._inquest.declared and gathering.nodes:
                self._launch()  # So that @elastic raises JoinTimeout in the script.
        elif not context.roster.workers and gathering.is_complete() and saves.may_launch():
            self._launch()

    def _launch(self) -> None:
        self._staffing.launch()
        self._gang.begin()
        self.phase = Phase.RUNNING

    def _run_group(self, group: Group) -> None:
        context = self.context
        if context.ending is None and not group.own_group:
            group.starting.update(dict.fromkeys(self._staffing.replenish()))
        elif context.ending is None and self._staffing.promotable():
            group.wants_break = True
        if context.ending is not None or not group.needs_restart:
            group.advance()
        if context.ending is None:
            self._gathering.wait_if(group.short)
        if group.needs_restart and context.ending is None:
            self._restart_group(group)
        elif group.released:
            self.group = (
                None  # What the script does after its @elastic function, it does as a gang.
            )
            finished = context.ending_is(ExitCode.FINISHED) and context.roster.workers
            self.phase = Phase.RUNNING if finished else Phase.CLEARING

    def _restart_group(self, group: Group) -> None:
        context = self.context
        if not self._inquest.allow_restart(group.failed_at):
            return
        for worker in context.roster.workers.values():
            self.saves.on_departure(worker)
            if not worker.dismissed:
                context.dismiss(worker, None, 0)
        self.group, self.phase = None, Phase.CLEARING

    def _finish_clearing(self) -> None:
        context = self.context
        if context.roster.workers or self.saves.writing or self._reports.busy:
            return
        self._reports.clear()
        finished = context.ending_is(ExitCode.FINISHED)
        if self._inquest.open:
            self._inquest.rule_on_gang()
        if context.ending is None:
            self.phase = Phase.GATHERING
            return
        if not self._script_saves.may_close() or self._validations.hold_up_the_end():
            return
        ending = context.ending
        reason = ". ".join(filter(None, [ending.reason, self._script_saves.verdict]))
        saves = self._inquest.elastic or self._inquest.reporting
        if saves and not finished and ending.code != ExitCode.USAGE:
            reason += _resume_hint(self.saves.catalog, own_line="\n" in reason)
        self._doings.advance(None, gathering=False, closed=True)
        context.log(records.RunEnded(ending.code, reason))
        damaged = self.saves.catalog.rejected
        farewell = Dismiss(ending.code, reason, ending.death, ending.rank, damaged, whole_job=True)
        self._close(Close(ending.code, farewell))

    def _see_off_drained_nodes(self) -> None:
        busy = {node for save in self.saves.writing.values() for node in save.nodes}
        for node in list(self.context.roster.draining.values()):
            hands_over = node.id == self.context.own_node
            if node.workers or node in busy or self._reports.busy or self.phase is Phase.CLOSED:
                continue
            if not hands_over or not (self.saves.writing or self.phase is Phase.CLEARING):
                self._dismiss(node, Dismiss(ExitCode.STOPPED, "this node has left on request"))

    def _sample(self) -> None:
        if self.phase is not Phase.CLOSED:
            self._doings.advance(self.group, gathering=self.phase is Phase.GATHERING, closed=False)

    def _close(self, close: Close) -> None:
        self.context.actions.append(close)
        self.phase = Phase.CLOSED

    @property
    def _settings(self) -> Settings:
        return self.context.settings


def _resume_hint(catalog: Catalog, *, own_line: bool) -> str:
    latest = catalog.latest()
    if latest is None and catalog.had_any:
        return ""
    hint = (
        f"The same --run-dir resumes from {latest.name}."
        if latest
        else "There was nothing to save."
    )
    return f"\n  {hint}" if own_line else f". {hint}"
