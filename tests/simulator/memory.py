"""A simulated agent's snapshots: two buffers for its workers' parts, and copies of others'."""

from typing import NamedTuple

from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion


class Part(NamedTuple):
    total: int
    state: int
    of: StateVersion  # The snapshot that it was staged for, wherever it has been copied since.


class Memory:
    def __init__(self, agent):
        self.agent, self.world = agent, agent.world
        self.own, self.copies = {}, {}  # By version, then by part.
        self.kept, self.pinned, self.dropped = [], set(), set()
        self.waiting = []  # Saves that have no buffer yet.
        self._asked = {}  # The versions for which it has asked for room, with the time.

    def parts(self, version):
        return self.copies.get(version, {}) | self.own.get(version, {})

    def held(self, parts=None):
        found = {version: (parts or self.parts)(version) for version in self.kept}
        return [
            am.HeldSnapshot(version, list(each), next(iter(each.values())).total)
            for version, each in found.items()
            if each
        ]

    def stage(self, worker, staged, part):
        self.waiting.append((worker, staged, part))
        self._collect()

    def lose_coordinator(self):
        self.pinned.clear()
        self.dropped = (self.own.keys() | self.copies.keys()) - set(self.kept)
        self.waiting.clear()
        self._keep([version for version in self.kept if self.parts(version)])

    def run_short(self):
        self.agent.report(am.MemoryShort("it is short", self.held(lambda v: self.copies.get(v))))

    def obey(self, link, command):
        match command:
            case am.KeepSnapshot(version, fallback):
                kept = [each for each in (fallback, version) if each is not None]
                for other in (self.own.keys() | self.copies.keys()) - set(kept):
                    if other < version or other in self.kept:
                        self.dropped.add(other)
                self._keep(kept)
            case am.ReleaseSnapshot(version) if version in self.kept:
                self.dropped.add(version)
                self._keep([each for each in self.kept if each != version])
            case am.DropSnapshot(version) if version not in self.kept:
                self.dropped.add(version)
                if self._asked.pop(version, None) is not None:
                    for save in [save for save in self.waiting if save[1].version == version]:
                        self._refuse(save, "the group broke up")
            case am.PinSnapshot(version):
                self.pinned.add(version)
            case am.UnpinSnapshot(version):
                self.pinned.discard(version)
            case am.OpenCopyPort():
                self.world.require(len(self.world.agents) > 1, "a lone node opens no port")
                self.agent.report(am.CopyPortOpened(1))
            case am.FetchCopies(wanted):
                if wanted.version not in self.kept:
                    self._keep(sorted([*self.kept, wanted.version]))
                self.world.on_copy(self.world.agent_named(command.source), self.agent)
                seconds = self.world.random.random() * self.world.copy_s
                self.agent.later(seconds, self._fetch, link, command)
            case am.DropCopies(version, parts):
                for part in parts:
                    self.copies.get(version, {}).pop(part, None)
        self._collect()

    def _fetch(self, link, command):
        world, agent, wanted = self.world, self.agent, command.wanted
        if link is not agent.link:
            return
        source, version = world.agent_named(command.source), wanted.version
        offered = source.memory.parts(version) if version in source.memory.kept else {}
        problem, short = None, world.now < agent.short_until
        if not (source.reachable and agent.reachable) or agent.place in world.firewalled:
            problem = "no answer"
        elif version not in self.kept or not offered.keys() >= set(wanted.parts):
            problem = "it no longer holds them"
        elif short or world.damages_a_copy():
            problem = "they need more memory" if short else "a wrong checksum"
        else:
            self.copies.setdefault(version, {}).update({p: offered[p] for p in wanted.parts})
            held = self.copies.keys() - self.pinned
            world.require(len(held) <= 2, "copies never pile up")
            world.note_copied(version)
        short &= problem == "they need more memory"
        agent.report(am.CopiesFetched(version, command.source, wanted.parts, problem, short))

    def _keep(self, kept):
        self.kept = kept
        self._asked.clear()
        self._collect()

    def _collect(self):
        for version in self.dropped - self.pinned:
            self.own.pop(version, None)
            self.copies.pop(version, None)
        self.dropped &= self.pinned
        for save in list(self.waiting):
            worker, staged, part = save
            version, copying = staged.version, len(self.kept) > 1
            optional = not (staged.durable or version.copy)
            if worker.gone:
                self.waiting.remove(save)
            elif version in self.own or (len(self.own) < 2 and not (optional and copying)):
                self.waiting.remove(save)
                self.own.setdefault(version, {})[staged.part] = part
                worker.report(staged)
            elif optional:
                self._refuse(save, "no buffer is free")
            elif copying and version not in self._asked:
                self._asked[version] = self.world.now
                self.world.note_room_needed(latest_stays=self.kept[-1] in self.pinned)
                self.agent.report(am.RoomNeeded(version, self.kept))
                self.agent.later(1, self._check_answered, version, self.world.now)

    def _check_answered(self, version, asked_at):
        healthy = not self.world.faults.keys() & {"crash", "pause", "cut"}
        answered = self._asked.get(version) != asked_at or self.agent.dismissed
        self.world.require(answered or not healthy, "no save waits for a copy")

    def _refuse(self, save, problem):
        self.waiting.remove(save)
        worker, staged, _ = save
        worker.report(m.SnapshotStaged(staged.version, staged.part, staged.durable, problem))
