"""The workers of an ``@elastic`` job."""

from msgspec.structs import replace

from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.values import ExceptionInfo, ExitCode, ExitStatus, StateVersion
from simulator.workers import STEP_S, Group, Worker

HALF_UPDATED = -1


class Generation(Group):
    def __init__(self, world, init):
        super().__init__(world, (init.term, init.generation), init.world_size)
        self.init, self.quiesces_at = init, None
        world.on_restore(self, init.source)

    def restore(self, members):
        world, source, step = self.world, self.init.source, self.init.step
        match source:
            case m.FromPeers():
                states = {self.members[rank].state for rank in source.holders}
                if world.ranks_differ:
                    self._check_own_values(source)
            case m.FromMemory():
                states = self.state_in_memory(source)
            case m.FromStorage():
                committed = source.checkpoint in world.checkpoints
                world.require(committed, "only what is committed is resumed")
                states = {world.checkpoints[source.checkpoint][1]}
        state = states.pop()
        world.require(not states and world.history.get(state) == step, "the state is whole")
        world.verdicts.require_standing(state, "restored")
        holders = (w for w in members if w.holds_state and world.verdicts.stands(w.state))
        newest = max((worker.version for worker in holders), default=None)
        if newest and not world.ranks_differ:
            latest = (newest.term, newest.generation) == world.newest_group
            world.require(not latest or step >= newest.step, "a failure costs one step")
        starts_over = isinstance(source, m.FromPeers) and source.initial
        world.require(not (starts_over and world.stored_step), "no silent restart")
        for worker in members:
            worker.enter(state)

    def _check_own_values(self, source):
        world, first = self.world, self.members[source.holders[0]]
        if source.initial:
            anew = all(worker.state == 0 for worker in self.members.values())
            world.require(anew, "no rank begins anew beside another's later values")
            return
        world.require(world.kind not in ("sharded", "replicas"), "no peer has another's shard")
        former = [self.members[rank] for rank in range(min(first.ranks, self.size))]
        kept = all(worker.holds_state and worker.version == first.version for worker in former)
        world.require(kept, "no peer has another rank's own values")


