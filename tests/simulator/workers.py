"""Simulated workers. A state is a number that depends on all the steps that led to it."""

from outlast.protocol import messages as m
from outlast.protocol.values import ExceptionInfo, ExitCode, ExitStatus, StateVersion

STEP_S = 0.25
HALF_APPLIED = -1


class Group:
    """The collectives of one generation: they happen only when all its ranks take part."""

    def __init__(self, world, form):
        self.world, self.form = world, form
        self.key = form.term, form.generation
        self.members = {}
        self.synced = False
        self.parks_at = None
        world.after(world.delay(), self._tick)

    def _tick(self):
        world, members = self.world, list(self.members.values())
        present = [w for w in members if w.group is self and not w.gone and w.agent.alive]
        if not present:
            return
        alone = len({worker.agent for worker in members}) == 1
        able = [
            worker
            for worker in present
            if not (worker.hung or worker.dirty or worker.waiting)
            and (worker.agent.reachable or (alone and world.now >= worker.agent.paused_until))
        ]
        if len(able) == self.form.world_size:
            (self._step if self.synced else self._sync)(able)
        else:
            for worker in present:
                worker.agent.act(worker.pulse)
        world.after(STEP_S if len(able) == self.form.world_size else 2 * STEP_S, self._tick)

    def _sync(self, members):
        world, source = self.world, self.form.source
        match source:
            case m.FromPeers():
                holders = [self.members[rank] for rank in source.holders]
                states = {holder.state for holder in holders}
                world.require(source.initial or not world.sharded, "no peer has another's shard")
            case m.FromMemory():
                held = [
                    self.members[rank].agent.parts.get(source.stamp, {}) for rank in source.servers
                ]
                world.require(
                    all(part in parts for part, parts in enumerate(held)), "a snapshot is whole"
                )
                states = {parts[part][1] for part, parts in enumerate(held)}
            case m.FromStorage():
                world.require(
                    source.checkpoint in world.checkpoints, "only what is committed is resumed"
                )
                states = {world.checkpoints[source.checkpoint][1]}
        state = states.pop()
        world.require(
            not states and world.history.get(state) == self.form.step, "the state is whole"
        )
        newest = max(
            (w.stamp for w in members if w.stamp and w.state != HALF_APPLIED), default=None
        )
        if newest is not None and not world.sharded and newest[:2] == world.newest_group:
            world.require(self.form.step >= newest[2], "a failure costs one step")
        stored = max((entry.step for entry, _ in world.checkpoints.values()), default=0)
        world.require(
            self.form.step >= stored or not getattr(source, "initial", False), "no silent restart"
        )
        self.synced = True
        for worker in members:
            worker.enter(state, self.form.step)

    def _step(self, members):
        world = self.world
        world.require(self.key >= world.newest_group, "at most one group trains")
        world.newest_group = self.key
        world.require(len({(w.state, w.step) for w in members}) == 1, "all ranks have one state")
        state = hash((members[0].state, len(members), self.key)) & 0xFFFFFFFFFFFF
        world.history[state] = members[0].step + 1
        for worker in members:
            worker.dirty, worker.state = True, HALF_APPLIED
            worker.agent.later(world.random.random() * STEP_S / 2, worker.commit, self, state)


