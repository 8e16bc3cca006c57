"""The workers of a job that uses ``outlast.train``. They report each step, and all restart.

In a job of the kind ``snapshots``, they also stage each step that has no checkpoint.
"""

from msgspec.structs import replace

from outlast.protocol import messages as m
from outlast.protocol import report_messages as r
from outlast.protocol.values import ExceptionInfo, ExitCode, ExitStatus, FileSum, StateVersion
from simulator.memory import Part
from simulator.workers import Group, Worker

CHECKPOINT_STEPS = 3


class Launch(Group):
    def restore(self, members):
        world, resumed = self.world, {worker.checkpoint for worker in members}
        world.require(len(resumed) == 1, "all ranks resume from one checkpoint")
        sources = {worker.source and worker.source.version for worker in members}
        world.require(len(sources) == 1, "all ranks restore one snapshot")
        if source := members[0].source:
            (state,), step = self.state_in_memory(source), source.version.step
            world.require(world.history[state] == step, "a snapshot holds its step")
            world.require(step > members[0].step, "no snapshot replaces a newer checkpoint")
            for worker in members:
                worker.state, worker.step = state, step
            world.faults["restore"] += 1
        if set(world.faults) <= {"kill", "kill all", "raise", "hang", "restore", "rescue"}:
            world.require(members[0].step >= self._step_in_memory(), "a whole snapshot is used")
        for worker in members:
            worker.go_on()

    def _step_in_memory(self):
        """Of the newest snapshot that this launch's nodes have staged and keep whole.

        Copies do not count: one may have arrived since the launch was told where to start.
        """
        agents = {worker.agent for worker in self.members.values()}
        whole = self.world.whole_among(agents, lambda memory, version: memory.own.get(version, {}))
        return max((version.step for version in whole), default=0)


class ReportingWorker(Worker):
    def __init__(self, agent, spawn):
        super().__init__(agent, spawn)
        self.busy = True  # It is not in a collective.
        self.checkpoint = self.source = self.exit_code = None
        self.uploads = set()  # Their folders.
        self.offers = self.has_committed = False

    @property
    def can_hang(self):
        """Nothing watches a script before it has used ``torch.distributed``."""
        return self.group is not None and self.world.leader.has_seen_collective

    def start(self):
        self.report(r.Registered())
        self.report(r.QueryCatalog(0, "latest"))

    def fail(self, *, lost_peer=False):
        error = ExceptionInfo("RuntimeError", "Traceback", lost_peer)
        self.busy = True
        self.agent.act(self.report, m.WorkerRaised(error))
        self.agent.later(self.world.delay(), self.die, ExitStatus(1, error=error))

    def on_coordinator_lost(self):
        self.agent.stop_worker(self, "SIGTERM", 0)

    def wait_for_peers(self, broken):
        super().wait_for_peers(broken)
        if broken and not (self.busy or self.hung) and self.world.random.random() < 0.5:
            self.fail(lost_peer=True)

    def commit(self, group, state):
        self.state, self.step, self.has_committed = state, self.step + 1, True
        self.offers = self.step % CHECKPOINT_STEPS == 0 or self.step == self.world.steps
        name = f"report-{next(self.world.names)}"
        self.report(m.Heartbeat(beats=self.step))
        arrived = r.BarrierReached(name, offer=r.RankCheckpoint() if self.offers else None)
        if self.world.kind == "snapshots":
            arrived = replace(arrived, step=self.step)  # The count of reports would lag behind.
            if not (self.offers or self.gone):
                self.stage(self.rank, group.size, durable=False)
        self.report(arrived)

    def go_on(self):
        if self.step >= self.world.steps:
            self._leave(ExitCode.FINISHED)
        else:
            self.busy = False

    def obey(self, command):
        world = self.world
        match command:
            case _ if self.gone or self.hung:
                pass
            case r.CatalogReply(_, entries):
                self._resume(entries)
            case m.Restore(term, generation, rank, size, source):
                own = *self.launch, self.rank, self.spawn.world_size
                world.require((term, generation, rank, size) == own, "a worker is told its place")
                self.source = source
                self._join()
            case m.QueryState():
                # A step that is to be reported as a checkpoint is left to that report.
                whole = self.group and self.step and not self.offers and self.has_committed
                self.offered = self.state
                version = StateVersion(*self.launch, self.step) if whole else None
                self.report(m.StateOffered(m.Quiesced("interrupted", version)))
            case m.StageSnapshot(version, part, parts):
                self.state, state = self.offered, self.state
                self.stage(part, parts, durable=False, version=version)
                self.state = state
                world.faults["rescue"] += 1
            case m.ProposeStep():
                self.report(m.StepHeld(command.proposal, self.step))
            case r.BarrierPassed(None):
                self._leave(ExitCode.STOPPED)
            case r.BarrierPassed(step, folder, last):
                world.require(step == self.step, "reports are counted from the checkpoint")
                arrived = [worker.step >= step for worker in self.group.members.values()]
                world.require(all(arrived), "no rank passes a report before all have arrived")
                world.require(bool(folder) == self.offers, "a checkpoint gets a folder")
                if folder:
                    self.uploads.add(folder)
                    upload = self._upload, step, folder, self.state
                    self.agent.later(world.random.random() * world.upload_s, *upload)
                self._leave(ExitCode.STOPPED) if last else self.go_on()

    def _resume(self, entries):
        world = self.world
        for entry in entries:
            good = entry.name in world.checkpoints and entry.folder not in world.damaged
            world.require(good, "only a good checkpoint is resumed")
            self.checkpoint, self.step = entry.name, entry.step
            self.state = world.checkpoints[entry.name][1]
        if self.launch == (world.term, world.leader.generation) and not self.ending:
            world.require(self.step == world.stored_step, "the newest checkpoint is resumed")
        self.report(m.RequestRestore()) if world.kind == "snapshots" else self._join()

    def _join(self):
        world = self.world
        if self.launch not in world.groups:
            world.groups[self.launch] = Launch(world, self.launch, self.spawn.world_size)
            world.on_restore(world.groups[self.launch], self.source)
        self.group, self.busy = world.groups[self.launch], False
        self.group.add(self.rank, self)

    def _upload(self, step, folder, state):
        world = self.world
        if self.gone or self.hung:
            return
        self.uploads.remove(folder)
        if world.now < self.agent.disk_full_until:
            self.report(r.UploadFinished(step, problem="the disk is full"))
            self.fail()
            return
        world.staged[folder][self.rank] = Part(self.group.size, state, None)
        self.report(r.UploadFinished(step, folder, {str(self.rank): FileSum(0, [])}))
        if self.exit_code is not None:
            self._leave(self.exit_code)

    def _leave(self, code):
        """It first waits for its uploads."""
        self.busy, self.exit_code = True, code
        if not self.uploads:
            self.agent.later(self.world.delay(), self.die, ExitStatus(code.value))
