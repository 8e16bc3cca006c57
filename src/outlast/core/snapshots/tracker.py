"""Follows each snapshot from its first part until it is whole. It serves every kind of job."""

import itertools
from collections.abc import Sequence

from outlast.core.context import Context
from outlast.core.nodes import Node, Worker
from outlast.core.snapshots.copies.copier import Copier
from outlast.core.snapshots.divergence import DivergenceDetector
from outlast.core.snapshots.kept import KeptSnapshots
from outlast.core.snapshots.snapshot import Snapshot, StageParts
from outlast.core.snapshots.writer import SnapshotWriter
from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion

REMIND_AFTER_S = 1.0
_BROKE_UP = "the group broke up"
_REWOUND = "the run has gone back to an earlier step"


class SnapshotTracker:
    def __init__(self, context: Context, writer: SnapshotWriter) -> None:
        self._context = context
        self.writer = writer
        self.kept = KeptSnapshots(context)
        self.copier = Copier(context, self.kept, writer)
        self.staging: dict[StateVersion, Snapshot] = {}  # Those that still lack a part.
        self.checkpoint_owed = False  # A checkpoint was lost to a broken group.
        self.redo: m.Purpose | None = None  # A save to make again, at the next step.
        self.divergence = DivergenceDetector(context)
        self.members: list[Worker] = []  # Empty once one of them has left.
        self._revised: StateVersion | None = None
        self._copies = itertools.count(1)
        self._abandoned: dict[StateVersion, str] = {}
        self._reminder = context.deadline()

    @property
    def latest(self) -> Snapshot | None:
        """The newest whole one."""
        return self.kept.latest

    def begin(self, members: list[Worker]) -> None:
        """From now on these workers may stage snapshots unasked, each the part of its rank."""
        self.members, self.redo = members, None
        self.divergence.begin()
        self.copier.on_group_broken()
        self.kept.release_leftovers()
        self._abandoned.clear()

    def request(
        self,
        version: StateVersion,
        holders: list[Worker],
        *,
        durable: bool,
        undivided: bool = False,
        revision: bool = False,
        absent: Sequence[int] = (),
    ) -> None:
        """Has workers that are quiesced, or otherwise stand at that step, stage their state."""
        copy = self._context.term << 32 | next(self._copies)
        version = StateVersion(version.term, version.generation, version.step, copy)
        snapshot = self._open(version, holders)
        snapshot.durable, snapshot.absent = durable, list(absent)
        self._ask(snapshot, undivided=undivided, revision=revision)

    def advance(self) -> None:
        """Asks for the missing parts when only some ranks passed ``checkpoint=True``."""
        snapshot = next((s for s in self.staging.values() if s.durable and not s.asked), None)
        if snapshot is not None and self._reminder.reached(snapshot.began_at + REMIND_AFTER_S):
            self._ask(snapshot)

    def advance_copies(self) -> None:
        """Follows each event, under any supervisor and between two launches."""
        if self.members:  # The group has its state, so no node's return is waited for.
            self.kept.release_leftovers()
        self.copier.advance(self.members)

    def on_room_needed(self, node: Node, needed: am.RoomNeeded) -> None:
        """No save waits for copies. One that will not be kept in any case is refused."""
        if needed.version in self.staging or self._is_unasked(needed.version):
            written = self.latest is not None and self.latest.version in self.writer.writes
            self.kept.make_room(node, needed.kept, latest_stays=written)
        else:
            self._context.send(node, am.DropSnapshot(needed.version))

    def on_message(self, worker: Worker, message: m.WorkerMessage) -> None:
        if self.copier.regrouping and self.members and self._shows_a_step(message):
            self.copier.regrouping = False
        match message:
            case m.Heartbeat() | m.DigestsReported():
                for version, digests in message.digests:
                    self.divergence.add(worker.id, version, digests)
            case m.SnapshotStaged():
                self._on_part(worker, message)
            case m.StateRevised():
                self._on_revised(worker, message)

    def on_departure(self, worker: Worker) -> None:
        """A worker quiesced or died. Parts that it has not delivered by now will never come."""
        self.members = []
        self.copier.on_group_broken()
        for snapshot in [s for s in self.staging.values() if worker in s.awaited]:
            self.checkpoint_owed |= snapshot.durable
            self._abandon(snapshot, f"rank {worker.rank} left before it had copied its part")

    def on_node_gone(self, node: Node) -> None:
        for snapshot in [s for s in self.staging.values() if node in s.held]:
            self._abandon(snapshot, f"{node.host} left before it had written its part")
        self.kept.on_node_gone(node)
        self.copier.on_node_gone(node)

    def forget(self) -> None:
        """The training is over, so no later group may be restored from its snapshots."""
        self.kept.forget()

    def inherit(self, node: Node, held: list[am.HeldSnapshot]) -> None:
        """A node brings parts from before a takeover, or from before it was cut off."""
        self.kept.inherit(node, held, only_known=bool(self.members))
        self.kept.release_if(self.writer.checkpoints.catalog.is_abandoned)

    def drop_abandoned(self) -> None:
        """After a rewind, no state that it has given up is restored or written."""
        is_abandoned = self.writer.checkpoints.catalog.is_abandoned
        self.members = []
        self.copier.on_group_broken()
        for snapshot in [each for each in self.staging.values() if is_abandoned(each.version)]:
            self._abandon(snapshot, _REWOUND)
        self.writer.abandon_if(is_abandoned, _REWOUND)
        self.kept.release_if(is_abandoned)

    def _shows_a_step(self, message: m.WorkerMessage) -> bool:
        """Whether it shows that all members have their state, and train."""
        if isinstance(message, m.Heartbeat) and self.latest is not None:
            current = message.generation in (-1, self._context.generation)
            return current and message.step > self.latest.version.step
        return isinstance(message, m.SnapshotStaged) and self._is_unasked(message.version)

    def _is_unasked(self, version: StateVersion) -> bool:
        """Whether the members may stage this version of their own accord."""
        current = version == StateVersion(
            self._context.term, self._context.generation, version.step
        )
        return current and bool(self.members) and version not in self._abandoned

    def _on_revised(self, worker: Worker, revised: m.StateRevised) -> None:
        if not revised.waits:
            self.redo = "checkpoint"
        elif revised.version == self._revised:
            pass  # Another rank was first. This one is answered when it delivers its part.
        elif worker in self.members:
            self._revised = revised.version
            self.request(revised.version, self.members, durable=True, revision=True)
        else:
            self._context.tell(worker, m.SaveFinished(revised.version, _BROKE_UP))

    def _on_part(self, worker: Worker, part: m.SnapshotStaged) -> None:
        context, version = self._context, part.version
        snapshot = self.staging.get(version)
        if snapshot is None and self._is_unasked(version):
            snapshot = self._open(version, self.members)
        if snapshot is None:
            if self.latest is None or self.latest.version != version:
                context.send(worker.node, am.DropSnapshot(version))
                self.checkpoint_owed |= part.durable and not self.members
                problem = self._abandoned.get(version, _BROKE_UP)
                context.tell(worker, m.SaveFinished(version, problem))
            return
        if snapshot.awaited.pop(worker, None) is None:
            return
        snapshot.delivered.append(worker)
        snapshot.add_holder(worker.node, [part.part])
        snapshot.durable |= part.durable
        snapshot.finite &= part.finite
        snapshot.cost_s = max(snapshot.cost_s, part.cost_s)
        snapshot.metrics.add(part.recorded, part.metrics)
        snapshot.stages.setdefault(part.stage, StageParts()).add(part)
        snapshot.blocks_workers |= part.awaited
        if part.problem is not None:
            self._abandon(snapshot, part.problem)
        elif snapshot.awaited:
            return
        elif any(stage.mixes_ranks for stage in snapshot.stages.values()):
            self._stage_again(snapshot)
        elif any(len(stage.schemas) > 1 for stage in snapshot.stages.values()):
            self._abandon(snapshot, "the ranks' modules or optimizers differ; see outlast.PerRank")
        else:
            self._complete(snapshot)

    def _complete(self, snapshot: Snapshot) -> None:
        context, older = self._context, self.latest
        if snapshot.durable:
            self.writer.write(snapshot)
        # Quiesced workers pass their state on through a snapshot, whatever is in it.
        passes_on = snapshot.version.copy and not snapshot.durable
        usable = snapshot.finite or passes_on or context.settings.resume_nonfinite
        if older and older.finite and not usable:
            self._drop(snapshot)  # The finite one stays. A write has pinned this one, if it must.
            return
        self.kept.add(self.staging.pop(snapshot.version))

    def _stage_again(self, snapshot: Snapshot) -> None:
        """Each rank saved its slice of a field that all were thought to have alike.

        The field has turned out to differ, so those slices make up no rank's value.
        """
        mixed = [stage.differing for stage in snapshot.stages.values() if stage.mixes_ranks]
        self.divergence.announce(snapshot.version, set().union(*mixed))
        self._drop(snapshot)
        workers = self._context.membership.workers
        if snapshot.blocks_workers and all(worker.id in workers for worker in snapshot.delivered):
            holders = sorted(snapshot.delivered, key=lambda worker: worker.rank)
            self.request(snapshot.version.state, holders, durable=snapshot.durable)
        elif self.members:
            self.redo = "checkpoint" if snapshot.durable else self.redo or "snapshot"
        else:
            self.checkpoint_owed |= snapshot.durable
            snapshot.notify(self._context, _BROKE_UP)

    def _open(self, version: StateVersion, workers: list[Worker]) -> Snapshot:
        snapshot = self.staging[version] = Snapshot(version, len(workers), self._context.now)
        snapshot.awaited = {worker: part for part, worker in enumerate(workers)}
        return snapshot

    def _ask(self, snapshot: Snapshot, *, undivided: bool = False, revision: bool = False) -> None:
        snapshot.asked = True
        how = snapshot.durable, undivided, revision, snapshot.absent
        for worker, part in snapshot.awaited.items():
            self._context.tell(
                worker, m.StageSnapshot(snapshot.version, part, snapshot.parts, *how)
            )

    def _drop(self, snapshot: Snapshot) -> None:
        del self.staging[snapshot.version]
        for node in snapshot.held:
            self._context.send(node, am.DropSnapshot(snapshot.version))

    def _abandon(self, snapshot: Snapshot, problem: str) -> None:
        self._abandoned[snapshot.version] = problem  # For the parts that are still to arrive.
        if len(self._abandoned) > 64:
            del self._abandoned[next(iter(self._abandoned))]
        self._drop(snapshot)
        if snapshot.durable:
            self.writer.fail(snapshot, problem)
