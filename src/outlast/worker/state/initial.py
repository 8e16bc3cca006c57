"""Decides whose first weights a rank trains: rank 0's, its stage's, or its own.

Replicas need no seed, so by default all ranks get rank 0's. Stages and experts must keep theirs.
Where the first weights alone do not tell which they are, the first step does. If it shows that the
guess was wrong, it is made again from the weights as the script built them.
"""

import gc
from dataclasses import dataclass
from typing import Literal

import msgspec
import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel

from outlast.errors import StateError
from outlast.worker.fields import kinds, optimizers
from outlast.worker.pytorch import checksums, meshes, tensors
from outlast.worker.state import digests, per_rank
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.load_state import arrange, assign
from outlast.worker.state.partition import Place, stages_of
from outlast.worker.state.state_fields import InitialDigest, StateFields

Keep = Literal["rank 0's", "its stage's", "its own"]
ByRank = list[dict[str, InitialDigest]]


class Gradients(msgspec.Struct, frozen=True, array_like=True):
    """What one rank's first step shows."""

    digest: int
    unreduced: list[str]  # Modules that were built by rank, and that no DDP keeps alike.
    uses_ddp: bool
    # Those with frozen weights that no DDP has made alike. No gradient says what these are.
    frozen: list[str] = []
    set_apart: bool = False  # DDP was told to ignore such weights, or they lie beside shards.


@dataclass(slots=True)
class Trial:
    """Serves one generation. All ranks come to the same verdicts."""

    keep: Keep | None = None
    pending: bool = False  # The first step has yet to confirm ``keep``.
    _final: bool = False
    _suspect: str = ""  # The module whose unreduced weights led to ``keep``.
    _guessed: bool = False
    _connected: int = 1
    # Weights were built by rank, on more ranks than two. With two, rank 0 may just have loaded its.
    _by_rank: bool = False

    def begin(self, places: list[Place], by_rank: ByRank) -> list[list[int]]:
        """Returns the ranks of each stage."""
        connected = stages_of(places)
        self._connected = len(connected)
        if self.keep is None:
            distinct = len({_modules(by_rank[peers[0]]) for peers in connected}) > 1
            pipeline = all(place.pipelining and place.has_optimizer for place in places)
            pipeline &= len(connected) > 1 and bool(_modules(by_rank[0]))
            self._guessed = pipeline and not distinct
            self.keep = "its stage's" if distinct or self._guessed else "rank 0's"
        stages = [list(range(len(places)))] if self.keep == "rank 0's" else connected
        doubted = [peers for peers in stages if _built_by_rank([by_rank[r] for r in peers])]
        self._by_rank |= any(len(peers) > 2 for peers in doubted)
        self.pending = not self._final and bool(doubted or self._guessed or self._suspect)
        return stages

    def judge(self, by_rank: list[Gradients]) -> bool:
        """Returns whether the step stands. If not, ``keep`` says how to begin again."""
        alike = len({each.digest for each in by_rank}) == 1
        guessed, self._guessed = self._guessed, False
        frozen = [name for each in by_rank for name in each.frozen]
        unreduced = [name for each in by_rank for name in each.unreduced]
        if any(each.set_apart for each in by_rank):
            if self.keep != "its own":
                return self._keep_more("")
        elif alike and (guessed or self._suspect):  # They are replicas after all.
            by_hand = not any(each.uses_ddp for each in by_rank)
            if self._suspect and (frozen or (by_hand and self._by_rank)):
                raise _unclear(self._suspect, "all get the same gradients")
            self.keep, self._final = "rank 0's", bool(self._suspect)
            return False
        elif unreduced and self.keep != "its own":
            return self._keep_more(unreduced[0])
        elif frozen and self._by_rank and self.keep != "its own":
            raise _unclear(frozen[0], "they are frozen, so no gradient shows what they are")
        self.pending = False
        return True

    def _keep_more(self, suspect: str) -> bool:
        by_stage = self.keep == "rank 0's" and self._connected > 1
        self.keep, self._suspect = "its stage's" if by_stage else "its own", suspect
        return False


def _unclear(name: str, why: str) -> StateError:
    return StateError(
        f"State field {name!r} was built with other weights on each rank, although the ranks were"
        f" seeded alike, but {why}. If they are replicas, build or load the same weights on all."
        " If each rank holds another part, wrap it and its optimizer in outlast.PerRank"
    )


def initial_digests(flat: FlatState) -> dict[str, InitialDigest]:
    found, random_state = {}, xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())
    for name, (structure, names) in digests.compared(flat, any_ranks=True).items():
        item, identity = flat.shared[name], structure
        sharded = meshes.one_of_each_sharding(flat.tensors[n] for n in names if n in flat.sharded)
        where = hash(frozenset(tensors.mesh_key(tensor.device_mesh) for tensor in sharded))
        names = [each for each in names if each not in flat.sharded]
        if item.kind == "optimizer":
            identity = optimizers.checksum(item.members)
            names = [each for each in names if each in flat.weights]
        elif item.kind == "object":  # Integer tensors hold a position or a generator's state.
            integers = [each for each in names if not flat.tensors[each].is_floating_point()]
            exact = digests.tensors_digest(flat, integers)
            identity = digests.plain_digest(flat, name, structure ^ exact)
        # The ranks have yet to agree on the order of an optimizer's parameters.
        values = digests.tensors_digest(flat, names, sorted)
        found[name] = InitialDigest(identity, values, random_state, item.kind == "module", where)
    return found


