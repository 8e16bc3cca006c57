"""The state machine of a job. ``Job.handle`` is the core's one entrance.

An event first changes the ``Facts``; ``_advance`` then does whatever they call for. A job begins as
a ``Gang``. Once a worker calls an ``@elastic`` function, a ``Group`` steers them instead.
"""

from outlast.core.actions import Action, Close, Event
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.facts import Facts, Phase
from outlast.core.failures.root_cause import count
from outlast.core.supervision.elastic import Group
from outlast.protocol import records
from outlast.protocol.messages import Dismiss
from outlast.protocol.values import ExitCode


class Job(Facts):
    @property
    def takes_requests(self) -> bool:
        """Not before a former coordinator's nodes are back: they hold what a stop must save."""
        return bool(self.context.membership.nodes) and self._rendezvous.succession == "none"

    @property
    def furthest_step(self) -> int | None:
        """Known only under ``@elastic``: a script that reports has worked since its last report."""
        failures = self._failures
        return failures.budget.furthest_step if failures.declared or failures.elastic else None

    @property
    def keeps_checkpoints(self) -> bool:
        return self.furthest_step is not None or self._failures.reporting

    @property
    def script_saved_nothing(self) -> bool:
        """After a stop: ``--checkpoint-dir`` is known to have gained nothing in this term."""
        return self.context.generation < 0 or self._script_saves.fruitless

    @property
    def store_port(self) -> int | None:
        """The port of the coordinator's own node that rank 0 may be serving."""
        own = self.context.membership.nodes.get(self.context.own_node)
        gang = self.group is None and self.context.membership.workers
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
        self._note(event)
        while self._advance():
            pass
        self._stacks.advance()
        self._sample()
        actions, context.actions = context.actions, []
        return actions

    def _advance(self) -> bool:
        """Returns whether it changed something that calls for another look."""
        if contender := self._rendezvous.successful_contender():
            self._on_join(*contender)
        before = self.phase, self.context.ending, len(self.context.membership.nodes)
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
        settled = self._rendezvous.succession == "none"
        if self.context.ending is None and self.context.membership.draining and settled:
            self._see_off_drained_nodes()
        return before != (self.phase, self.context.ending, len(self.context.membership.nodes))

    def _gather(self) -> None:
        context, rendezvous, saves = self.context, self._rendezvous, self._script_saves
        if not context.membership.nodes or rendezvous.awaits_heirs():
            return
        succession, rendezvous.succession = rendezvous.succession, "none"
        self._stop_if_all_drain()
        if self.group is not None:
            self.phase = Phase.RUNNING
        elif succession == "crash" and context.generation >= 0:
            self._failures.lost_node = "the coordinator was lost, and its workers were ended"
            self.phase = Phase.CLEARING
        elif context.ending is not None:
            self.phase = Phase.CLEARING
        elif rendezvous.wait_if(rendezvous.short):
            if context.ending is not None and self._failures.declared and rendezvous.nodes:
                self._launch()  # So that @elastic raises JoinTimeout in the script.
        elif not context.membership.workers and rendezvous.is_complete() and saves.may_launch():
            self._launch()

    def _launch(self) -> None:
        self._placement.launch()
        self._gang.begin()
        self.phase = Phase.RUNNING

    def _run_group(self, group: Group) -> None:
        context = self.context
        if context.ending is None and not group.own_group:
            group.starting.update(dict.fromkeys(self._placement.replenish()))
        elif context.ending is None and self._placement.promotable():
            group.wants_break = True
        if context.ending is not None or not group.needs_restart:
            group.advance()
        if context.ending is None:
            self._rendezvous.wait_if(group.short)
        if group.needs_restart and context.ending is None:
            if not group.awaits_culprit():
                self._restart_group(group)
        elif group.released:
            self.group = None  # The rest of the script runs as a gang.
            finished = context.ending_is(ExitCode.FINISHED) and context.membership.workers
            self.phase = Phase.RUNNING if finished else Phase.CLEARING

    def _restart_group(self, group: Group) -> None:
        context = self.context
        context.cancel("culprit")
        if not self._failures.allow_restart(group.failed_at):
            return
        for worker in context.membership.workers.values():
            self.saves.on_departure(worker)
            if not worker.dismissed:
                context.dismiss(worker, None, 0)
        self.group, self.phase = None, Phase.CLEARING

    def _finish_clearing(self) -> None:
        context = self.context
        if context.membership.workers or self.saves.writing or self._reports.busy:
            return
        self._reports.clear()
        finished = context.ending_is(ExitCode.FINISHED)
        if self._failures.open:
            self._failures.rule_on_gang()
        if context.ending is None:
            self.phase = Phase.GATHERING
            return
        if not self._script_saves.may_close() or self._validations.hold_up_the_end():
            return
        ending = context.ending
        reason = ". ".join(filter(None, [ending.reason, self._script_saves.verdict]))
        saves = self._failures.elastic or self._failures.reporting
        if saves and not finished and ending.code != ExitCode.USAGE:
            reached = self._failures.budget.furthest_step if self._failures.elastic else 0
            reason += _resume_hint(self.saves.catalog, reached, own_line="\n" in reason)
        self._activity.advance(None, rendezvous=False, closed=True)
        context.log(records.RunEnded(ending.code, reason))
        damaged = self.saves.catalog.rejected
        farewell = Dismiss(ending.code, reason, ending.death, ending.rank, damaged, whole_job=True)
        self._close(Close(ending.code, farewell))

    def _see_off_drained_nodes(self) -> None:
        busy = {node for save in self.saves.writing.values() for node in save.nodes}
        for node in list(self.context.membership.draining.values()):
            hands_over = node.id == self.context.own_node
            if node.workers or node in busy or self._reports.busy or self.phase is Phase.CLOSED:
                continue
            if not hands_over or not (self.saves.writing or self.phase is Phase.CLEARING):
                self._dismiss(node, Dismiss(ExitCode.STOPPED, "this node has left on request"))

    def _sample(self) -> None:
        if self.phase is not Phase.CLOSED:
            self._activity.advance(
                self.group, rendezvous=self.phase is Phase.GATHERING, closed=False
            )


def _resume_hint(catalog: Catalog, reached_step: int, *, own_line: bool) -> str:
    latest = catalog.latest()
    if latest is None and catalog.had_any:
        return ""
    lost = reached_step - (latest.step if latest else 0)
    if lost > 0:
        what = f"resumes from {latest.name}" if latest else "starts from the beginning"
        hint = f"The same --run-dir {what}, which loses {count(lost, 'step')}."
    else:
        hint = (
            f"The same --run-dir resumes from {latest.name}."
            if latest
            else "There was nothing to save."
        )
    return f"\n  {hint}" if own_line else f". {hint}"
