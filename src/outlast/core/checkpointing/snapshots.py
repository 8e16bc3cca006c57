"""Follows each save from the workers' copies to a whole snapshot, and on to a checkpoint.

A save is in parts, one for each worker. Once every part is in an agent's memory, the save needs no
worker any more.
"""

import itertools
from dataclasses import dataclass, field

from outlast.core.actions import Commit, CommitFinished, Delete, Discard, Stage, StagingReady
from outlast.core.checkpointing import retention
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.checkpointing.divergence import DivergenceDetector, merge
from outlast.core.context import Context
from outlast.core.membership.nodes import Node, Worker
from outlast.core.telemetry.metrics import StepMetrics
from outlast.protocol.entries import CatalogEntry, checkpoint_name
from outlast.protocol.messages import (
    Digests,
    DropSnapshot,
    HeldSnapshot,
    KeepSnapshot,
    PinSnapshot,
    Purpose,
    SaveFinished,
    SnapshotStaged,
    SnapshotWritten,
    StageSnapshot,
    StateRevised,
    UnpinSnapshot,
    WriteSnapshot,
)
from outlast.protocol.records import CheckpointCommitted, CheckpointFailed
from outlast.protocol.values import FileSum, StateVersion

REMIND_AFTER_S = 1.0


@dataclass(eq=False)
class Save:
    stamp: StateVersion
    total: int
    began_at: float
    durable: bool = False
    finite: bool = True
    schemas: set[int] = field(default_factory=set)
    digests: Digests = field(default_factory=dict)
    differing: set[str] = field(default_factory=set)  # Fields that every part must have its own of.
    layouts: set[frozenset[str]] = field(default_factory=set)  # Those that each part did have.
    holds_workers: bool = False  # Some stay at this step until they are answered.
    cost_s: float = 0
    awaited: dict[Worker, int] = field(default_factory=dict)  # Their parts.
    asked: bool = False
    holders: dict[int, Node] = field(default_factory=dict)  # By part.
    workers: list[Worker] = field(default_factory=list)
    metrics: StepMetrics = field(default_factory=StepMetrics)
    folder: str | None = None
    writers: set[Node] = field(default_factory=set)
    files: dict[str, FileSum] = field(default_factory=dict)
    entry: CatalogEntry | None = None

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self.holders.values()))


