"""A generation: one membership of an elastic job, with its ranks and its process group."""

from collections import Counter

from outlast.core.components import Components
from outlast.core.context import Context
from outlast.core.failures.stragglers import StragglerDetector
from outlast.core.membership.store import RendezvousStore
from outlast.core.nodes import Worker
from outlast.core.snapshots.restore_sources import RestoreDecision
from outlast.core.supervision.step_agreement import StepAgreement
from outlast.protocol.messages import FromMemory, FromPeers, InitGroup, RestoreSource
from outlast.protocol.records import RestoreOrigin


class Generation:
    def __init__(
        self,
        parts: Components,
        ranked: list[Worker],
        decision: RestoreDecision,
        *,
        snapshot_first: bool,
    ) -> None:
        """Tells the workers to make the process group, and where to get the state."""
        self._context = context = parts.context
        self._schedule = parts.schedule
        self.members = ranked
        self.nodes = list(dict.fromkeys(worker.node for worker in ranked))
        self.origin = _origin(decision.source)
        self.before_first_step = set(ranked)
        parts.store = RendezvousStore()
        self.agreement = StepAgreement(context, ranked)
        self.stragglers = StragglerDetector(context)
        parts.snapshots.begin(ranked)
        if snapshot_first and parts.snapshots.kept.fallback is not None:
            parts.snapshots.redo = "snapshot"  # The first finds no buffer.
        settings, self._pace = context.settings, parts.pace
        self._pace.follow_group()
        self._cadence = self._pace.cadence  # The one that the workers have been given.
        parts.failover.announce_generation(self.nodes)
        node_ranks = {node: number for number, node in enumerate(self.nodes)}
        local_sizes = Counter(worker.node for worker in ranked)
        for rank, worker in enumerate(ranked):
            worker.rank = rank
            command = InitGroup(
                context.term,
                context.generation,
                rank,
                len(ranked),
                decision.source,
                decision.step,
                context.run_id,
                settings.checkpoint_every.steps,
                self._pace.snapshot_steps,
                snapshot_first or self.origin == "script",
                resizable=may_grow(context, len(self.nodes), len(ranked))
                or len(ranked) > context.min_workers,
                node_rank=node_ranks[worker.node],
                nodes=len(self.nodes),
                local_size=local_sizes[worker.node],
                decisions=parts.decisions.all,
                guard=settings.guard,
            )
            context.tell(worker, command)

    def advance(self) -> None:
        self.stragglers.advance(self.members)
        for purpose in self._schedule.take_due(stepping=not self.before_first_step):
            self.agreement.want(purpose)
        if (cadence := self._pace.cadence) is not None and cadence != self._cadence:
            self._cadence = cadence
            self.agreement.change_cadence(cadence)
        self.agreement.advance()


def may_grow(context: Context, nodes: int, workers: int) -> bool:
    settings = context.settings
    return (
        nodes < settings.max_nodes
        if settings.max_workers is None
        else workers < settings.max_workers
    )


def _origin(source: RestoreSource) -> RestoreOrigin:
    if isinstance(source, FromPeers):
        return "script" if source.initial else "peers"
    return "memory" if isinstance(source, FromMemory) else "storage"
