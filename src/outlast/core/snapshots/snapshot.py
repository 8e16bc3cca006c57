"""One snapshot, as the coordinator knows it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from outlast.core.context import Context
from outlast.core.nodes import Node, Worker
from outlast.core.snapshots.divergence import merge
from outlast.core.telemetry.metrics import StepMetrics
from outlast.protocol.messages import Digests, SaveFinished, SnapshotStaged
from outlast.protocol.values import StateVersion


@dataclass(eq=False)
class StageParts:
    """What shows whether the parts of one stage fit together."""

    schemas: set[int] = field(default_factory=set)
    digests: Digests = field(default_factory=dict)
    differing: set[str] = field(default_factory=set)  # Fields that each rank must save for itself.
    saved_per_rank: set[frozenset[str]] = field(default_factory=set)  # Those that each rank did.

    def add(self, part: SnapshotStaged) -> None:
        self.schemas.add(part.schema)
        self.differing |= merge(self.digests, part.digests).union(part.differing)
        self.saved_per_rank.add(frozenset(part.differing))

    @property
    def mixes_ranks(self) -> bool:
        return self.saved_per_rank != {frozenset(self.differing)}


@dataclass(eq=False)
class Snapshot:
    """It has one part for each worker. Once all are in the agents' memory, it needs no worker."""

    version: StateVersion
    parts: int
    began_at: float
    durable: bool = False  # It is to become a checkpoint.
    finite: bool = True
    cost_s: float = 0  # What it cost the slowest worker.
    copy_s: float = 0  # How long its slowest copy took.
    metrics: StepMetrics = field(default_factory=StepMetrics)
    holders: dict[int, list[Node]] = field(default_factory=dict)  # By part, in order of arrival.
    held: dict[Node, set[int]] = field(default_factory=dict)  # The same, by node.
    awaited: dict[Worker, int] = field(default_factory=dict)  # With the part that each owes.
    delivered: list[Worker] = field(default_factory=list)  # Until they have heard how it ended.
    asked: bool = False  # The awaited workers have been sent ``StageSnapshot``.
    blocks_workers: bool = False  # Some stay at this step until they hear how it ended.
    absent: list[int] = field(default_factory=list)  # Ranks for which their replicas stand in.
    stages: dict[int, StageParts] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return len(self.holders) == self.parts

    def add_holder(self, node: Node, parts: Iterable[int]) -> None:
        for part in parts:
            if part not in self.held.setdefault(node, set()):
                self.held[node].add(part)
                self.holders.setdefault(part, []).append(node)

    def remove_holder(self, node: Node, parts: Iterable[int] | None = None) -> None:
        """Of these parts, or of all."""
        held = self.held.pop(node, set())
        gone = held if parts is None else held.intersection(parts)
        for part in gone:
            self.holders[part].remove(node)
            if not self.holders[part]:
                del self.holders[part]
        if held - gone:
            self.held[node] = held - gone

    def leaves_with(self, node: Node) -> bool:
        """Whether the node holds a part that only draining nodes hold."""
        parts = self.held.get(node, ())
        return any(all(each.drain_signal for each in self.holders[part]) for part in parts)

    def notify(self, context: Context, problem: str | None) -> None:
        """Tells the workers that delivered a part how the save ended."""
        for worker in self.delivered:
            if worker.id in context.membership.workers:
                context.tell(worker, SaveFinished(self.version, problem))
        self.delivered = []
