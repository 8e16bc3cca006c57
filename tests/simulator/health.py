"""Sick machines, and what the core must do about them. A machine is a place."""

import random

from outlast.core import actions as a
from outlast.protocol import agent_messages as am
from outlast.protocol import records
from outlast.protocol.health import CheckResult, QuarantineEntry, Readmission, Strike

AILMENTS = ["sick", "all sick", "lemon", "miscounts"]


class Health:
    """It has a generator of its own, so that a seed's other faults do not depend on it."""

    def __init__(self, world, seed):
        self.world, self._random = world, random.Random(f"health {seed}")
        self.ailment = self._random.choice(AILMENTS) if seed % 2 else None
        self.has_command = self.ailment is not None and self._random.random() < 0.5
        self._place = self._random.randrange(world.settings.max_nodes)
        self._began = False
        self._crashes_left = 6
        self.quarantine, self.strikes = {}, []  # As the journal has them.
        self._unfit = {}  # By leader: the hosts that it knows to be.
        if self.ailment:
            world.after(self._random.choice([0, self._random.random() * 3]), self._begin)

    def join_fields(self, agent):
        """Only an agent's first connection finds its checks under way."""
        if self.ailment is None:
            return {}
        first = not agent.has_served
        if first:
            self.check(agent, ["command"])
        return {"check_limit_s": 5, "awaits_command": first and self.has_command}

    def check(self, agent, checks, call=0):
        link = agent.link
        for check in checks:
            agent.later(self._random.random() * 0.5, self._report, agent, check, call, link)

    def on_spawn(self, worker):
        if self._afflicts(worker.agent, "lemon"):
            worker.agent.later(self._random.random(), self._crash, worker)

    def observe(self, leader, action):
        world, unfit = self.world, self._unfit.setdefault(leader, set())
        match action:
            case a.Log(records.NodeQuarantined(node, _, entry, earlier)):
                unfit.update([node] * entry.unfit)
                sick = self._afflicts(world.agent_named(node), "sick")
                world.require(entry.cause != "command" or sick, "only a sick node fails a check")
                world.seen[f"a quarantine for {entry.cause}"] += not earlier
                world.seen["a quarantine was inherited"] += earlier
            case a.Log(records.NodeReadmitted()):
                unfit.clear()
            case a.Send(node, am.Spawn()):
                world.require(node not in unfit, "an unfit node gets no worker")

    def store(self, change):
        world = self.world
        match change:
            case Strike():
                self.strikes.append((world.now, change))
            case QuarantineEntry():
                self.quarantine[change.id] = change
                if change.unfit or self._random.random() < 0.3:
                    world.after(self._random.random() * 3, self._readmit, change.id)
            case Readmission():
                self.quarantine.pop(change.id, None)

    def _begin(self):
        self._began = True
        for agent in self.world.agents:
            if self._afflicts(agent, "sick", "all sick", "miscounts"):
                self.check(agent, ["product" if self.ailment == "miscounts" else "command"])

    def _afflicts(self, agent, *ailments):
        here = self.ailment == "all sick" or agent.place == self._place
        return self._began and self.ailment in ailments and here

    def _report(self, agent, check, call, link):
        result = CheckResult(check)
        if check == "command" and self._afflicts(agent, "sick", "all sick"):
            result = CheckResult(check, "it is sick")
        elif check == "product" and self._afflicts(agent, "miscounts"):
            result, self._began = CheckResult(check, "it miscounts", wrong_results=True), False
            self.world.note_disruption("miscount")
        agent.report(am.Checked(result, call if link is agent.link else 0))

    def _crash(self, worker):
        if self._crashes_left and not worker.gone:
            self._crashes_left -= 1
            self.world.note_disruption("kill")
            worker.die()

    def _readmit(self, entry_id):
        """The request waits in the run folder until a coordinator has recorded it."""
        leader = self.world.leader
        if entry_id in self.quarantine:
            leader.agent.act(leader.handle, a.ReadmissionAsked(entry_id))
            self.world.after(1, self._readmit, entry_id)
