"""What all simulated workers share.

A training state is a number that depends on all the steps that led to it.
"""

from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.values import ExitStatus, StateVersion
from simulator.memory import Part

STEP_S = 0.25


class Group:
    """A process group. Its collectives happen only when all its ranks take part."""

    def __init__(self, world, key, size):
        self.world, self.key, self.size = world, key, size  # The key is a term and a generation.
        self.members = {}  # By rank.
        self.restored, self.formed_at = False, world.now
        world.after(world.delay(), self._tick)

    def add(self, rank, worker):
        self.world.require(rank not in self.members, "a rank is given once")
        self.members[rank] = worker

    def _tick(self):
        world, members = self.world, list(self.members.values())
        present = [w for w in members if w.group is self and not w.gone and w.agent.alive]
        if not present:
            return
        one_node = len({worker.agent for worker in members}) == 1
        able = [
            worker
            for worker in present
            if not (worker.hung or worker.is_slow or worker.busy or worker.waits_for_buffer)
            and (worker.agent.reachable or (one_node and world.now >= worker.agent.paused_until))
        ]
        if len(able) < self.size:
            broken = any(worker.gone for worker in members)
            for worker in present:
                worker.agent.act(worker.wait_for_peers, broken)
        elif self.restored:
            self._step(able)
        else:
            self.restored = True
            self.restore(able)
            world.on_restored(self, able[0].step)
        world.after(STEP_S if len(able) == self.size else 2 * STEP_S, self._tick)

    def _step(self, members):
        world = self.world
        world.require(self.key >= world.newest_group, "at most one group trains")
        world.newest_group = self.key
        world.require(len({(w.state, w.step) for w in members}) == 1, "all ranks have one state")
        step = members[0].step + 1
        redone = step <= world.furthest_step
        world.require(not (redone and world.is_planned), "a planned change costs no step")
        state = hash((members[0].state, len(members), self.key)) & 0xFFFFFFFFFFFF
        world.history[state], world.furthest_step = step, max(world.furthest_step, step)
        for worker in members:
            worker.begin_update(self, state)
        return state

    def state_in_memory(self, source):
        """A rank reads a part from its own agent if that holds it, and else from its server."""
        world, version = self.world, source.version
        held = [self.members[rank].agent.memory.parts(version) for rank in source.servers]
        world.require(all(part in parts for part, parts in enumerate(held)), "a snapshot is whole")
        read = {parts[part] for part, parts in enumerate(held)}
        for worker in self.members.values():
            read |= set(worker.agent.memory.parts(version).values())
        one = {(part.of, part.total) for part in read} == {(version, len(held))}
        world.require(one, "no step is put together from two snapshots")
        owners = [self.members[rank].agent.memory.own.get(version, {}) for rank in source.servers]
        world.seen["a copy was restored"] += any(p not in own for p, own in enumerate(owners))
        return {part.state for part in read}


class Worker:
    def __init__(self, agent, spawn):
        self.agent, self.world, self.spawn = agent, agent.world, spawn
        self.id, self.local_rank, self.rank = spawn.worker, spawn.local_rank, spawn.rank
        self.launch = agent.link.leader.term, agent.failover.generation
        self.gone = self.ending = self.hung = False
        self.slow_until = 0.0
        self.state, self.step, self.group, self.staged = 0, 0, None, None
        agent.later(0.05 + self.world.random.random() * 0.3, self.start)

    @property
    def waits_for_buffer(self):
        return any(save[0] is self for save in self.agent.memory.waiting)

    @property
    def is_slow(self):
        """It is at long and healthy work of its own, which its agent can see."""
        return self.world.now < self.slow_until and not self.hung

    def report(self, report):
        if not self.gone and not self.hung:
            self.agent.report(am.FromWorker(self.id, report))

    def begin_update(self, group, state):
        self.busy = True
        self.agent.later(self.world.random.random() * STEP_S / 2, self.commit, group, state)

    def wait_for_peers(self, broken):
        self.report(m.Heartbeat(self.step, waiting=True))

    def die(self, status=None):
        if not self.gone:
            self.gone = True
            self.agent.act(self._exit, status or ExitStatus(signal="SIGKILL", step=self.step))

    def _exit(self, status):
        del self.agent.workers[self.id]
        self.agent.report(am.Exited(self.id, status))

    def stage(self, part, parts, *, durable, version=None):
        version = self.staged = version or StateVersion(*self.group.key, self.step)
        if self.agent.link is not None and not self.hung:
            staged = m.SnapshotStaged(version, part, durable, cost_s=self.world.snapshot_cost_s)
            self.agent.memory.stage(self, staged, Part(parts, self.state, version))