class ElasticWorker(Worker):
    generation_class = Generation

    def __init__(self, agent, spawn):
        super().__init__(agent, spawn)
        self.busy = self.stuck = self.holding = False
        self.version = self.init = self.quiesced = self.held_back = None
        self.plans, self.ranks = {}, 0

    @property
    def holds_state(self):
        return self.version is not None and self.state != HALF_UPDATED

    @property
    def can_hang(self):
        """Nothing watches a worker before the first of its job has reached the function."""
        return self.world.leader.has_group and (self.group or self.world.kind != "own group")

    def survivor(self):
        member = self.group is not None
        return am.Survivor(self.id, self.local_rank, self.rank, member, self.quiesced)

    def wait_for_peers(self, broken):
        generation = self.init.generation if self.init else -1
        self.report(m.Heartbeat(self.step, waiting=not self.is_slow, generation=generation))

    def start(self):
        world = self.world
        if world.kind == "own group" and not self.gone:
            # It waits in init_process_group, and for ever if it was started into a running job.
            arrived = set() if self.spawn.elastic else world.launches[self.launch]
            arrived.add(self.rank)
            if len(arrived) < self.spawn.world_size:
                self.wait_for_peers(broken=False)
                self.agent.later(STEP_S, self.start)
                return
        self._quiesce("start")

    def fail(self):
        if self.group is not None:
            self.agent.act(self._quiesce, "raised", self.group)

    def on_coordinator_lost(self):
        if self.agent.elastic:
            self.obey(m.Interrupt())
        else:
            self.agent.stop_worker(self, "SIGTERM", 0)

    def enter(self, state):
        init = self.init
        self.state, self.ranks = state, init.world_size
        self.version = StateVersion(init.term, init.generation, init.step)
        if init.snapshot_first:
            self.stage(init.rank, init.world_size, durable=False)
        if self.step >= self.world.steps:
            self._quiesce("returned")

    @property
    def shard_number(self):
        return self.rank if self.world.ranks_differ else 0

    def has_all_it_must_save(self, command):
        return command.parts == self.ranks or not self.world.ranks_differ

    def begin_update(self, group, state):
        self.state = HALF_UPDATED
        super().begin_update(group, state)

    def commit(self, group, state):
        if self.group is not group or self.gone or self.hung or self.stuck:
            return
        if self.holding:
            self.held_back = state
            return
        init, step = self.init, self.step + 1
        self.busy, self.held_back, self.state, self.step = False, None, state, step
        self.version = StateVersion(*group.key, step)
        if step == init.step + 1:
            self.report(m.ShardHeld(self.shard_number))
            self.report(m.Stepped(init.generation, step))
        timed = [(step, STEP_S)] if init.rank == 0 else []
        self.report(m.Heartbeat(step, generation=init.generation, timed=timed))
        plans = self.plans.pop(step, [])
        cadence = self.cadence = self.cadences.pop(step, self.cadence)
        if "checkpoint" in plans or (init.checkpoint_steps and step % init.checkpoint_steps == 0):
            self.stage(init.rank, init.world_size, durable=True)
        elif "snapshot" in plans or (cadence and (step - cadence.after) % cadence.steps == 0):
            self.stage(init.rank, init.world_size, durable=False)
        if step >= self.world.steps:
            self._quiesce("returned")
        elif "quiesce" in plans:
            self.world.require(group.quiesces_at in (None, step), "all ranks agree on a step")
            group.quiesces_at = step
            self._quiesce("planned")

    def obey(self, command):
        world = self.world
        match command:
            case m.InitGroup():
                self._join(command)
            case _ if self.gone or (self.hung and not isinstance(command, m.Release)):
                pass
            case m.Interrupt() if self.group is not None:
                if world.random.random() < (0.5 if world.kind == "own group" else 0.1):
                    self.busy = self.stuck = True  # Nothing frees it from its collective.
                    self.agent.later(0.5, self._quiesce, "interrupted", self.group)
                else:
                    self.agent.later(world.delay(), self._quiesce, "interrupted", self.group)
            case m.ProposeStep():
                self.holding = True
                self.report(m.StepHeld(command.proposal, self.step))
            case m.DecideStep(_, step, purposes, cadence):
                self.holding = False
                if step is not None:
                    world.require(step > self.step or not self.group, "no rank passed the step")
                    self.plans.setdefault(step, []).extend(purposes)
                    self.cadences |= {step: cadence} if cadence else {}
                if self.held_back is not None:
                    self.commit(self.group, self.held_back)
            case m.QueryState():
                self.report(m.StateOffered(self._describe("planned")))
            case m.StageSnapshot(version, part, parts, durable) if self.staged != version:
                if self.holds_state and self.version == version.state:
                    everyone = self.has_all_it_must_save(command)
                    world.require(everyone, "a save has a part from each rank that differs")
                    self.stage(part, parts, durable=durable, version=version)
                else:
                    asked_blindly = version.copy and self.group is None
                    world.require(not asked_blindly, "only a holder is asked for its state")
                    self.report(m.SnapshotStaged(version, part, durable, "it had gone on"))
            case m.Release(code):
                self.ending = True
                self.agent.later(world.delay(), self.die, ExitStatus(ExitCode(code).value))

    def _join(self, init):
        world, key = self.world, (init.term, init.generation)
        world.require(self.quiesced is not None, "only a quiesced worker joins a group")
        world.require(not self.quiesced.stuck, "a stuck worker joins no group")
        if key not in world.groups:
            world.groups[key] = self.generation_class(world, init)
        self.group = world.groups[key]
        self.group.add(init.rank, self)
        if world.kind == "own group":
            same = (init.rank, init.world_size) == (self.spawn.rank, self.spawn.world_size)
            same &= all(worker.launch == self.launch for worker in self.group.members.values())
            world.require(same, "a script's own group keeps its members")
        self.init, self.rank, self.quiesced, self.plans = init, init.rank, None, {}
        self.holding, self.step = False, init.step
        self.cadence, self.cadences = init.snapshot_steps and m.StepCadence(init.snapshot_steps), {}

    def _describe(self, cause):
        kind, entered = self.world.kind, self.ranks > 0
        return m.Quiesced(
            cause,
            self.version if self.holds_state else None,
            pristine=not entered,
            ranks=self.ranks,
            divided=kind == "sharded" and entered,
            per_rank=kind == "per rank" and entered,
            own_group=kind == "own group",
            error=ExceptionInfo("RuntimeError") if cause == "raised" else None,
        )

    def _quiesce(self, cause, group=None):
        if self.gone or self.hung or (group is not None and group is not self.group):
            return
        if self.waits_for_buffer:
            self.agent.later(0.01, self._quiesce, cause, group or self.group)
            return
        self.group, self.busy, self.held_back = None, False, None
        self.quiesced, self.agent.elastic = replace(self._describe(cause), stuck=self.stuck), True
        self.report(self.quiesced)
