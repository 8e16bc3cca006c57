"""The workers of an ``@elastic`` job, through one generation after another.

A worker is starting, training in the current generation, or parked. Every change goes the same
way: all who train come to park, by agreement or by interruption; the state is saved if it is about
to be lost; and then the parked are formed into a new generation, or released.
"""

from collections import OrderedDict

import msgspec

from outlast.core.actions import MarkFinished
from outlast.core.checkpointing import restore_sources
from outlast.core.checkpointing.save_on_exit import SaveOnExit
from outlast.core.checkpointing.snapshots import Saves
from outlast.core.checkpointing.stop_save import StopSave
from outlast.core.context import Context, JobResult
from outlast.core.failures.hangs import HangDetector
from outlast.core.membership.nodes import Worker, assign_ranks
from outlast.core.supervision.generation import Generation
from outlast.core.telemetry.metrics import Curve
from outlast.protocol.messages import (
    DigestsReported,
    DumpStack,
    FoundDamage,
    Heartbeat,
    Interrupt,
    Quiesced,
    Release,
    SnapshotStaged,
    StateOffered,
    StateRefused,
    StateRevised,
    StepHeld,
    Stepped,
    StoreCall,
    WorkerMessage,
)
from outlast.protocol.records import (
    CheckpointRejected,
    GroupFormed,
    Recovered,
    StepRaised,
    WorkersReady,
)
from outlast.protocol.values import ExceptionInfo, ExitCode, ExitStatus

# Nobody has died when a step raises, so collectives that all ranks have entered may finish.
RAISE_GRACE_S = 0.25
UNEXPLAINED_BREAKS = 5
CULPRIT_PATIENCE_S = 5.0
HANDOVER_PATIENCE_S = 10.0


