"""Where a generation's state comes from: peers, memory, storage or the script, in that order."""

from dataclasses import dataclass

from outlast.core.checkpointing.snapshots import Save
from outlast.core.membership.nodes import Worker
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.messages import FromMemory, FromPeers, FromStorage, Quiesced, RestoreSource
from outlast.protocol.values import StateVersion


@dataclass(frozen=True, slots=True)
class RestoreDecision:
    source: RestoreSource
    step: int


def newest_whole(parked: dict[Worker, Quiesced]) -> tuple[StateVersion, list[Worker]] | None:
    """The newest state that parked workers can save whole, and those workers in rank order."""
    stamp, holders = _newest(parked)
    if stamp is None:
        return None
    if any(parked[worker].divided or parked[worker].private for worker in holders):
        return (stamp, holders) if len(holders) >= parked[holders[0]].ranks else None
    return stamp, [worker for worker in holders if parked[worker].kept][:1] or holders


def _newest(parked: dict[Worker, Quiesced]) -> tuple[StateVersion | None, list[Worker]]:
    stamp = max((p.stamp for p in parked.values() if p.stamp is not None), default=None)
    return stamp, sorted((w for w, p in parked.items() if p.stamp == stamp), key=lambda w: w.rank)


def _among_peers(
    ranked: list[Worker], parked: dict[Worker, Quiesced]
) -> tuple[StateVersion, list[Worker]] | None:
    """The newest state, if its holders can give the others all that they lack."""
    stamp, holders = _newest({worker: parked[worker] for worker in ranked})
    if stamp is None or any(parked[worker].divided for worker in holders):
        return None
    if kept := [worker for worker in holders if parked[worker].kept]:
        return stamp, kept[:1]
    # No peer has the PerRank fields of a rank that died, or that has missed a commit.
    first = parked[holders[0]]
    return (
        None
        if first.private and not set(ranked[: first.ranks]) <= set(holders)
        else (stamp, holders)
    )


def choose(
    ranked: list[Worker],
    parked: dict[Worker, Quiesced],
    snapshot: Save | None,
    checkpoint: CatalogEntry | None,
    *,
    may_start_over: bool,
    nonfinite: bool = False,
) -> RestoreDecision | None:
    """Chooses for the workers in ``ranked``, whose positions are their new ranks.

    A snapshot with NaN or infinite weights counts only with ``nonfinite``, if there is no
    checkpoint, or if it only passes on what the workers hold.
    """
    ranks = {worker: rank for rank, worker in enumerate(ranked)}
    options: list[tuple[StateVersion, RestoreSource]] = []
    if whole := _among_peers(ranked, parked):
        options.append((whole[0], FromPeers([ranks[worker] for worker in whole[1]])))
    if snapshot is not None and not snapshot.finite and checkpoint is not None and not nonfinite:
        held = newest_whole(parked)
        snapshot = snapshot if held and held[0] == snapshot.stamp.state else None
    if snapshot is not None:
        by_node = {worker.node: rank for worker, rank in ranks.items()}
        if all(node in by_node for node in snapshot.nodes):
            servers = [by_node[snapshot.holders[part]] for part in range(snapshot.total)]
            options.append((snapshot.stamp.state, FromMemory(snapshot.stamp, servers)))
    if options:
        stamp, source = max(options, key=lambda option: option[0])
        if checkpoint is None or checkpoint.step <= stamp.step:
            return RestoreDecision(source, stamp.step)
    if checkpoint is not None:
        return RestoreDecision(FromStorage(checkpoint.name, checkpoint.folder), checkpoint.step)
    pristine = [rank for worker, rank in ranks.items() if parked[worker].pristine]
    # What is a rank's own can only come from its own run of the script.
    needed = len(ranked) if any(p.divided or p.private for p in parked.values()) else 1
    if len(pristine) < needed or not may_start_over:
        return None
    return RestoreDecision(FromPeers(pristine[:1], initial=True), 0)
