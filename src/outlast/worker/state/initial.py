"""Decides whose first weights a rank trains: rank 0's, its stage's, or its own.

Replicas need no seed, so by default all ranks get rank 0's. Stages and experts must keep theirs.
Where the first weights alone do not tell which they are, the first step does. If it shows that the
guess was wrong, it is made again from the weights as the script built them.
"""

from dataclasses import dataclass
from typing import Literal

import msgspec
import torch
import xxhash

from outlast.errors import StateError
from outlast.worker.fields import kinds, optimizers
from outlast.worker.pytorch import checksums, tensors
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


@dataclass(slots=True)
class Trial:
    """Serves one generation. All ranks come to the same verdicts."""

    keep: Keep | None = None
    pending: bool = False  # The first step has yet to confirm ``keep``.
    _final: bool = False
    _suspect: str = ""  # The module whose unreduced weights led to ``keep``.
    _guessed: bool = False
    _connected: int = 1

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
        doubt = any(_built_by_rank([by_rank[rank] for rank in peers]) for peers in stages)
        self.pending = not self._final and (doubt or self._guessed or bool(self._suspect))
        return stages

    def judge(self, by_rank: list[Gradients]) -> bool:
        """Returns whether the step stands. If not, ``keep`` says how to begin again."""
        alike = len({each.digest for each in by_rank}) == 1
        guessed, self._guessed = self._guessed, False
        if alike and (guessed or self._suspect):  # They are replicas after all.
            if self._suspect and not any(each.uses_ddp for each in by_rank):
                raise StateError(
                    f"State field {self._suspect!r} was built with other weights on each rank,"
                    " although the ranks were seeded alike, and yet all get the same gradients."
                    " If they are replicas, build or load the same weights on all. If each rank"
                    " holds another part, wrap it and its optimizer in outlast.PerRank"
                )
            self.keep, self._final = "rank 0's", bool(self._suspect)
            return False
        unreduced = [name for each in by_rank for name in each.unreduced]
        if unreduced and self.keep != "its own":
            by_stage = self.keep == "rank 0's" and self._connected > 1
            self.keep, self._suspect = "its stage's" if by_stage else "its own", unreduced[0]
            return False
        self.pending = False
        return True


def initial_digests(flat: FlatState) -> dict[str, InitialDigest]:
    found, random_state = {}, xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().tobytes())
    for name, (structure, names) in digests.compared(flat).items():
        item, identity = flat.shared[name], structure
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
        found[name] = InitialDigest(identity, values, random_state, item.kind == "module")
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
        if differs and item.kind != "value" and not is_scheduler:
            kept.append(name)
            state_fields.unlike |= {name} if item.kind == "module" else set()
        elif len({each[:2] for each in seen}) > 1 and per_rank.has_weights(flat, name):
            if keep == "its own" and len({each.random_state for each in seen}) == 1:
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
    return Gradients(
        xxhash.xxh3_64_intdigest(b"".join(sums)),
        [
            name
            for name in sorted(state_fields.built_by_rank)
            if not unreduced.isdisjoint(map(id, values[name].parameters()))
        ],
        bool(state_fields.reduced),
    )


def _dense(gradient: torch.Tensor | None) -> torch.Tensor:
    return torch.zeros(1) if gradient is None else gradient.to_dense()


def _modules(digests_of_rank: dict[str, InitialDigest]) -> frozenset[tuple[str, int]]:
    return frozenset((n, each.identity) for n, each in digests_of_rank.items() if each.is_module)


def _built_by_rank(peers: ByRank) -> set[str]:
    """The modules whose weights differ with the rank, and not with the seed."""
    found = set()
    for name, first in peers[0].items():
        seen = [each[name] for each in peers if name in each]
        alike = all(
            (e.identity, e.random_state) == (first.identity, first.random_state) for e in seen
        )
        if first.is_module and alike and any(each.values != first.values for each in seen):
            found.add(name)
    return found