class Group:
    def __init__(self, context: Context, saves: Saves, hangs: HangDetector) -> None:
        self._context = context
        self._saves = saves
        self._hangs = hangs
        self._curve = Curve(context.now)
        # Oldest first. A plain dict finds its first key ever more slowly as keys are removed.
        self.starting: OrderedDict[Worker, None] = OrderedDict()
        self._returning: OrderedDict[Worker, None] = OrderedDict()  # Those in an earlier group.
        self.training: dict[Worker, None] = {}
        self.parked: dict[Worker, Quiesced] = {}
        self.generation: Generation | None = None
        self.step: int | None = None  # The furthest of this generation.
        self.short = False  # Too few workers are left, and no more are on their way.
        self.released = False
        self.needs_restart = False  # These processes cannot form a group; new ones must.
        self.wants_break = False  # Park all at the next boundary.
        self._intact = False
        self._interrupted = False
        self._newcomers = 0
        self.own_group = False
        self.failed_at: float | None = None
        self._unexplained = 0
        self._cause_known = False
        self._save_on_exit = SaveOnExit(context, saves, self.parked)
        self._stop_save = StopSave(context, saves)

    @property
    def stepping(self) -> bool:
        """Whether the generation is whole, and every member of it has made a step."""
        return self._intact and self.generation is not None and not self.generation.unstepped

    def adopt(self, worker: Worker, *, member: bool, parked: Quiesced | None) -> None:
        """Takes in a worker that was started under an earlier connection."""
        worker.stepped = member or (parked is not None and parked.stamp is not None)
        self.starting[worker] = None
        if parked is not None:
            self._on_parked(worker, parked)
        elif member and not self._intact:
            # Its agent has interrupted it. It may hold the newest state, so it is waited for.
            self.training[worker] = self.starting.pop(worker)
            self._interrupted = True
        elif member:
            self._returning[worker] = None

    def note_step(self, step: int) -> None:
        self.step = max(self.step or 0, step)

    def note_failure(self, at: float | None = None) -> None:
        self._unexplained, self._cause_known = 0, True
        if self.failed_at is None:
            self.failed_at = self._context.now if at is None else at

    def awaits_culprit(self) -> bool:
        """A peer can feel a failure before its cause has exited, and a restart would hide that."""
        unknown = self._leavers() or (self.training and not self._cause_known)
        return bool(unknown) and not self._context.due("culprit", CULPRIT_PATIENCE_S)

    def lose(self, worker: Worker) -> None:
        """The worker is gone, or will take no further part."""
        self.starting.pop(worker, None)
        self._returning.pop(worker, None)
        self._stop_save.forget(worker)
        parked = self.parked.pop(worker, None)
        member = worker in self.training or (parked is not None and parked.cause == "returned")
        self.training.pop(worker, None)
        if member or not self._intact:
            self._saves.on_departure(worker)
        if member and not self.released:
            self._interrupt(0)

    def on_report(self, worker: Worker, report: WorkerMessage) -> None:
        context, generation = self._context, self.generation
        for stamp, digests in (
            report.digests if isinstance(report, Heartbeat | DigestsReported) else ()
        ):
            self._saves.comparison.add(worker.id, stamp, digests)
        match report:
            case Quiesced() if worker in self.starting or worker in self.training:
                self._on_parked(worker, report)
            case SnapshotStaged():
                self._saves.on_captured(worker, report)
            case StateOffered():
                self._stop_save.on_offered(worker, report.holds)
            case StateRevised():
                self._saves.on_revised(worker, report)
            case StateRefused():
                context.end(JobResult(ExitCode.USAGE, report.reason))
            case FoundDamage():
                if self._saves.catalog.reject(report.checkpoint):
                    context.log(CheckpointRejected(report.checkpoint, report.problem))
                    self._unexplained = 0
            case _ if generation is None:
                pass
            case StoreCall(generation=number) if number == context.generation:
                for caller, reply in generation.store.handle(worker.id, report):
                    if caller in context.membership.workers:
                        context.tell(context.membership.workers[caller], reply)
            case StepHeld():
                generation.boundary.on_holding(worker, report)
            case Stepped(generation=number) if number == context.generation:
                self._on_stepped(worker, generation, report.step)
            case Heartbeat(generation=number) if number == context.generation:
                self.note_step(report.step)
                generation.stragglers.on_rate(worker, report.rate)
                if record := self._curve.add(report.recorded, context.now):
                    context.log(record)

    def advance(self) -> None:
        self.short = False
        self._saves.advance()
        self._watch_starters()
        self._watch_captures()
        if self.training:
            self._steer()
            return
        self._mark_divided()
        if self._intact:
            self._finish()
        elif self._context.ending is not None:
            self._wind_down(self._context.ending)
        elif self._see_off_draining_nodes():
            self._regroup()

    def _mark_divided(self) -> None:
        """A worker may have parked before it heard that its state differs from another's."""
        comparison = self._saves.comparison
        for worker, parked in self.parked.items() if comparison.has_doubts else ():
            if parked.stamp and not parked.divided and comparison.doubts(parked.stamp):
                self.parked[worker] = msgspec.structs.replace(parked, divided=True)

    def _on_parked(self, worker: Worker, parked: Quiesced) -> None:
        context = self._context
        self.parked[worker] = parked
        self.own_group |= parked.own_group
        if worker in self.starting:
            del self.starting[worker]
            self._returning.pop(worker, None)
            self._newcomers += 1
            if self._intact and not self.starting:
                context.log(WorkersReady(self._newcomers))
            return
        del self.training[worker]
        self._saves.on_departure(worker)
        step = parked.stamp.step if parked.stamp else None
        match parked.cause:
            case "returned":
                pass  # The others may have steps left, or code after their loop.
            case "planned":
                self._unexplained = 0
                if self._intact and self.generation and not self.generation.boundary.parking:
                    for peer in self.training:  # Perhaps not all passed regroup=True.
                        context.tell(peer, Interrupt(1.0, step or 0))
                self._intact = False
            case "raised":
                assert parked.error is not None
                context.log(StepRaised(worker.rank, worker.node.host, step, parked.error))
                self.note_failure()
                self._interrupt(RAISE_GRACE_S)
            case _:
                if self.failed_at is None:
                    self.failed_at = context.now
                self._interrupt(0)

    def _finish(self) -> None:
        """All have returned. The job has finished once that state is saved, with none lost."""
        context = self._context
        if not self._save_on_exit.secure(durable=True) or self._leavers():
            return
        if context.ending is None or context.ending_is(ExitCode.STOPPED):
            step = max((p.stamp.step for p in self.parked.values() if p.stamp), default=0)
            context.ending = JobResult(ExitCode.FINISHED, f"finished at step {step}")
        self._wind_down(context.ending)

    def _on_stepped(self, worker: Worker, generation: Generation, step: int) -> None:
        context = self._context
        worker.stepped = True
        self.note_step(step)
        generation.unstepped.discard(worker)
        if generation.unstepped or not self._intact:
            return
        self._unexplained = 0
        if self.failed_at is not None:
            seconds = round(context.now - self.failed_at, 4)
            size = len(generation.members)
            context.log(Recovered(context.generation, size, step, generation.origin, seconds))
            if not self.starting and not self.parked:  # Otherwise full size is yet to come.
                self.failed_at = None

    def _interrupt(self, grace_s: float) -> None:
        self._intact = False
        self.needs_restart |= self.own_group
        if not self._interrupted:
            self._interrupted = True
            for worker in self.training:
                self._context.tell(worker, Interrupt(grace_s))

    def _steer(self) -> None:
        """Some workers train, or have yet to come back from a broken group."""
        context, settings = self._context, self._context.settings
        ending = context.ending
        if ending is not None and ending.code != ExitCode.STOPPED:
            self._interrupt(0)
        leaving = ending is not None
        for worker in self._draining_workers():
            if worker.stepped or worker in self.training:
                leaving = True
            else:
                self._release(worker, Release(ExitCode.STOPPED))  # It holds nothing to save.
        if not leaving:
            context.cancel("shutdown")
            self._stop_save.cancel()
        elif context.due("shutdown", settings.shutdown_timeout_s):
            for worker in self.training:
                if not worker.dismissed and (ending is not None or worker.node.drain_signal):
                    context.dismiss(worker, None, 0)
        elif not context.ending_is_bad:
            self._stop_save.advance(self.training, self.parked)
        if self._interrupted:
            self._await_survivors(ending)
        if self._intact and self.generation is not None:
            admit = self._newcomers and (
                not self.starting or context.due("admit", settings.last_call_s)
            )
            if leaving or admit or self.wants_break:
                self.generation.boundary.want("park")
            self.generation.advance()
        if ending is None:  # Nothing is killed inside its grace time.
            self._hangs.check(
                context.membership.workers.values(),
                settings.elastic_hang_timeout_s,
                kill=True,
                suspect=lambda worker: worker in self.training and not worker.node.drain_signal,
            )

    def _await_survivors(self, ending: JobResult | None) -> None:
        context = self._context
        timeout_s = context.settings.regroup_timeout_s
        if ending is not None and ending.code != ExitCode.STOPPED:
            timeout_s = min(timeout_s, context.settings.failure_grace_s)
        if not self.own_group and not context.due("regroup", timeout_s):
            return
        # While the late ones hold the only state, they are left to the hang watch.
        whole = any(parked.stamp for parked in self.parked.values())
        for worker in self.training:
            if self.own_group and not worker.dismissed:  # Nothing frees it from a collective.
                context.dismiss(worker, None, 0)
            elif whole or (ending is not None and ending.code != ExitCode.STOPPED):
                self._kill(worker, f"it did not come back to regroup within {timeout_s:g} s")

    def _watch_starters(self) -> None:
        context, settings = self._context, self._context.settings
        limit_s = max(settings.join_timeout_s, settings.elastic_hang_timeout_s)
        for worker in self.starting:
            if not context.reached("start", worker.spawned_at + limit_s):
                break
            self._kill(worker, f"it did not reach its @elastic function within {limit_s:g} s")
        limit_s = settings.regroup_timeout_s
        for worker in self._returning:
            if not context.reached("return", worker.spawned_at + limit_s):
                break
            self._kill(worker, f"it did not come back to regroup within {limit_s:g} s")

    def _watch_captures(self) -> None:
        """The hang watch sees only to workers that train."""
        context, saves = self._context, self._saves
        limit_s = context.settings.elastic_hang_timeout_s
        if self.training or saves.writing or not saves.capturing:
            context.cancel("capture")
        elif context.due("capture", limit_s):
            for worker in [worker for save in saves.capturing.values() for worker in save.awaited]:
                self._kill(worker, f"it did not copy its state within {limit_s:g} s")

    def _kill(self, worker: Worker, reason: str) -> None:
        if worker.hang is None and not worker.dismissed:
            worker.hang = reason
            self._context.send(worker.node, DumpStack(worker.id, kill=True))

    def _draining_workers(self) -> list[Worker]:
        nodes = self._context.membership.draining.values()
        return [w for node in nodes for w in node.workers.values() if not w.dismissed]

    def _see_off_draining_nodes(self) -> bool:
        """Returns whether the others can regroup."""
        context, workers = self._context, self._draining_workers()
        if workers and not self._save_on_exit.secure(durable=True):
            return False
        for worker in workers:
            self._release(worker, Release(ExitCode.STOPPED))
        # A handover would break a new group in mid-step, so that is left to the successor.
        hands_over = context.own_node in context.membership.draining
        return not hands_over or context.due("handover", HANDOVER_PATIENCE_S)

    def _regroup(self) -> None:
        context, saves = self._context, self._saves
        if self.starting and (self.generation is None or len(self.parked) < context.min_workers):
            return
        if saves.capturing:
            return
        if len(self.parked) < context.min_workers:
            if len(context.membership.workers) == len(self.parked):  # None is still on its way out.
                self.short = True
                self._save_on_exit.secure(durable=True)
            return
        if saves.owed and not saves.writing:  # It is written while training goes on.
            saves.owed = False
            if not self._save_on_exit.secure(durable=True) and saves.capturing:
                return
        rebuild = self.own_group and self.generation is not None
        divided = any(parked.divided for parked in self.parked.values())
        if (rebuild or divided) and not self._save_on_exit.secure(durable=False):
            return
        ranked = assign_ranks(list(self.parked))
        checkpoint = saves.catalog.latest(nonfinite=context.settings.resume_nonfinite)
        choice = restore_sources.choose(
            ranked,
            self.parked,
            saves.snapshot,
            checkpoint,
            may_start_over=not saves.catalog.had_any,
            nonfinite=context.settings.resume_nonfinite,
        )
        if saves.writing and (choice is None or choice.step < max(s.step for s in saves.writing)):
            return  # A newer state is on its way to storage.
        if self._unexplained > UNEXPLAINED_BREAKS:
            errors = [parked.error for parked in self.parked.values() if parked.error]
            error = errors[0] if errors else ExceptionInfo("no error was reported")
            reason = f"the workers cannot keep a process group together: {error.summary}"
            context.end(JobResult(ExitCode.FAILED, reason, ExitStatus(1, error=error)))
        elif choice is None and saves.catalog.had_any:
            context.end(JobResult(ExitCode.FAILED, saves.catalog.refusal()))
        elif choice is None or rebuild:
            self.needs_restart = True
        else:
            self._form(ranked, choice)
            self._steer()

    def _form(self, ranked: list[Worker], choice: restore_sources.RestoreDecision) -> None:
        context, before = self._context, self.generation
        if before is not None or not all(p.cause == "start" for p in self.parked.values()):
            context.generation += 1  # The first group of a launch has that launch's number.
        if record := self._curve.flush():
            context.log(record)
        self._curve.begin(len(ranked))
        # No snapshot has the PerRank fields of the ranks as they are after a resize.
        renew = any(p.private and p.ranks != len(ranked) for p in self.parked.values())
        now = Generation(context, self._saves, ranked, choice, snapshot_first=renew)
        self.generation = now
        if before is None or before.members != ranked or now.origin != "peers":
            size = len(ranked), len(now.nodes)
            resized = before is not None and len(before.members) != len(ranked)
            context.log(GroupFormed(context.generation, *size, choice.step, now.origin, resized))
        self.training, self.step = dict.fromkeys(ranked), choice.step
        self.parked.clear()
        self._intact, self._interrupted, self._cause_known = True, False, False
        self._newcomers = 0
        self._unexplained += 1
        self._save_on_exit.begin()
        self._stop_save.cancel()
        self._hangs.restart()
        context.cancel("regroup", "admit", "shutdown")

    def _wind_down(self, ending: JobResult) -> None:
        context, saves = self._context, self._saves
        if not self._save_on_exit.secure(durable=True):
            return
        grace_s = context.settings.failure_grace_s
        if ending.join_timeout and self.starting and not context.due("farewell", grace_s):
            return  # So that @elastic can raise it.
        if record := self._curve.flush():
            context.log(record)
        if ending.code in (ExitCode.FINISHED, ExitCode.STOPPED) and self._save_on_exit.unsaved:
            reason = f"{ending.reason}, but its last checkpoint failed: {saves.problem}"
            context.end(JobResult(ExitCode.FAILED, reason))
        elif ending.code == ExitCode.FINISHED:
            context.actions.append(MarkFinished())
        # Even after a failed save, a script gets the chance to store its result by itself.
        release = Release(ending.code, ending.reason if ending.join_timeout else None)
        for worker in self._leavers():
            worker.dismissed = True
        for worker in [*self.starting, *self.parked]:
            self._release(worker, release)
        self.released = True

    def _leavers(self) -> list[Worker]:
        """Those that an exception is carrying out. Each is judged once it has exited."""
        return [
            w for w in self._context.membership.workers.values() if w.left_with and not w.dismissed
        ]

    def _release(self, worker: Worker, release: Release) -> None:
        context, settings = self._context, self._context.settings
        parked = self.parked.get(worker)
        self.lose(worker)
        if parked is None:
            context.dismiss(worker, "SIGTERM", settings.failure_grace_s)
            return
        context.tell(worker, release)
        if release.code == ExitCode.STOPPED:
            context.dismiss(worker, None, settings.shutdown_timeout_s)
        elif release.code != ExitCode.FINISHED or parked.cause != "returned":
            context.dismiss(worker, None, settings.failure_grace_s)
