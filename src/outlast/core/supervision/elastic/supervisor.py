"""Supervises an ``@elastic`` job: a failed worker is replaced alone, and the others live on.

Every change goes the same way. All who train quiesce, by agreement or by interruption. The state is
saved if it is about to be lost. Then the quiesced workers form a new generation, or are released.
"""

from collections.abc import Collection

from outlast.core.components import Components
from outlast.core.nodes import Node, Worker
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.snapshots.stop_save import StopSave
from outlast.core.supervision.elastic.aborts import AbortGate
from outlast.core.supervision.elastic.audits import Audits
from outlast.core.supervision.elastic.findings import Findings
from outlast.core.supervision.elastic.phases import (
    GroupPhase,
    Interrupted,
    Quiescing,
    Regrouping,
    Released,
    Restarting,
    Training,
    is_below_minimum,
    is_stepping,
)
from outlast.core.supervision.elastic.regrouper import Plan, Regrouper
from outlast.core.supervision.elastic.releases import Releases
from outlast.core.supervision.elastic.report import GroupReport
from outlast.core.supervision.elastic.survivors import Survivors
from outlast.core.supervision.elastic.updates import PendingUpdates
from outlast.core.supervision.elastic.worker_group import WorkerGroup
from outlast.core.supervision.generation import Generation
from outlast.core.supervision.supervisor import Next, Supervisor
from outlast.protocol import agent_messages as am
from outlast.protocol import audits, records
from outlast.protocol import messages as m
from outlast.protocol.values import ExceptionInfo, ExitCode, Failure, StateVersion

# Nobody has died when a step raises, so collectives that all ranks have entered may finish.
RAISE_GRACE_S = 0.25
# Bad gradients are about to be found by the other ranks too, and one may know whose they are.
FINDING_GRACE_S = 1.0
CULPRIT_PATIENCE_S = 5.0