class Worker:
    def __init__(self, agent, spawn):
        self.agent, self.world = agent, agent.world
        self.id, self.local_rank, self.rank = spawn.worker, spawn.local_rank, spawn.rank
        self.gone = self.ending = self.hung = self.dirty = self.holding = False
        self.state, self.step, self.stamp = 0, 0, None
        self.group = self.form = self.parked = self.waiting = self.captured = None
        self.plans, self.ranks = {}, 0
        agent.later(0.05 + self.world.random.random() * 0.3, self._park, "start")

    def survivor(self):
        return m.Survivor(self.id, self.local_rank, self.rank, self.group is not None, self.parked)

    def report(self, report):
        if not self.gone and not self.hung:
            self.agent.report(m.FromWorker(self.id, report))

    def pulse(self):
        self.report(m.Heartbeat(self.step, waiting=True))

    def die(self, death=None):
        if not self.gone:
            self.gone = True
            self.agent.act(self._exit, death or ExitStatus(signal="SIGKILL", step=self.step))

    def _exit(self, death):
        del self.agent.workers[self.id]
        self.agent.report(m.Exited(self.id, death))

    def fail(self):
        if self.group is not None:
            self.agent.act(self._park, "raised", self.group)

    def enter(self, state, step):
        form = self.form
        self.state, self.step, self.stamp = state, step, (form.term, form.generation, step)
        self.ranks = form.world_size
        if form.snapshot_first:
            self._capture(form.rank, form.world_size, durable=False)
        if step >= self.world.steps:
            self._park("returned")

    def commit(self, group, state):
        if self.group is not group or self.gone or self.hung:
            return
        if self.holding:
            self.waiting = state
            return
        form = self.form
        self.dirty, self.waiting, self.state, self.step = False, None, state, self.step + 1
        self.stamp = form.term, form.generation, self.step
        self.report(
            m.Stepped(form.generation, self.step)
            if self.step == form.step + 1
            else m.Heartbeat(self.step)
        )
        plans = self.plans.pop(self.step, [])
        if "checkpoint" in plans or (
            form.checkpoint_steps and self.step % form.checkpoint_steps == 0
        ):
            self._capture(form.rank, form.world_size, durable=True)
        elif "snapshot" in plans or (form.snapshot_steps and self.step % form.snapshot_steps == 0):
            self._capture(form.rank, form.world_size, durable=False)
        if self.step >= self.world.steps:
            self._park("returned")
        elif "park" in plans:
            self.world.require(group.parks_at in (None, self.step), "all ranks agree on a step")
            group.parks_at = self.step
            self._park("planned")

    def obey(self, order):
        world = self.world
        match order:
            case m.InitGroup():
                world.require(self.parked is not None, "only a parked worker is formed")
                key = order.term, order.generation
                self.group = world.groups.get(key) or world.groups.setdefault(
                    key, Group(world, order)
                )
                world.require(order.rank not in self.group.members, "a rank is given once")
                self.group.members[order.rank] = self
                self.form, self.rank, self.parked, self.plans = order, order.rank, None, {}
                self.holding, self.step = False, order.step
            case _ if self.gone or (self.hung and not isinstance(order, m.Release)):
                pass
            case m.Interrupt() if self.group is not None:
                self.agent.later(world.delay(), self._park, "interrupted", self.group)
            case m.ProposeStep():
                self.holding = True
                self.report(m.StepHeld(order.proposal, self.step))
            case m.DecideStep():
                self.holding = False
                if order.step is not None:
                    world.require(
                        order.step > self.step or not self.group, "no rank passed the step"
                    )
                    self.plans.setdefault(order.step, []).extend(order.purposes)
                if self.waiting is not None:
                    self.commit(self.group, self.waiting)
            case m.StageSnapshot() if self.captured != order.stamp:
                if self.stamp and StateVersion(*self.stamp) == order.stamp.state and not self.dirty:
                    self._capture(order.part, order.parts, durable=order.durable, stamp=order.stamp)
                else:
                    world.require(not order.stamp.copy, "a capture is asked of a holder")
                    self.report(
                        m.SnapshotStaged(order.stamp, order.part, order.durable, "it had gone on")
                    )
            case m.Release():
                self.ending = True
                code = 0 if order.code == ExitCode.FINISHED else order.code
                self.agent.later(world.delay(), self.die, ExitStatus(code))

    def _capture(self, part, parts, *, durable, stamp=None):
        stamp = self.captured = stamp or StateVersion(*self.stamp)
        if self.agent.link is not None and not self.hung:
            self.agent.parts.setdefault(stamp, {})[part] = parts, self.state
            self.report(m.SnapshotStaged(stamp, part, durable))

    def _park(self, cause, group=None):
        if self.gone or self.hung or (group is not None and group is not self.group):
            return
        whole = self.stamp is not None and self.state != HALF_APPLIED
        self.group, self.dirty, self.waiting = None, False, None
        if not whole and self.stamp is not None:
            self.stamp = None
        self.parked = m.Quiesced(
            cause,
            StateVersion(*self.stamp) if whole else None,
            pristine=self.state == 0,
            ranks=self.ranks,
            divided=self.world.sharded and self.ranks > 0,
            error=ExceptionInfo("RuntimeError") if cause == "raised" else None,
        )
        self.report(self.parked)
