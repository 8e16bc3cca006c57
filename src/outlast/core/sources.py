"""Where a generation's state comes from: peers, memory, storage or the script, in that order."""

from dataclasses import dataclass

from outlast.core.catalog import Entry
from outlast.core.messages import FromMemory, FromPeers, FromStorage, Parked, Source
from outlast.core.roster import Worker
from outlast.core.saves import Save
from outlast.core.values import Stamp


@dataclass(frozen=True, slots=True)
class Choice:
    source: Source
    step: int


def newest_whole(parked: dict[Worker, Parked]) -> tuple[Stamp, list[Worker]] | None:
    """The newest state that parked workers hold whole, and those workers in rank order."""
    stamp = max((p.stamp for p in parked.values() if p.stamp is not None), default=None)
    if stamp is None:
        return None
    holders = sorted((w for w, p in parked.items() if p.stamp == stamp), key=lambda w: w.rank)
    if len(holders) < parked[holders[0]].shards:
        return None
    keeper = next((worker for worker in holders if parked[worker].kept), None)
    return stamp, [keeper] if keeper and not parked[keeper].shards else holders


def _loses_private_fields(
    ranked: list[Worker], parked: dict[Worker, Parked], holders: list[Worker]
) -> bool:
    """No peer has the PerRank fields of a rank that died, or that has missed a commit."""
    first = parked[holders[0]]
    return not first.kept and not set(ranked[: first.private_ranks]) <= set(holders)


def choose(
    ranked: list[Worker],
    parked: dict[Worker, Parked],
    snapshot: Save | None,
    checkpoint: Entry | None,
    *,
    may_start_over: bool,
) -> Choice | None:
    """Chooses for the workers in ``ranked``, whose positions are their new ranks."""
    ranks = {worker: rank for rank, worker in enumerate(ranked)}
    options: list[tuple[Stamp, Source]] = []
    whole = newest_whole({worker: parked[worker] for worker in ranked})
    if whole is not None and not parked[whole[1][0]].shards:
        options.append((whole[0], FromPeers([ranks[worker] for worker in whole[1]])))
    if snapshot is not None:
        by_node = {worker.node: rank for worker, rank in ranks.items()}
        if all(node in by_node for node in snapshot.nodes):
            servers = [by_node[snapshot.holders[part]] for part in range(snapshot.total)]
            options.append((snapshot.stamp.state, FromMemory(snapshot.stamp, servers)))
    if len(options) == 2 and whole is not None and _loses_private_fields(ranked, parked, whole[1]):
        del options[0]
    if options:
        stamp, source = max(options, key=lambda option: option[0])
        if checkpoint is None or checkpoint.step <= stamp.step:
            return Choice(source, stamp.step)
    if checkpoint is not None:
        return Choice(FromStorage(checkpoint.name, checkpoint.folder), checkpoint.step)
    first = next((rank for worker, rank in ranks.items() if parked[worker].pristine), None)
    if first is None or not may_start_over:
        return None
    return Choice(FromPeers([first], initial=True), 0)
