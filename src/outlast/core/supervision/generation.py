"""One membership of an elastic job, from its forming to its first break."""

from collections import Counter

from outlast.core.checkpointing.restore_sources import RestoreDecision
from outlast.core.checkpointing.snapshots import Saves
from outlast.core.context import Context
from outlast.core.failures.stragglers import StragglerDetector
from outlast.core.membership.nodes import Worker
from outlast.core.membership.store import RendezvousStore
from outlast.core.supervision.step_agreement import StepAgreement
from outlast.protocol.messages import FromMemory, FromPeers, InitGroup, RestoreSource
from outlast.protocol.records import Origin

SNAPSHOT_SHARE = 0.01  # Of training time, unless --snapshot-every says otherwise.
SNAPSHOT_MIN_INTERVAL_S = 2.0


class Generation:
    def __init__(
        self,
        context: Context,
        saves: Saves,
        ranked: list[Worker],
        choice: RestoreDecision,
        *,
        snapshot_first: bool,
    ):
        self._context = context
        self._saves = saves
        self.members = ranked
        self.nodes = list(dict.fromkeys(worker.node for worker in ranked))
        self.origin = _origin(choice.source)
        self.unstepped = set(ranked)
        self.store = RendezvousStore()
        self.boundary = StepAgreement(context, ranked)
        self.stragglers = StragglerDetector(context)
        saves.begin(ranked)
        settings = context.settings
        can_grow = (
            len(self.nodes) < settings.max_nodes
            if settings.max_workers is None
            else len(ranked) < settings.max_workers
        )
        context.announce_generation(self.nodes)
        node_ranks = {node: number for number, node in enumerate(self.nodes)}
        local_sizes = Counter(worker.node for worker in ranked)
        for rank, worker in enumerate(ranked):
            worker.rank = rank
            form = InitGroup(
                context.term,
                context.generation,
                rank,
                len(ranked),
                choice.source,
                choice.step,
                context.run_id,
                settings.checkpoint_every.steps,
                settings.snapshot_every.steps if settings.snapshot_every else None,
                snapshot_first or self.origin == "script",
                resizable=can_grow or len(ranked) > context.min_workers,
                node_rank=node_ranks[worker.node],
                nodes=len(self.nodes),
                local_size=local_sizes[worker.node],
            )
            context.tell(worker, form)

    def advance(self) -> None:
        """Starts the saves that go by the clock. Workers start those that go by steps."""
        context, saves = self._context, self._saves
        self.stragglers.advance(self.members)
        if saves.wanted is not None:
            self.boundary.want(saves.wanted)
            saves.wanted = None
        idle = not saves.capturing and not self.unstepped
        every_s = context.settings.checkpoint_every.seconds
        if every_s and context.due("checkpoint", every_s) and idle and not saves.writing:
            context.cancel("checkpoint", "snapshot")
            context.due("checkpoint", every_s)
            self.boundary.want("checkpoint")
        every_s = self._snapshot_interval_s()
        if every_s and idle and context.due("snapshot", every_s) and not saves.writing:
            context.cancel("snapshot")
            self.boundary.want("snapshot")
        self.boundary.advance()

    def _snapshot_interval_s(self) -> float | None:
        cadence, last = self._context.settings.snapshot_every, self._saves.snapshot
        if cadence is not None:
            return cadence.seconds
        return max(last.cost_s / SNAPSHOT_SHARE if last else 0, SNAPSHOT_MIN_INTERVAL_S)


def _origin(source: RestoreSource) -> Origin:
    if isinstance(source, FromPeers):
        return "script" if source.initial else "peers"
    return "memory" if isinstance(source, FromMemory) else "storage"
