"""The workers of an ``@elastic`` job whose two shards have replicas, as under HSDP.

Rank r holds shard r % 2, so the job needs an even number of workers. They meet before each update.
"""

from msgspec.structs import replace

from outlast.protocol import messages as m
from outlast.protocol.values import ExceptionInfo, StateVersion
from simulator.elastic import HALF_UPDATED, ElasticWorker, Generation
from simulator.workers import STEP_S

SHARDS = 2
INCOMPLETE = -2  # The result of a step that some rank never got through.


class ReplicasGeneration(Generation):
    def restore(self, members):
        world = self.world
        if self.size % SHARDS:
            world.seen["a size did not fit the mesh"] += 1
            for worker in members:
                worker.agent.act(worker.refuse_size)
            return
        before = world.groups.get(world.newest_group)
        if before is not None and list((+world.faults).items()) in ([("kill", 1)], [("crash", 1)]):
            left = {r % SHARDS for r, w in before.members.items() if w.agent.alive and not w.gone}
            covered = len(left) == SHARDS and world.struck_group is before
            world.seen["replicas stood in"] += covered
            one_step = self.init.step >= world.furthest_step - 1
            world.require(one_step or not covered, "with replicas, a failure costs one step")
        super().restore(members)


class ReplicaWorker(ElasticWorker):
    generation_class = ReplicasGeneration

    def __init__(self, agent, spawn):
        super().__init__(agent, spawn)
        self.in_barrier = None  # The state that its update would give.
        self.asking = self.interrupted = False
        self.shard = None

    def enter(self, state):
        self.shard, self.interrupted = m.Replica(self.rank, self.rank % SHARDS, SHARDS), False
        super().enter(state)

    def begin_update(self, group, state):
        self.busy, self.in_barrier = True, state
        self.agent.later(self.world.random.random() * STEP_S / 2, self._leave_barrier, group)

    def wait_for_peers(self, broken):
        super().wait_for_peers(broken)
        idle = self.group and self.group.restored and not (self.busy or self.hung or self.gone)
        if broken and idle and self.world.random.random() < 0.3:
            self.busy, self.in_barrier = True, INCOMPLETE  # It needed nothing of the dead rank.
            self._ask(self.group)

    def commit(self, group, state):
        super().commit(group, state)
        if self.interrupted and not self.busy:
            self._quiesce("interrupted", group)

    def refuse_size(self):
        if self.group is not None and not (self.gone or self.hung):
            why = ExceptionInfo("the mesh does not fit")
            self.quiesced = replace(self._describe("start"), error=why, unfit_size=self.group.size)
            self.group = None
            self.report(self.quiesced)

    def obey(self, command):
        match command:
            case _ if self.gone or self.hung:
                super().obey(command)
            case m.Interrupt() if self.busy:
                self.interrupted, self.holding = True, False
                if self.held_back is not None:
                    self.commit(self.group, self.held_back)
                elif self.in_barrier is not None and not self.asking:
                    self._ask(self.group)
            case m.DecideUpdate(apply) if self.asking:
                self.world.seen["an update was applied late"] += apply
                state, self.in_barrier, self.asking = self.in_barrier, None, False
                if apply:
                    self.world.require(state != INCOMPLETE, "no rank applies an incomplete step")
                    self._update(self.group, state)
                else:
                    self.busy = False
                    self._quiesce("interrupted", self.group)
            case m.ProposeStep() if self.interrupted:
                self.report(m.StepHeld(command.proposal, self.step))
            case _:
                super().obey(command)

    def has_all_it_must_save(self, command):
        present = set(range(self.ranks)).difference(command.absent)
        return len(present) == command.parts and len({r % SHARDS for r in present}) == SHARDS

    def _leave_barrier(self, group):
        if self.group is not group or self.in_barrier is None or self.asking or self.hung:
            return
        if any(w.gone for w in group.members.values()) and self.world.random.random() < 0.5:
            self._ask(group)
        else:
            state, self.in_barrier = self.in_barrier, None
            self._update(group, state)

    def _update(self, group, state):
        self.state = HALF_UPDATED
        self.agent.later(self.world.random.random() * STEP_S / 4, self.commit, group, state)

    def _ask(self, group):
        """Again and again, since the coordinator may be the one that has failed."""
        if self.group is group and self.in_barrier is not None and not (self.gone or self.hung):
            self.asking = self.interrupted = True
            self.holding = False
            self.report(m.UpdatePending(StateVersion(*group.key, self.step)))
            self.agent.later(STEP_S, self._ask, group)

    def _quiesce(self, cause, group=None):
        if cause != "returned" and self.busy and group is not None and self.group is group:
            self.obey(m.Interrupt())  # It has reached the barrier, or its update, meanwhile.
        else:
            super()._quiesce(cause, group)

    def _describe(self, cause):
        entered = self.shard is not None
        described = super()._describe(cause)
        return replace(described, divided=entered, replica=self.shard, multiple=SHARDS**entered)

    @property
    def shard_number(self):
        return self.shard.shard