class Saves:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        self._context = context
        self.catalog = catalog
        self.snapshot: Save | None = None  # The newest whole one.
        self.capturing: dict[StateVersion, Save] = {}
        self.writing: dict[StateVersion, Save] = {}
        self.problem: str | None = None  # Why the latest checkpoint failed, if it did.
        self.owed = False  # A checkpoint was lost to a broken group.
        self.wanted: Purpose | None = None  # A save to make again, at the next step.
        self.comparison = DivergenceDetector(context)
        self._revised: StateVersion | None = None
        self._copies = itertools.count(1)
        self._members: list[Worker] = []
        self._inherited: dict[StateVersion, Save] = {}
        self._abandoned: dict[StateVersion, str] = {}

    def begin(self, members: list[Worker]) -> None:
        """A generation starts: its members save on their own initiative."""
        self._members, self.wanted = members, None
        self.comparison.begin()
        self._inherited.clear()
        self._abandoned.clear()

    def capture(
        self,
        stamp: StateVersion,
        holders: list[Worker],
        *,
        durable: bool,
        undivided: bool = False,
        revision: bool = False,
    ) -> None:
        """Saves the state of workers that are parked, or otherwise stand at that step."""
        copy = self._context.term << 32 | next(self._copies)
        save = self._open(StateVersion(stamp.term, stamp.generation, stamp.step, copy), holders)
        save.durable = durable
        self._ask(save, undivided=undivided, revision=revision)

    def on_revised(self, worker: Worker, revised: StateRevised) -> None:
        stamp = revised.stamp
        if not revised.waits:
            self.wanted = "checkpoint"
        elif stamp == self._revised:
            pass  # Another rank was first. This one is answered when it delivers its part.
        elif worker in self._members:
            self._revised = stamp
            self.capture(stamp, self._members, durable=True, revision=True)
        else:
            self._context.tell(worker, SaveFinished(stamp, "the group broke up"))

    def write_snapshot(self) -> None:
        assert self.snapshot is not None
        self._write(self.snapshot)

    def _write(self, save: Save) -> None:
        save.durable, save.folder, save.files, save.entry = True, None, {}, None
        self.writing[save.stamp] = save
        for node in save.nodes:
            self._context.send(node, PinSnapshot(save.stamp))
        self._context.actions.append(Stage(save.stamp, checkpoint_name(save.stamp.step)))

    def advance(self) -> None:
        """Asks for the missing parts when only some ranks passed ``checkpoint=True``."""
        save = next((s for s in self.capturing.values() if s.durable and not s.asked), None)
        if save is not None and self._context.reached("remind", save.began_at + REMIND_AFTER_S):
            self._ask(save)

    def on_captured(self, worker: Worker, part: SnapshotStaged) -> None:
        context = self._context
        save = self.capturing.get(part.stamp)
        current = part.stamp == StateVersion(context.term, context.generation, part.stamp.step)
        if save is None and current and self._members and part.stamp not in self._abandoned:
            save = self._open(part.stamp, self._members)
        if save is None:
            if self.snapshot is None or self.snapshot.stamp != part.stamp:
                context.send(worker.node, DropSnapshot(part.stamp))
                self.owed |= part.durable and not self._members
                problem = self._abandoned.get(part.stamp, "the group broke up")
                context.tell(worker, SaveFinished(part.stamp, problem))
            return
        if save.awaited.pop(worker, None) is None:
            return
        save.workers.append(worker)
        save.holders[part.part] = worker.node
        save.durable |= part.durable
        save.finite &= part.finite
        save.schemas.add(part.schema)
        save.cost_s = max(save.cost_s, part.cost_s)
        save.metrics.add(part.recorded, part.metrics)
        save.differing |= merge(save.digests, part.digests).union(part.differing)
        save.layouts.add(frozenset(part.differing))
        save.holds_workers |= part.awaited
        if part.problem is not None:
            self._abandon(save, part.problem)
        elif save.awaited:
            return
        elif save.layouts != {frozenset(save.differing)}:
            self._capture_again(save)
        elif len(save.schemas) > 1:
            self._abandon(save, "the ranks' modules or optimizers differ; see outlast.PerRank")
        else:
            self._complete(save)

    def _complete(self, save: Save) -> None:
        context, older = self._context, self.snapshot
        del self.capturing[save.stamp]
        if save.durable:
            self._write(save)
        # Parked workers pass their state on through a snapshot, whatever is in it.
        wanted = context.settings.resume_nonfinite or (save.stamp.copy and not save.durable)
        if older and older.finite and not (save.finite or wanted):
            for node in save.nodes:  # The finite one stays. A write that is due keeps this one too.
                context.send(node, DropSnapshot(save.stamp))
            return
        self.snapshot = save
        for node in context.membership.nodes.values():
            context.send(node, KeepSnapshot(save.stamp))

    def _capture_again(self, save: Save) -> None:
        """The ranks have shared out fields that differ among them, so the parts make no whole."""
        self.comparison.announce(save.stamp, save.differing)
        del self.capturing[save.stamp]
        for node in save.nodes:
            self._context.send(node, DropSnapshot(save.stamp))
        present = all(worker.id in self._context.membership.workers for worker in save.workers)
        if save.holds_workers and present:
            holders = sorted(save.workers, key=lambda worker: worker.rank)
            self.capture(save.stamp.state, holders, durable=save.durable)
        elif self._members:
            self.wanted = "checkpoint" if save.durable else self.wanted or "snapshot"
        else:
            self.owed |= save.durable
            self._announce(save, "the group broke up")

    def on_departure(self, worker: Worker) -> None:
        """A worker parked or died. Parts that it has not delivered by now will never come."""
        self._members = []
        for save in [save for save in self.capturing.values() if worker in save.awaited]:
            self.owed |= save.durable
            self._abandon(save, f"rank {worker.rank} left before it had copied its part")

    def on_node_gone(self, node: Node) -> None:
        for save in [*self.capturing.values(), *self.writing.values()]:
            needed = save.writers if save.folder is not None else save.holders.values()
            if node in needed:
                self._abandon(save, f"{node.host} left before it had written its part")
        if self.snapshot is not None and node in self.snapshot.holders.values():
            self.snapshot = None

    def inherit(self, node: Node, held: list[HeldSnapshot]) -> None:
        """Pieces an earlier coordinator's snapshot together from what the nodes still hold."""
        for item in held:
            save = self._inherited.setdefault(
                item.stamp, Save(item.stamp, item.total, self._context.now)
            )
            save.holders.update(dict.fromkeys(item.parts, node))
            save.finite &= item.finite
            if (
                len(save.holders) == save.total
                and (self.snapshot is None or self.snapshot.stamp < save.stamp)
                and all(self._context.membership.nodes.get(n.id) is n for n in save.nodes)
            ):
                self.snapshot = save

    def on_staged(self, staged: StagingReady) -> None:
        save = self.writing.get(staged.stamp)
        if save is None:
            if staged.problem is None:
                self._context.actions.append(Discard(staged.folder))
        elif staged.problem is not None:
            self._abandon(save, staged.problem)
        elif save.folder is None:
            save.folder = staged.folder
            save.writers = set(save.nodes)
            for node in save.nodes:
                self._context.send(node, WriteSnapshot(save.stamp, staged.folder))

    def on_written(self, node: Node, written: SnapshotWritten) -> None:
        save = self.writing.get(written.stamp)
        if save is None or save.folder != written.folder:
            self._context.actions.append(Discard(written.folder))  # It was abandoned meanwhile.
            return
        if node not in save.writers:
            return
        if written.problem is not None:
            self._abandon(save, f"{written.problem} (on {node.host})")
            return
        save.writers.remove(node)
        save.files.update(written.files)
        if not save.writers:
            name = checkpoint_name(save.stamp.step)
            # A folder outside checkpoints/ is renamed into it at the commit.
            folder = (
                save.folder if save.folder.startswith("checkpoints/") else f"checkpoints/{name}"
            )
            attempt = f"{self._context.term}.{save.stamp}"
            validates = self._context.settings.validation is not None
            save.entry = CatalogEntry(
                name,
                save.stamp.step,
                attempt,
                folder,
                save.metrics.result(),
                save.finite,
                status="pending_validation" if validates else "committed",
            )
            commit = Commit(save.stamp, save.folder, save.entry, save.files, self.catalog.rejected)
            self._context.actions.append(commit)

    def on_committed(self, committed: CommitFinished) -> None:
        context = self._context
        save = self.writing[committed.stamp]
        entry = save.entry
        assert entry is not None
        if committed.problem is not None:
            save.folder = None  # The commit may have happened after all: the next start decides.
            self._abandon(save, committed.problem)
            return
        del self.writing[save.stamp]
        self.problem = None
        if replaced := self.catalog.add(entry):
            context.actions.append(Delete(replaced))
        size = sum(file.size for file in save.files.values())
        seconds = round(context.now - save.began_at, 4)
        context.log(
            CheckpointCommitted(
                entry.name, entry.step, size, seconds, entry.finite, entry.metrics, entry.status
            )
        )
        retention.prune(context, self.catalog)
        self._announce(save, None)

    def _open(self, stamp: StateVersion, workers: list[Worker]) -> Save:
        save = self.capturing[stamp] = Save(stamp, len(workers), self._context.now)
        save.awaited = {worker: part for part, worker in enumerate(workers)}
        return save

    def _ask(self, save: Save, *, undivided: bool = False, revision: bool = False) -> None:
        save.asked = True
        for worker, part in save.awaited.items():
            order = StageSnapshot(save.stamp, part, save.total, save.durable, undivided, revision)
            self._context.tell(worker, order)

    def _abandon(self, save: Save, problem: str) -> None:
        context = self._context
        if self.capturing.pop(save.stamp, None):
            self._abandoned[save.stamp] = problem
            if len(self._abandoned) > 64:
                del self._abandoned[next(iter(self._abandoned))]
            for node in save.nodes:
                context.send(node, DropSnapshot(save.stamp))
        if self.writing.pop(save.stamp, None):
            for node in save.nodes:
                context.send(node, UnpinSnapshot(save.stamp))
            if save.folder is not None:
                context.actions.append(Discard(save.folder))
        if save.durable:
            self.problem = problem
            context.log(CheckpointFailed(save.stamp.step, problem))
            self._announce(save, problem)

    def _announce(self, save: Save, problem: str | None) -> None:
        for worker in save.workers:
            if worker.id in self._context.membership.workers:
                self._context.tell(worker, SaveFinished(save.stamp, problem))
        save.workers = []
