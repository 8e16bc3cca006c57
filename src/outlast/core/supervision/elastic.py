"""Supervises an ``@elastic`` job: a failed worker is replaced alone, and the others live on.

Every change goes the same way. All who train quiesce, by agreement or by interruption. The state is
saved if it is about to be lost. Then the quiesced workers form a new generation, or are released.
"""

from collections.abc import Collection

from outlast.core.actions import MarkFinished
from outlast.core.components import Components
from outlast.core.nodes import Node, Worker, assign_ranks
from outlast.core.outcome import JobResult
from outlast.core.snapshots import restore_sources
from outlast.core.snapshots.state_saver import StateSaver
from outlast.core.snapshots.stop_save import StopSave
from outlast.core.supervision.generation import Generation, may_grow
from outlast.core.supervision.group_size import GroupSize
from outlast.core.supervision.phases import (
    GroupPhase,
    Interrupted,
    Quiescing,
    Regrouping,
    Released,
    Restarting,
    Training,
)
from outlast.core.supervision.supervisor import Next, Supervisor
from outlast.core.supervision.updates import PendingUpdates
from outlast.core.supervision.worker_group import WorkerGroup
from outlast.core.telemetry.metrics import Curve
from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol import records
from outlast.protocol.values import ExceptionInfo, ExitCode, ExitStatus, Failure
from outlast.wording import count, name_ranks