class ElasticSupervisor(Supervisor):
    def __init__(self, parts: Components) -> None:
        self._parts = parts
        self._context = context = parts.context
        self._phase: GroupPhase = Regrouping()
        self._workers = WorkerGroup(context)
        self._workers.starting.update(dict.fromkeys(context.membership.workers.values()))
        self._generation: Generation | None = None  # The latest, even if it is broken.
        self._as_launched = True  # No worker has come or gone since the launch, or has trained.
        self._adopted = False  # Some workers were started by an earlier launch or coordinator.
        self._report = GroupReport(parts, self._workers)
        self._saver = StateSaver(context, parts.snapshots, self._workers.quiesced)
        self._aborts = AbortGate(context, self._workers)
        self._audits = Audits(parts, self._workers)
        self._survivors = Survivors(parts, self._workers, self._saver)
        self._stop_save = StopSave(context, parts.snapshots)
        self._updates = PendingUpdates(context, self._workers)
        self._findings = Findings(parts, self._workers)
        self._regrouper = Regrouper(parts, self._workers, self._saver)
        self._releases = Releases(
            parts, self._workers, self._saver, self._report, self.on_worker_lost
        )
        self._shutdown = context.deadline()
        if parts.failures.restarted_at is not None:
            self.note_failure(parts.failures.restarted_at)

    @property
    def uses_tcp_store(self) -> bool:
        return False

    @property
    def can_refuse_nodes(self) -> bool:
        return self._generation is not None

    # Events.

    def adopt(self, node: Node) -> None:
        context, workers = self._context, self._workers
        if len(context.membership.active) >= context.settings.max_nodes:
            for worker in node.workers.values():
                context.dismiss(worker, None, 0)
            return
        self._parts.placement.adopt(node)
        self._adopted, self._as_launched = True, False
        for survivor in node.join.survivors:
            worker, quiesced = context.membership.workers[survivor.worker], survivor.quiesced
            worker.stepped = survivor.member or (quiesced is not None and bool(quiesced.version))
            if quiesced is None and survivor.member and not isinstance(self._phase, Training):
                # Its agent has interrupted it. It may hold the newest state, so it is waited for.
                self._interrupt(0)
                workers.training[worker] = None
                continue
            workers.starting[worker] = None
            if quiesced is not None:
                self._on_quiesced(worker, quiesced)
            elif survivor.member:
                workers.returning[worker] = None

    def note_failure(self, at: float | None = None) -> None:
        self._regrouper.unexplained = 0
        self._report.note_failure(at)

    def on_message(self, worker: Worker, message: m.WorkerMessage) -> None:
        context, workers, generation = self._context, self._workers, self._generation
        match message:
            case m.Quiesced() if worker in workers.starting or worker in workers.training:
                self._on_quiesced(worker, message)
            case m.Quiesced() if worker in workers.quiesced:
                self._on_quiesced_again(worker, message)
            case m.AbortPending():
                self._on_abort_pending(worker, message.settled)
            case m.StateOffered():
                self._stop_save.on_offered(worker, self._audits.vet(message.holds))
            case m.UpdatePending() if worker in workers.training:
                self._updates.add(worker, message.version)
                self._interrupt(0)
            case m.FoundDamage():
                if self._parts.checkpoints.reject(message.checkpoint, message.problem):
                    self._regrouper.unexplained = 0
            case _ if generation is None:
                pass
            case audits.Vouched():
                self._audits.on_vouched(message)
            case audits.FaultyWorker() if self._audits.on_faulty(message, generation.members):
                self.note_failure()
                self._interrupt(0)
            case m.StepHeld():
                generation.agreement.on_held(worker, message)
            case m.Stepped(generation=number) if number == context.generation:
                self._on_first_step(worker, generation, message.step)
            case m.Heartbeat(generation=number) if number == context.generation:
                generation.stragglers.on_rate(worker, message.rate)
                self._report.on_heartbeat(message)

    def on_raised(self, worker: Worker, error: ExceptionInfo) -> None:
        context = self._context
        self.note_failure()
        self.on_worker_lost(worker)
        if len(context.membership.workers) > context.min_workers and not error.refusal:
            # The others will be training again before it has exited, so say now why they regroup.
            what = error.summary.splitlines()[0]
            context.log(records.Waiting(f"rank {worker.rank} is leaving with {what}"))
        context.send(worker.node, am.StopWorker(worker.id, None, context.settings.failure_grace_s))

    def on_exit(self, worker: Worker, failure: Failure) -> am.Dismiss | None:
        if worker in self._workers.training:
            self._report.note_step(failure.death.step or 0)
        self.on_worker_lost(worker)
        self._survivors.on_exit(worker)
        return None if worker.dismissed else self.replace(worker, failure)

    def replace(self, worker: Worker, failure: Failure) -> am.Dismiss | None:
        """With no restart left, the job shrinks if it may. A node that has no worker leaves."""
        context, settings, node = self._context, self._context.settings, worker.node
        self.note_failure()
        if self._own_group:
            self._interrupt(0)
        result = self._parts.failures.on_worker_failed(worker, failure, alone=not self._own_group)
        if result is None:
            return None
        left = len(context.membership.workers) + len(node.vacancies)
        can_grow = settings.min_nodes < settings.max_nodes and left > 0
        if left < context.min_workers and not can_grow and not context.membership.spares:
            context.outcome.decide(result)
        elif not node.workers and not node.vacancies:
            return am.Dismiss(result.code, result.reason, result.exit_status)
        return None

    def on_node_lost(self, node: Node, reason: str) -> None:
        self.note_failure()

    def on_worker_lost(self, worker: Worker) -> None:
        self._as_launched = False
        self._stop_save.forget(worker)
        self._updates.forget(worker)
        member = self._workers.remove(worker)
        self._aborts.on_left(worker)
        if member or not isinstance(self._phase, Training):
            self._parts.snapshots.on_departure(worker)
        if member:
            self._interrupt(0)

    def on_drain(self, node: Node, drain: am.Drain) -> Next:
        return Next.CONTINUE  # ``advance`` brings the workers to a step at which they can save.

    def _on_quiesced(self, worker: Worker, quiesced: m.Quiesced) -> None:
        context, workers, phase = self._context, self._workers, self._phase
        newcomer = worker in workers.starting
        quiesced = self._vet(worker, quiesced)
        self._aborts.on_left(worker)
        workers.quiesce(worker, quiesced)
        self._context.script.own_group |= quiesced.own_group
        self._regrouper.learn(quiesced)
        self._updates.on_back(worker, quiesced)
        self._findings.add(worker, quiesced)
        if newcomer:
            if isinstance(phase, Training):
                phase.newcomers += 1
                if not workers.starting:
                    context.log(records.WorkersReady(phase.newcomers))
            return
        self._parts.snapshots.on_departure(worker)
        step = quiesced.version.step if quiesced.version else None
        match quiesced.cause:
            case _ if quiesced.unfit_size:
                self._regrouper.unexplained = 0
                self._interrupt(0)
            case _ if quiesced.proposal is not None:
                self._regrouper.unexplained = 0
                self._interrupt(RAISE_GRACE_S if quiesced.error else FINDING_GRACE_S)
            case "interrupted" if self._findings.any:
                pass
            case "returned":
                pass  # The others may have steps left, or code after their loop.
            case "planned":
                self._regrouper.unexplained = 0
                if isinstance(phase, Training):
                    self._phase = Quiescing()
                    if not phase.generation.agreement.quiescing:
                        # The script asked for it with regroup=True, perhaps on this rank alone.
                        for peer in workers.training:
                            context.tell(peer, m.Interrupt(1.0, step or 0))
            case "raised":
                assert quiesced.error is not None
                context.log(records.StepRaised(worker.rank, worker.node.host, step, quiesced.error))
                self.note_failure()
                self._interrupt(RAISE_GRACE_S)
            case _:
                self._report.note_failure()
                self._interrupt(0)

    def _on_quiesced_again(self, worker: Worker, quiesced: m.Quiesced) -> None:
        """Its abort has got stuck since, or has ended after all."""
        if quiesced.stuck or worker in self._workers.stuck:
            self._workers.quiesce(worker, self._vet(worker, quiesced))

    def _vet(self, worker: Worker, holds: m.Quiesced) -> m.Quiesced:
        return self._audits.vet(self._aborts.vet(worker, holds))

    def _on_abort_pending(self, worker: Worker, settled: StateVersion) -> None:
        context, workers = self._context, self._workers
        is_whole = isinstance(self._phase, Training)
        if (settled.term, settled.generation) != (context.term, context.generation):
            if worker in workers.training and worker in self.members:
                return  # It has joined a newer group since, and has aborted the old one for that.
            if is_whole:
                context.tell(worker, m.Abort())  # Its former peers have long gone on.
                return
        self._aborts.add(worker, settled)
        if is_whole or workers.training:
            self._interrupt(0)

    def _on_first_step(self, worker: Worker, generation: Generation, step: int) -> None:
        worker.stepped = True
        self._report.note_step(step)
        generation.before_first_step.discard(worker)
        if is_stepping(self._phase):
            self._regrouper.unexplained = 0
            self._aborts.on_stepping()
            full_size = not self._workers.starting and not self._regrouper.can_grow
            self._report.on_stepping(generation, step, full_size=full_size)

    def _interrupt(self, grace_s: float) -> None:
        """Breaks the generation, if it is not broken yet."""
        context = self._context
        if not isinstance(self._phase, Interrupted | Restarting):
            self._phase = Interrupted(context.deadline(), context.deadline())
            for worker in self._workers.training:
                context.tell(worker, m.Interrupt(grace_s))

    # What follows from the events.

    def advance(self) -> Next:
        context, outcome = self._context, self._context.outcome
        if not outcome.decided and not self._own_group:
            for worker in self._parts.placement.replenish():
                self._workers.starting[worker] = None
                self._as_launched = False
        if outcome.decided and isinstance(self._phase, Restarting):
            self._phase = Regrouping()
        self._aborts.advance()
        if not isinstance(self._phase, Restarting):
            self._advance_group()
        if not outcome.decided:
            self._parts.rendezvous.wait_if(is_below_minimum(self._phase))
        match self._phase:
            case Restarting() as phase if not outcome.decided:
                return self._restart(phase)
            case Released():
                runs_on = outcome.finished and context.membership.workers
                return Next.FINISH_SCRIPT if runs_on else Next.AWAIT_EXITS
        return Next.CONTINUE

    @property
    def _own_group(self) -> bool:
        return self._context.script.own_group

    def _advance_group(self) -> None:
        workers = self._workers
        self._parts.snapshots.advance()
        self._updates.advance()
        workers.kill_slow_starters()
        self._survivors.kill_slow_stagers()
        if workers.training:
            self._watch_training()
            return
        self._findings.settle()
        self._parts.snapshots.divergence.mark_divided(workers.quiesced)
        if isinstance(self._phase, Training):
            if self._releases.finish():
                self._phase = Released()
            return
        self._phase = Regrouping()
        if (result := self._context.outcome.result) is not None:
            if self._releases.wind_down(result):
                self._phase = Released()
        elif self._releases.release_draining():
            self._regroup()

    def _watch_training(self) -> None:
        """Some workers train, or have yet to come back from a broken group."""
        context, settings, workers = self._context, self._context.settings, self._workers
        ending = context.outcome.decided
        if ending and not context.outcome.stopped:
            self._interrupt(0)
        leaving = ending
        for worker in workers.draining():
            if worker.stepped or worker in workers.training:
                leaving = True
            else:
                self._releases.release(worker, m.Release(ExitCode.STOPPED))  # It holds nothing.
        if not leaving:
            self._shutdown.cancel()
            self._stop_save.cancel()
        elif self._shutdown.waited(settings.shutdown_timeout_s):
            for worker in workers.training:
                if not worker.dismissed and (ending or worker.node.drain_signal):
                    context.dismiss(worker, None, 0)
        elif not context.outcome.failed:
            self._stop_save.advance(workers.training, workers.quiesced)
        match self._phase:
            case Interrupted() as phase:
                self._survivors.await_late(phase)
            case Training() as phase:
                if leaving or self._should_grow(phase):
                    phase.generation.agreement.want("quiesce")
                phase.generation.advance()
        if not ending:  # Nothing is killed inside its grace period.
            self._parts.hangs.check(
                context.membership.workers.values(),
                settings.elastic_hang_timeout_s,
                kill=True,
                suspect=lambda worker: worker in workers.training and not worker.node.drain_signal,
                on_stall=None if isinstance(self._phase, Interrupted) else self._on_stall,
                steady=is_stepping(self._phase),
            )

    def _on_stall(self, reason: str) -> None:
        """All wait for their GPUs. Those that an abort frees were only waiting for the rest."""
        self._context.log(records.Waiting(f"{reason}; breaking the process group"))
        self._survivors.stalled = True
        self._interrupt(0)

    def _should_grow(self, phase: Training) -> bool:
        if self._own_group and self._parts.placement.promotable():
            return True
        last_call_s = self._context.settings.last_call_s
        if not (phase.newcomers and self._regrouper.can_grow):
            return False
        return not self._workers.starting or phase.admit.waited(last_call_s)

    def _regroup(self) -> None:
        if self._parts.placement.awaits_checks or self._parts.checkpoints.is_rewinding:
            return
        if not (self._own_group or self._survivors.restart_stuck()):
            return
        # A process group that the script made serves only the launch that made it, and only once.
        rebuild = self._own_group and not self._as_launched
        plan = self._regrouper.plan(rebuild=rebuild, first=self._generation is None)
        if isinstance(plan, Plan):
            self._begin_generation(plan)
            self._watch_training()
        else:
            self._phase = plan

    def _begin_generation(self, plan: Plan) -> None:
        context, before, quiesced = self._context, self._generation, self._workers.quiesced
        ranked, decision = plan.ranked, plan.decision
        if before is not None or self._adopted:
            context.generation += 1  # The first group of a launch has that launch's number.
        # After a resize, no snapshot has the PerRank fields as the new ranks hold them.
        renew = any(each.per_rank and each.ranks != len(ranked) for each in quiesced.values())
        self._generation = new = Generation(self._parts, ranked, decision, snapshot_first=renew)
        self._report.on_generation(before, new, decision.step)
        self._phase = Training(new, context.deadline())
        self._workers.training = dict.fromkeys(ranked)
        for worker in ranked:
            del quiesced[worker]
        self._regrouper.begin(len(ranked))
        self._as_launched = self._survivors.stalled = False
        self._aborts.begin()
        self._saver.begin()
        self._updates.begin()
        self._findings.begin()
        self._stop_save.cancel()
        self._shutdown.cancel()
        self._parts.hangs.reset()

    def _restart(self, phase: Restarting) -> Next:
        context, parts, workers = self._context, self._parts, self._workers
        # A restart would make a failed worker's exit look planned, and its cause would be lost.
        if workers.raising() and not phase.culprit.waited(CULPRIT_PATIENCE_S):
            return Next.CONTINUE
        if result := parts.failures.on_group_restart(self._report.failed_at):
            context.outcome.decide(result)
            return Next.CONTINUE
        parts.progress.recovering |= self._report.failed_at is not None
        for worker in context.membership.workers.values():
            parts.snapshots.on_departure(worker)
            if not worker.dismissed:
                context.dismiss(worker, None, 0)
        return Next.AWAIT_EXITS

    # For the event log.

    @property
    def step(self) -> int | None:
        return self._report.step

    @property
    def counts_steps(self) -> bool:
        return True

    @property
    def members(self) -> Collection[Worker]:
        return self._generation.members if self._generation else ()

    def stragglers(self) -> dict[int, float]:
        return self._generation.stragglers.named() if self._generation else {}

    def activity(self, *, in_rendezvous: bool) -> records.Activity:
        return self._report.activity(self._phase)

    def waiting_for(self, activity: records.Activity) -> str:
        return self._report.waiting_for(activity)
