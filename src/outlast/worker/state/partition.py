"""How a state is divided among the ranks.

Ranks that share ``Data``'s mesh or a DTensor's make up one *stage*, as in a pipeline. Each stage
has fields of its own, whatever their names. Within a stage, a DTensor is cut into shards and all
else is alike. Ranks that hold the same shards of the same stage are *replicas*: each can stand in
for another.

A DTensor's mesh may be smaller than its stage, like that of a layer which FSDP shards and tensor
parallelism leaves alone. The other ranks then have the same tensor on *parallel* meshes. It is
taken to be alike on all of them until digests show otherwise.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec


class Place(msgspec.Struct, frozen=True, array_like=True):
    """What one rank tells the others about its state, as the script built it."""

    links: list[int] = []  # The lowest rank of each mesh that it is in.
    shards: list[int] = []  # For each way in which its tensors are sharded, the lowest holder.
    data_parallel: int = 0  # The size of the first dimension of ``Data``'s mesh.
    meshes: list[tuple[int, ...]] = []  # The shapes of its DTensors' other meshes.
    has_optimizer: bool = True
    pipelining: bool = False  # The script has imported ``torch.distributed.pipelining``.
    irreplaceable: bool = False  # It has a field that no other rank has.
    # For each mesh, under the name of its first DTensor: its key, and this rank's position in it.
    seats: dict[str, tuple[int, int]] = {}


@dataclass(frozen=True, slots=True)
class Partition:
    """This rank's part. The default is that of DDP, where every rank holds all."""

    stage: int = 0
    stages: int = 1
    peers: Sequence[int] = ()  # The ranks of this stage, if there are several stages.
    replicas: Sequence[int] = ()  # With this rank.
    shard: int = 0  # Numbers the sets of replicas, in all stages.
    shards: int = 1
    # A failure must find all ranks at one step, since then the survivors may hold every shard.
    steps_together: bool = False
    multiple: int = 1  # The number of workers must be a multiple of this.
    resizable: bool = True  # Without a mesh, nothing says how stages would be laid out anew.
    # By the key of each mesh that has parallel ones: the ranks at each position of them all.
    parallel: Mapping[int, Mapping[int, list[int]]] = field(default_factory=dict)

    def share(self, rank: int, absent: Collection[int]) -> tuple[int, int]:
        """This rank's position among those of its stage that are present, and their number."""
        present = [peer for peer in self.peers if peer not in absent]
        return present.index(rank), len(present)


def stages_of(places: list[Place]) -> list[list[int]]:
    """The ranks of each set that meshes connect, in the order of their lowest ranks."""
    parents = list(range(len(places)))

    def root(rank: int) -> int:
        while parents[rank] != rank:
            parents[rank] = parents[parents[rank]]
            rank = parents[rank]
        return rank

    for rank, place in enumerate(places):
        for link in place.links:
            low, high = sorted((root(rank), root(link)))
            parents[high] = low
    found: dict[int, list[int]] = {}
    for rank in range(len(places)):
        found.setdefault(root(rank), []).append(rank)
    return list(found.values())


def divide(places: list[Place], rank: int, *, staged: bool) -> Partition:
    """Unless ``staged``, all ranks have the same fields, even those that no mesh connects."""
    connected = stages_of(places)
    stages = connected if staged else [list(range(len(places)))]
    replicas: dict[tuple[int, ...], list[int]] = {}
    for number, peers in enumerate(stages):
        for peer in peers:
            replicas.setdefault((number, *places[peer].shards), []).append(peer)
    stage = next(number for number, peers in enumerate(stages) if rank in peers)
    shard, ours = next(each for each in enumerate(replicas.values()) if rank in each[1])
    varying = math.gcd(*(_varying(places[peers[0]], len(peers)) for peers in connected))
    has_meshes = any(place.links for place in places)
    replaceable = all(place.has_optimizer and not place.irreplaceable for place in places)
    return Partition(
        stage,
        len(stages),
        stages[stage] if len(stages) > 1 else (),
        ours,
        shard,
        len(replicas),
        1 < len(replicas) < len(places) and replaceable,
        len(places) // varying if has_meshes else 1,
        resizable=has_meshes or len(stages) == 1,
        parallel=_parallel(places, rank, stages[stage]),
    )


def _parallel(places: list[Place], rank: int, peers: list[int]) -> dict[int, dict[int, list[int]]]:
    found: dict[int, dict[int, list[int]]] = {}
    for name, (key, _) in places[rank].seats.items():
        seats = {peer: places[peer].seats[name] for peer in peers if name in places[peer].seats}
        if len(seats) == len(peers) and any(other != key for other, _ in seats.values()):
            for peer, (_, position) in seats.items():
                found.setdefault(key, {}).setdefault(position, []).append(peer)
    return found


def _varying(place: Place, ranks: int) -> int:
    """The size of the dimension that a script is likely to let grow and shrink: the outermost."""
    sizes = [ranks, place.data_parallel]
    for shape in place.meshes:
        outermost, *inner = [size for size in shape if size > 1] or [1]
        fixed = math.prod(inner) if inner or outermost == ranks else outermost
        sizes.append(max(ranks // fixed, 1))
    return math.gcd(*sizes)
