"""Where a new or surviving worker gets its state.

The newest state wins. Of sources that have it, the order is: peers, a snapshot in the agents'
memory, a checkpoint in storage, and the script's own initial state. The supervisors
decide here, and ``worker/snapshot/restore.py`` carries it out. ``Quiesced`` explains what a worker
says of the state that it holds.
"""

from dataclasses import dataclass

from outlast.core.nodes import Node, Worker
from outlast.core.snapshots.snapshot import Snapshot
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.messages import FromMemory, FromPeers, FromStorage, Quiesced, RestoreSource
from outlast.protocol.values import StateVersion


@dataclass(frozen=True, slots=True)
class RestoreDecision:
    source: RestoreSource
    step: int


def newest_whole(quiesced: dict[Worker, Quiesced]) -> tuple[StateVersion, list[Worker]] | None:
    """The newest state that quiesced workers can save whole, and those workers in rank order."""
    version, holders = _newest(quiesced)
    if version is None:
        return None
    if any(quiesced[worker].divided or quiesced[worker].per_rank for worker in holders):
        whole = len(holders) >= quiesced[holders[0]].ranks or _cover(quiesced, holders)
        return (version, holders) if whole else _one_step_back(quiesced, version)
    return version, [worker for worker in holders if quiesced[worker].no_rollback][:1] or holders


def absent_ranks(quiesced: dict[Worker, Quiesced], holders: list[Worker]) -> list[int]:
    """The ranks for which these holders of a whole state stand in as replicas."""
    present = {replica.rank for worker in holders if (replica := quiesced[worker].replica)}
    ranks = quiesced[holders[0]].ranks
    return sorted(set(range(ranks)) - present) if present and len(holders) < ranks else []


def _cover(quiesced: dict[Worker, Quiesced], holders: list[Worker]) -> bool:
    """Whether they have every shard among them."""
    replicas = [replica for worker in holders if (replica := quiesced[worker].replica)]
    shards = {replica.shard for replica in replicas}
    return 0 < len(replicas) == len(holders) and len(shards) == replicas[0].shards


def _one_step_back(
    quiesced: dict[Worker, Quiesced], newest: StateVersion
) -> tuple[StateVersion, list[Worker]] | None:
    """A few ranks may have got one step further than those that hold every shard."""
    version = StateVersion(newest.term, newest.generation, newest.step - 1)
    holders = _newest({w: each for w, each in quiesced.items() if each.version == version})[1]
    return (version, holders) if _cover(quiesced, holders) else None


def _newest(quiesced: dict[Worker, Quiesced]) -> tuple[StateVersion | None, list[Worker]]:
    version = max(
        (each.version for each in quiesced.values() if each.version is not None), default=None
    )
    return version, sorted(
        (w for w, each in quiesced.items() if each.version == version), key=lambda w: w.rank
    )


def _among_peers(
    ranked: list[Worker], quiesced: dict[Worker, Quiesced]
) -> tuple[StateVersion, list[Worker]] | None:
    """The newest state, if its holders can give the others all that they lack."""
    version, holders = _newest({worker: quiesced[worker] for worker in ranked})
    if version is None or any(quiesced[worker].divided for worker in holders):
        return None
    if kept := [worker for worker in holders if quiesced[worker].no_rollback]:
        return version, kept[:1]
    # No peer has the PerRank fields of a rank that died, or that has missed a commit.
    first = quiesced[holders[0]]
    return (
        None
        if first.per_rank and not set(ranked[: first.ranks]) <= set(holders)
        else (version, holders)
    )


def choose(
    ranked: list[Worker],
    quiesced: dict[Worker, Quiesced],
    snapshot: Snapshot | None,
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
    if whole := _among_peers(ranked, quiesced):
        options.append((whole[0], FromPeers([ranks[worker] for worker in whole[1]])))
    if snapshot is not None and not snapshot.finite and checkpoint is not None and not nonfinite:
        held = newest_whole(quiesced)
        snapshot = snapshot if held and held[0] == snapshot.version.state else None
    if snapshot is not None and (in_memory := _from_memory(ranked, snapshot)):
        options.append((snapshot.version.state, in_memory))
    if options:
        version, source = max(options, key=lambda option: option[0])
        if checkpoint is None or checkpoint.step <= version.step:
            return RestoreDecision(source, version.step)
    if checkpoint is not None:
        return RestoreDecision(FromStorage(checkpoint.name, checkpoint.folder), checkpoint.step)
    pristine = [rank for worker, rank in ranks.items() if quiesced[worker].pristine]
    # What is a rank's own can only come from its own run of the script.
    needed = len(ranked) if any(each.divided or each.per_rank for each in quiesced.values()) else 1
    if len(pristine) < needed or not may_start_over:
        return None
    return RestoreDecision(FromPeers(pristine[:1], initial=True), 0)


def passes_over(decision: RestoreDecision | None, snapshot: Snapshot | None) -> bool:
    """Whether the decision goes back further than a finite snapshot that is still whole."""
    if snapshot is None or not snapshot.finite or decision is None:
        return snapshot is not None and snapshot.finite
    survives = isinstance(decision.source, FromPeers) and not decision.source.initial
    return not survives and decision.step < snapshot.version.step


def choose_for_restart(
    ranked: list[Worker],
    snapshot: Snapshot | None,
    checkpoint: CatalogEntry | None,
    *,
    nonfinite: bool,
) -> FromMemory | None:
    """For new workers that load checkpoints by themselves: the snapshot, if it is the better."""
    if snapshot is None or not (snapshot.finite or nonfinite):
        return None
    if checkpoint is not None and checkpoint.step >= snapshot.version.step:
        return None
    return _from_memory(ranked, snapshot)


def _from_memory(ranked: list[Worker], snapshot: Snapshot) -> FromMemory | None:
    """Each part is served by a worker on a node that holds it, if every part has one."""
    by_node: dict[Node, list[int]] = {}
    for rank, worker in enumerate(ranked):
        by_node.setdefault(worker.node, []).append(rank)
    servers = []
    for part in range(snapshot.parts):
        ranks = next((by_node[node] for node in snapshot.holders[part] if node in by_node), None)
        if ranks is None:
            return None
        servers.append(ranks[part % len(ranks)])
    return FromMemory(snapshot.version, servers)
