"""One simulated run: its clock, its run folder, its faults, and the promises that it must keep."""

import collections
import heapq
import itertools
import random

from outlast.protocol.values import Cadence, ExitCode, Settings
from simulator.nodes import Agent

NODE_TIMEOUT_S = 2.0
GIVE_UP_AT_S = 400.0


class Violation(AssertionError):
    pass


class World:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.now = 0.0
        self._queue, self._order = [], itertools.count()
        self.names = itertools.count()
        self.steps = chance.randint(4, 14)
        self.sharded = chance.random() < 0.2
        self.workers_per_node = chance.randint(1, 2)
        max_nodes = chance.randint(1, 4)
        self.settings = Settings(
            min_nodes=chance.randint(1, max_nodes),
            max_nodes=max_nodes,
            min_workers=chance.choice([None, None, 1]),
            max_restarts=1000,
            checkpoint_every=chance.choice([Cadence(steps=3), Cadence(seconds=2)]),
            snapshot_every=chance.choice([None, Cadence(steps=2)]),
            keep=chance.choice([None, 1]),
            hang_timeout_s=8,
            node_timeout_s=NODE_TIMEOUT_S,
            regroup_timeout_s=4,
            last_call_s=1,
            join_timeout_s=60,
            shutdown_timeout_s=20,
        )
        # The run folder.
        self.term = 0
        self.leader = None
        self.handed_over = False
        self.staged = collections.defaultdict(dict)  # By folder, then by part: the state in it.
        self.checkpoints = {}  # By name: the entry and its state.
        self.finished = False
        self.exit_code = None
        # What the promises are checked against.
        self.history = {0: 0}  # Every state that a whole step has produced, and its step.
        self.groups = {}
        self.newest_group = (0, 0)
        self.faults = collections.Counter()
        self.agents = []
        for place in range(max_nodes + (max_nodes > 1 and chance.random() < 0.3)):
            self.after(chance.random() * (place > 0), self.start_agent, place)

    def after(self, delay_s, call, *arguments):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), call, arguments))

    def delay(self):
        """Mostly a few milliseconds, now and then long."""
        return self.random.random() * (0.3 if self.random.random() < 0.03 else 0.004)

    def require(self, kept, promise):
        if not kept:
            raise Violation(promise)

    def start_agent(self, place):
        if self.finished:
            self.exit_code = ExitCode.FINISHED
        elif self.exit_code is None:
            self.agents.append(Agent(self, place))

    def run(self):
        for _ in range(self.random.randint(0, 7)):
            self.after(self.random.random() * 5, self._strike)
        while self._queue and self.exit_code is None:
            self.now, _, call, arguments = heapq.heappop(self._queue)
            call(*arguments)
            self.require(self.now < GIVE_UP_AT_S, "every wait ends")
        self._check_end()

    def _strike(self):
        chance = self.random
        agents = [agent for agent in self.agents if agent.alive]
        if not agents:
            return
        leading = self.leader is not None and self.leader.agent.alive and chance.random() < 0.3
        agent = self.leader.agent if leading else chance.choice(agents)
        workers = list(agent.workers.values())
        kinds = ["crash", "pause", "cut", "drain", "disk full"] * 2 + ["stop"]
        kind = chance.choice(
            kinds + ["kill", "kill", "kill all", "raise", "hang"] * 2 * bool(workers)
        )
        self.faults[kind] += 1
        lasts_s = chance.choice([0.3, 1.0, 3.0, 6.0])
        match kind:
            case "crash":
                agent.crash()
                self.after(lasts_s, self.start_agent, agent.place)
            case "pause":
                agent.pause(lasts_s)
            case "cut":
                agent.cut(lasts_s)
            case "drain" | "stop":
                agent.drain(whole_job=kind == "stop")
            case "disk full":
                agent.disk_full_until = self.now + min(lasts_s, 1)
            case "kill":
                chance.choice(workers).die()
            case "kill all":
                for worker in [w for each in agents for w in each.workers.values()]:
                    worker.die()
            case "raise":
                chance.choice(workers).fail()
            case "hang":
                worker = chance.choice(workers)
                worker.hung = self.leader.has_group and not worker.ending

    def _check_end(self):
        latest = max((entry.step for entry, _ in self.checkpoints.values()), default=0)
        if self.finished:
            self.require(latest == self.steps, "a finished run has its last step saved")
        elif self.exit_code == ExitCode.FAILED:
            reason = self.leader.reason
            unsaved = "the disk is full" in reason or (self.faults["stop"] or self.faults["drain"])
            self.require(unsaved and "checkpoint failed" in reason, "once healed, the run finishes")
        elif self.exit_code == ExitCode.STOPPED:
            self.require(self.faults["stop"] or self.faults["drain"], "a run stops only on request")
            if set(self.faults) <= {"stop", "drain"} and self.faults.total() == 1:
                self.require(latest == max(self.history.values()), "a stop saves")
        else:
            self.require(False, "the run neither finishes nor fails in silence")


def simulate(seed):
    """Returns the faults that struck."""
    world = World(seed)
    try:
        world.run()
    except Exception as error:
        recent = list(world.leader.job.recent)[-12:] if world.leader else []
        events = "".join(f"\n  {event}" for event in recent)
        raise Violation(f"seed {seed}, at {world.now:.3f} s: {error!r}{events}") from error
    world.faults["takeover"] += world.term - 1
    return world.faults