# Nobody has died when a step raises, so collectives that all ranks have entered may finish.
RAISE_GRACE_S = 0.25
UNEXPLAINED_BREAKS = 5
CULPRIT_PATIENCE_S = 5.0
HANDOVER_PATIENCE_S = 10.0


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
        self._step: int | None = None  # The furthest of this generation.
        self._has_trained = False
        self._curve = Curve(context.now)
        self._failed_at: float | None = None  # Until all ranks have made a step again.
        self._cause_known = False  # A failure has been seen since this generation was formed.
        self._unexplained = 0  # Generations in a row that broke with no step, and no known cause.
        self._saver = StateSaver(context, parts.snapshots, self._workers.quiesced)
        self._stop_save = StopSave(context, parts.snapshots)
        self._updates = PendingUpdates(context, self._workers)
        self._size = GroupSize()
        self._has_replicas = False  # Of the workers that have come back from this generation.
        self._shutdown = context.deadline()
        self._staging = context.deadline()
        self._handover = context.deadline()
        self._join_timeout = context.deadline()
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
        self._unexplained, self._cause_known = 0, True
        if self._failed_at is None:
            self._failed_at = self._context.now if at is None else at

    def on_message(self, worker: Worker, message: m.WorkerMessage) -> None:
        context, workers, generation = self._context, self._workers, self._generation
        match message:
            case m.Quiesced() if worker in workers.starting or worker in workers.training:
                self._on_quiesced(worker, message)
            case m.StateOffered():
                self._stop_save.on_offered(worker, message.holds)
            case m.UpdatePending() if worker in workers.training:
                self._updates.add(worker, message.version)
                self._interrupt(0)
            case m.FoundDamage():
                if self._parts.checkpoints.reject(message.checkpoint, message.problem):
                    self._unexplained = 0
            case _ if generation is None:
                pass
            case m.StepHeld():
                generation.agreement.on_held(worker, message)
            case m.Stepped(generation=number) if number == context.generation:
                self._on_first_step(worker, generation, message.step)
            case m.Heartbeat(generation=number) if number == context.generation:
                self._note_step(message.step)
                generation.stragglers.on_rate(worker, message.rate)
                if record := self._curve.add(message, context.now):
                    context.log(record)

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
            self._note_step(failure.death.step or 0)
        self.on_worker_lost(worker)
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
        if member or not isinstance(self._phase, Training):
            self._parts.snapshots.on_departure(worker)
        if member:
            self._interrupt(0)

    def on_drain(self, node: Node, drain: am.Drain) -> Next:
        return Next.CONTINUE  # ``advance`` brings the workers to a step at which they can save.

    def _note_step(self, step: int) -> None:
        self._step = max(self._step or 0, step)

    def _on_quiesced(self, worker: Worker, quiesced: m.Quiesced) -> None:
        context, workers, phase = self._context, self._workers, self._phase
        newcomer = worker in workers.starting
        workers.remove(worker)
        workers.quiesced[worker] = quiesced
        self._context.script.own_group |= quiesced.own_group
        self._size.learn(quiesced)
        self._has_replicas |= quiesced.replica is not None
        self._updates.on_back(worker, quiesced.version)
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
                self._unexplained = 0
                self._interrupt(0)
            case "returned":
                pass  # The others may have steps left, or code after their loop.
            case "planned":
                self._unexplained = 0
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
                if self._failed_at is None:
                    self._failed_at = context.now
                self._interrupt(0)

    def _on_first_step(self, worker: Worker, generation: Generation, step: int) -> None:
        context = self._context
        worker.stepped = True
        self._note_step(step)
        generation.before_first_step.discard(worker)
        if not self._stepping:
            return
        self._unexplained = 0
        if self._failed_at is not None:
            seconds = round(context.now - self._failed_at, 4)
            size, origin = len(generation.members), generation.origin
            context.log(records.Recovered(context.generation, size, step, origin, seconds))
            if not self._workers.starting and not self._can_grow:  # It has its full size.
                self._failed_at = None

    @property
    def _stepping(self) -> bool:
        """Whether the generation is whole, and every member of it has made a step."""
        return isinstance(self._phase, Training) and not self._phase.generation.before_first_step

    @property
    def _can_grow(self) -> bool:
        """Whether the workers that wait would make a larger group."""
        training, waiting = len(self._workers.training), len(self._workers.quiesced)
        return self._size.largest(training + waiting) > training

    def _interrupt(self, grace_s: float) -> None:
        """Breaks the generation, if it is not broken yet."""
        context = self._context
        if not isinstance(self._phase, Interrupted | Restarting):
            self._phase = Interrupted(context.deadline())
            for worker in self._workers.training:
                context.tell(worker, m.Interrupt(grace_s))
        if self._own_group and isinstance(self._phase, Interrupted) and not context.outcome.decided:
            self._phase = Restarting(context.deadline())

    # What follows from the events.

    def advance(self) -> Next:
        context, outcome = self._context, self._context.outcome
        if not outcome.decided and not self._own_group:
            for worker in self._parts.placement.replenish():
                self._workers.starting[worker] = None
                self._as_launched = False
        if outcome.decided and isinstance(self._phase, Restarting):
            self._phase = Interrupted(context.deadline())
        if not isinstance(self._phase, Restarting):
            self._advance_group()
        if not outcome.decided:
            self._parts.rendezvous.wait_if(self._below_minimum)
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

    @property
    def _below_minimum(self) -> bool:
        return isinstance(self._phase, Regrouping) and self._phase.below_minimum

    def _advance_group(self) -> None:
        workers, result = self._workers, self._context.outcome.result
        self._parts.snapshots.advance()
        self._updates.advance()
        workers.kill_slow_starters()
        self._kill_slow_stagers()
        if workers.training:
            self._watch_training()
            return
        self._parts.snapshots.divergence.mark_divided(workers.quiesced)
        if isinstance(self._phase, Training):
            self._finish()
            return
        self._phase = Regrouping()
        if result is not None:
            self._wind_down(result)
        elif self._release_draining_workers():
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
                self._release(worker, m.Release(ExitCode.STOPPED))  # It holds nothing to save.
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
                self._await_survivors(phase)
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
            )

    def _should_grow(self, phase: Training) -> bool:
        if self._own_group and self._parts.placement.promotable():
            return True
        last_call_s = self._context.settings.last_call_s
        if not (phase.newcomers and self._can_grow):
            return False
        return not self._workers.starting or phase.admit.waited(last_call_s)

    def _await_survivors(self, phase: Interrupted) -> None:
        context, workers = self._context, self._workers
        if self._own_group:  # Nothing can free a worker from a collective of such a group.
            for worker in workers.training:
                if not worker.dismissed:
                    context.dismiss(worker, None, 0)
            return
        giving_up = context.outcome.decided and not context.outcome.stopped
        timeout_s = context.settings.regroup_timeout_s
        if giving_up:
            timeout_s = min(timeout_s, context.settings.failure_grace_s)
        # While the late workers hold the only state, they are left to the hang detector.
        if phase.come_back.waited(timeout_s) and (
            giving_up or any(quiesced.version for quiesced in workers.quiesced.values())
        ):
            for worker in workers.training:
                workers.kill(worker, f"it did not come back to regroup within {timeout_s:g} s")

    def _kill_slow_stagers(self) -> None:
        """Kills quiesced workers that are stuck in staging, which the hang detector ignores."""
        snapshots, limit_s = self._parts.snapshots, self._context.settings.elastic_hang_timeout_s
        if self._workers.training or self._parts.writer.writes or not snapshots.staging:
            self._staging.cancel()
        elif self._staging.waited(limit_s):
            for worker in [w for snapshot in snapshots.staging.values() for w in snapshot.awaited]:
                self._workers.kill(worker, f"it did not copy its state within {limit_s:g} s")

    def _release_draining_workers(self) -> bool:
        """Returns whether the others can regroup."""
        context, draining = self._context, self._workers.draining()
        if draining and not self._saver.save(durable=True):
            return False
        for worker in draining:
            self._release(worker, m.Release(ExitCode.STOPPED))
        # If the coordinator's own node drains, its handover would break a new group in mid-step.
        # So forming that group is left to the successor.
        hands_over = context.own_node in context.membership.draining
        return not hands_over or self._handover.waited(HANDOVER_PATIENCE_S)

    def _regroup(self) -> None:
        context, parts, quiesced = self._context, self._parts, self._workers.quiesced
        # A process group that the script made serves only the launch that made it, and only once.
        rebuild = self._own_group and not self._as_launched
        if self._has_replicas:
            self._saver.save(durable=False)  # At once, before a shard's last holder is lost too.
        if not (rebuild or self._has_enough_workers()) or not self._has_saved(rebuild=rebuild):
            return
        catalog, ranked = parts.checkpoints.catalog, assign_ranks(self._size.choose(quiesced))
        decision = restore_sources.choose(
            ranked,
            quiesced,
            parts.snapshots.latest,
            parts.checkpoints.resumable(),
            may_start_over=not catalog.had_any,
            nonfinite=context.settings.resume_nonfinite,
        )
        # If a node that holds a part of the snapshot has no worker here, go by way of storage.
        behind = restore_sources.passes_over(decision, parts.snapshots.latest)
        if behind and not rebuild and not self._saver.save(durable=True):
            return
        if any(decision is None or decision.step < version.step for version in parts.writer.writes):
            return  # A newer state is on its way to storage.
        if self._unexplained > UNEXPLAINED_BREAKS:
            errors = (each.error for each in quiesced.values() if each.error)
            error = next(errors, ExceptionInfo("no error was reported"))
            reason = f"the workers cannot keep a process group together: {error.summary}"
            context.outcome.decide(JobResult(ExitCode.FAILED, reason, ExitStatus(1, error=error)))
        elif decision is None and catalog.had_any:
            context.outcome.fail(catalog.refusal())
        elif decision is None or rebuild:
            self._phase = Restarting(context.deadline())
        else:
            self._begin_generation(ranked, decision)
            self._watch_training()

    def _has_enough_workers(self) -> bool:
        """The first generation waits for all who are starting; later ones only for the minimum."""
        context, workers = self._context, self._workers
        short = self._size.largest(len(workers.quiesced)) < context.min_workers
        if self._parts.snapshots.staging or (workers.starting and (short or not self._generation)):
            return False
        if short and len(context.membership.workers) == len(workers.quiesced):  # None is exiting.
            self._phase = Regrouping(below_minimum=True)
            self._saver.save(durable=True)
            if len(workers.quiesced) >= context.min_workers:
                self._on_unusable_size()
        return not short

    def _on_unusable_size(self) -> None:
        """There are as many workers as the job needs, but the script's mesh cannot use them."""
        context, workers = self._context, len(self._workers.quiesced)
        staying = sum(not node.drain_signal for node in context.membership.active.values())
        if may_grow(context, staying, workers):
            context.warn(f"{count(workers, 'worker')} cannot train: {self._size.describe()}")
        else:
            context.outcome.refuse(self._size.describe())

    def _has_saved(self, *, rebuild: bool) -> bool:
        """Starts the saves that must come before a new generation. Returns whether it may form."""
        snapshots = self._parts.snapshots
        if snapshots.staging:
            return False
        if rebuild and len(self._workers.quiesced) < self._context.min_workers:
            return self._saver.save(durable=True)  # The wait for nodes may be long.
        if snapshots.checkpoint_owed and not self._parts.writer.writes:
            snapshots.checkpoint_owed = False
            # Only the copy into memory is waited for. It is written while training goes on.
            if not self._saver.save(durable=True) and snapshots.staging:
                return False
        # New processes, and workers that each hold only a part, get the state through a snapshot.
        divided = any(quiesced.divided for quiesced in self._workers.quiesced.values())
        return not (rebuild or divided) or self._saver.save(durable=False)

    def _begin_generation(
        self, ranked: list[Worker], decision: restore_sources.RestoreDecision
    ) -> None:
        context, before, quiesced = self._context, self._generation, self._workers.quiesced
        if before is not None or self._adopted:
            context.generation += 1  # The first group of a launch has that launch's number.
        self._flush_curve()
        self._curve.begin(len(ranked))
        # After a resize, no snapshot has the PerRank fields as the new ranks hold them.
        renew = any(each.per_rank and each.ranks != len(ranked) for each in quiesced.values())
        self._generation = new = Generation(self._parts, ranked, decision, snapshot_first=renew)
        if before is None or before.members != ranked or new.origin != "peers":
            size = len(ranked), len(new.nodes)
            sizes = [len(before.members)] if before else [each.ranks for each in quiesced.values()]
            resized = any(ranks not in (0, len(ranked)) for ranks in sizes)
            context.log(
                records.GroupFormed(context.generation, *size, decision.step, new.origin, resized)
            )
        self._phase = Training(new, context.deadline())
        self._workers.training, self._step = dict.fromkeys(ranked), decision.step
        for worker in ranked:
            del quiesced[worker]
        self._stand_by(len(ranked))
        self._cause_known = self._as_launched = False
        self._unexplained += 1
        self._saver.begin()
        self._updates.begin()
        self._has_replicas = False
        self._stop_save.cancel()
        self._shutdown.cancel()
        self._parts.hangs.reset()

    def _stand_by(self, members: int) -> None:
        """The workers that a generation leaves out wait as newcomers do, and hold nothing new."""
        quiesced = self._workers.quiesced
        for rank, worker in enumerate(quiesced, members):
            worker.rank, worker.stepped, quiesced[worker] = rank, False, m.Quiesced("start")
        if quiesced:
            idle = f"{len(quiesced)} of {members + len(quiesced)} workers will stand by"
            self._context.warn(f"{idle}: {self._size.describe()}")

    def _restart(self, phase: Restarting) -> Next:
        context, parts, workers = self._context, self._parts, self._workers
        # A peer can notice a failure before the failed worker has exited. A restart at that
        # moment would make that exit look planned, and its cause would never be reported.
        unknown = workers.raising() or (workers.training and not self._cause_known)
        if unknown and not phase.culprit.waited(CULPRIT_PATIENCE_S):
            return Next.CONTINUE
        if result := parts.failures.on_group_restart(self._failed_at):
            context.outcome.decide(result)
            return Next.CONTINUE
        parts.progress.recovering |= self._failed_at is not None
        for worker in context.membership.workers.values():
            parts.snapshots.on_departure(worker)
            if not worker.dismissed:
                context.dismiss(worker, None, 0)
        return Next.AWAIT_EXITS

    def _finish(self) -> None:
        """All have returned. The job has finished once that state is saved, with none lost."""
        outcome, workers = self._context.outcome, self._workers
        if not self._saver.save(durable=True) or workers.raising():
            return
        step = max(
            (each.version.step for each in workers.quiesced.values() if each.version), default=0
        )
        outcome.correct(JobResult(ExitCode.FINISHED, f"finished at step {step}"))
        assert outcome.result is not None
        self._wind_down(outcome.result)

    def _wind_down(self, result: JobResult) -> None:
        context, workers = self._context, self._workers
        if not self._saver.save(durable=True):
            return
        grace_s = context.settings.failure_grace_s
        if result.join_timeout and workers.starting and not self._join_timeout.waited(grace_s):
            return  # So that @elastic can raise it.
        self._flush_curve()
        if not context.outcome.failed and self._saver.unsaved:
            self._saver.fail(result)
        elif result.code == ExitCode.FINISHED:
            context.actions.append(MarkFinished())
        # Even after a failed save, a script gets the chance to store its result by itself.
        release = m.Release(result.code, result.reason if result.join_timeout else None)
        for worker in workers.raising():
            worker.dismissed = True
        for worker in [*workers.starting, *workers.quiesced]:
            self._release(worker, release)
        self._parts.snapshots.forget()  # What could be saved is saved.
        self._phase = Released()

    def _release(self, worker: Worker, release: m.Release) -> None:
        context, settings = self._context, self._context.settings
        quiesced = self._workers.quiesced.get(worker)
        self.on_worker_lost(worker)
        if quiesced is None:
            context.dismiss(worker, "SIGTERM", settings.failure_grace_s)
            return
        context.tell(worker, release)
        if release.code == ExitCode.STOPPED:
            context.dismiss(worker, None, settings.shutdown_timeout_s)
        elif release.code != ExitCode.FINISHED or quiesced.cause != "returned":
            context.dismiss(worker, None, settings.failure_grace_s)

    # For the event log.

    def _flush_curve(self) -> None:
        if record := self._curve.flush():
            self._context.log(record)

    @property
    def step(self) -> int | None:
        return self._step

    @property
    def counts_steps(self) -> bool:
        return True

    @property
    def members(self) -> Collection[Worker]:
        return self._generation.members if self._generation else ()

    def stragglers(self) -> dict[int, float]:
        return self._generation.stragglers.named() if self._generation else {}

    def activity(self, *, in_rendezvous: bool) -> records.Activity:
        parts, training, ending = self._parts, self._workers.training, self._context.outcome.decided
        if self._below_minimum:
            return "waiting_for_nodes"
        self._has_trained |= self._stepping
        if self._failed_at is not None and not self._stepping:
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
