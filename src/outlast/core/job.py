"""The state machine of a job. ``Job.handle`` is the core's one entrance.

An event first changes the ``Facts``; ``_advance`` then does whatever they call for. A job begins as
a ``Gang``. Once a worker calls an ``@elastic`` function, a ``Group`` steers them instead.
"""

from outlast.core import records
from outlast.core.actions import Action, Close, Event
from outlast.core.blame import count
from outlast.core.catalog import Catalog
from outlast.core.facts import Facts, Phase
from outlast.core.group import Group
from outlast.core.messages import Dismiss
from outlast.core.values import ExitCode


class Job(Facts):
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
    def script_saved_nothing(self) -> bool:
        """After a stop: ``--checkpoint-dir`` is known to have gained nothing in this term."""
        return self.context.generation < 0 or self._script_saves.fruitless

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
        self._note(event)
        while self._advance():
            pass
        self._stacks.advance()
        self._sample()
        actions, context.actions = context.actions, []
        return actions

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
        settled = self._gathering.succession == "none"
        if self.context.ending is None and self.context.roster.draining and settled:
            self._see_off_drained_nodes()
        return before != (self.phase, self.context.ending, len(self.context.roster.nodes))

    def _gather(self) -> None:
        context, gathering, saves = self.context, self._gathering, self._script_saves
        if not context.roster.nodes or gathering.awaits_heirs():
            return
        succession, gathering.succession = gathering.succession, "none"
        self._stop_if_all_drain()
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
            if not group.awaits_culprit():
                self._restart_group(group)
        elif group.released:
            self.group = None  # The rest of the script runs as a gang.
            finished = context.ending_is(ExitCode.FINISHED) and context.roster.workers
            self.phase = Phase.RUNNING if finished else Phase.CLEARING

    def _restart_group(self, group: Group) -> None:
        context = self.context
        context.cancel("culprit")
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
            reached = self._inquest.budget.furthest_step if self._inquest.elastic else 0
            reason += _resume_hint(self.saves.catalog, reached, own_line="\n" in reason)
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