def compare(
    state_fields: StateFields, flat: FlatState, peers: ByRank, keep: Keep | None
) -> list[str]:
    """Marks the fields that keep each rank's first value, and returns them.

    ``peers`` are the digests of this stage's ranks. The other fields get its first rank's value.
    """
    kept, values = [], state_fields.values
    state_fields.differing, state_fields.built_by_rank = {}, _built_by_rank(peers)
    for name, item in flat.shared.items():
        seen = [digests_of_rank[name] for digests_of_rank in peers if name in digests_of_rank]
        differs = len({each.identity for each in seen}) > 1
        is_scheduler = isinstance(values[name], torch.optim.lr_scheduler.LRScheduler)
        if item.kind == "module" and (differs or len({each.meshes for each in seen}) > 1):
            state_fields.unlike.add(name)
        if differs and item.kind != "value" and not is_scheduler:
            kept.append(name)
        elif len({each[:2] for each in seen}) > 1 and per_rank.has_weights(flat, name):
            if keep == "its own" and _differs_by_rank(seen):
                kept.append(name)
            else:
                state_fields.declared[name].overwritten = True
    kept += [
        name
        for name, item in flat.shared.items()
        if any(flat.field_of.get(member) in kept for group in item.members for member in group)
    ]
    return per_rank.mark_differing(state_fields, flat, kept)


def put_back(state_fields: StateFields, as_built: FlatState) -> None:
    saved = as_built.fields
    live = arrange(state_fields, saved, flatten(state_fields, 0, as_built.rank))
    assign(state_fields, saved, as_built.values(saved), live)
    state_fields.reduced.clear()


def first_gradients(state_fields: StateFields) -> Gradients:
    """Call it after the first backward pass."""
    values = state_fields.values
    found = [value for value in values.values() if kinds.kind_of(value) == "optimizer"]
    trained = [p for each in found for p in optimizers.parameters(each) if p.requires_grad]
    plain = [p for p in trained if not tensors.is_sharded(p)]
    sums = sorted(checksums.read(checksums.checksum(_dense(p.grad))) for p in plain)
    unreduced = set(map(id, plain)) - state_fields.reduced
    frozen, set_apart = _unsynced_frozen({n: values[n] for n in sorted(state_fields.built_by_rank)})
    return Gradients(
        xxhash.xxh3_64_intdigest(b"".join(sums)),
        [
            name
            for name in sorted(state_fields.built_by_rank)
            if not unreduced.isdisjoint(map(id, values[name].parameters()))
        ],
        bool(state_fields.reduced),
        frozen,
        set_apart,
    )


def _unsynced_frozen(modules: dict[str, torch.nn.Module]) -> tuple[list[str], bool]:
    """Returns ``frozen`` and ``set_apart`` for ``Gradients``."""
    frozen = {
        name: {id(p) for p in module.parameters() if not (p.requires_grad or tensors.is_sharded(p))}
        for name, module in modules.items()
    }
    synced: set[int] = set()
    ignored: set[int] = set()
    for each in gc.get_objects() if any(frozen.values()) else ():
        if issubclass(type(each), DistributedDataParallel):
            for name, weight in each.module.named_parameters():
                (ignored if name in each.parameters_to_ignore else synced).add(id(weight))
    names = [name for name, weights in frozen.items() if weights - synced]
    return names, any(
        frozen[name] & ignored or any(map(tensors.is_sharded, modules[name].parameters()))
        for name in names
    )


def _dense(gradient: torch.Tensor | None) -> torch.Tensor:
    return torch.zeros(1) if gradient is None else gradient.to_dense()


def _modules(digests_of_rank: dict[str, InitialDigest]) -> frozenset[tuple[str, int, int]]:
    return frozenset((n, e.identity, e.meshes) for n, e in digests_of_rank.items() if e.is_module)


def _built_by_rank(peers: ByRank) -> set[str]:
    """The modules whose weights differ with the rank, and not with the seed."""
    return {
        name
        for name, first in peers[0].items()
        if first.is_module and _differs_by_rank([each[name] for each in peers if name in each])
    }


def _differs_by_rank(seen: list[InitialDigest]) -> bool:
    """Not if several ranks agree and only the first differs: it has loaded weights for all."""
    if len({(each.identity, each.random_state) for each in seen}) > 1:
        return False
    return len({each.values for each in (seen[1:] if len(seen) > 2 else seen)}) > 1
