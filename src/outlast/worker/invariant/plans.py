"""Who computes which micro-batch of a step, and who computes one again to check it.

Every rank makes the same plan from the same numbers, so no plan is ever sent.
"""

import dataclasses
import functools
import heapq
import itertools
import math
import random
from collections.abc import Collection
from dataclasses import dataclass

from outlast.worker.invariant import tree

# A worker repeats one micro-batch for this many of its own. With the checksums, that is under 1%.
AUDIT_EVERY = 128


@dataclass(frozen=True, slots=True)
class Plan:
    """The tuples are by rank."""

    shares: tuple[range, ...]
    nodes: tuple[tuple[range, ...], ...]  # Of the tree: the sums that a rank sends.
    # Computed before the share and then dropped: audits, or a filler for a rank with no share.
    extras: tuple[tuple[int, ...], ...]
    audited: frozenset[int] = frozenset()  # Whoever computes one of these reports its checksum.

    @property
    def micro_batches(self) -> int:
        return self.shares[-1].stop

    def needed_by(self, rank: int) -> list[int]:
        return sorted({*self.extras[rank], *self.shares[rank]})

    def computers_of(self, index: int) -> list[int]:
        both = enumerate(zip(self.shares, self.extras, strict=True))
        return [rank for rank, (share, extras) in both if index in share or index in extras]


@dataclass(frozen=True, slots=True)
class Schedule:
    """All that plans depend on. It seldom changes, so a loader can work ahead from it."""

    costs: tuple[float, ...]  # By rank: how long a micro-batch takes, in any unit.
    audit_before: int = 0  # Every step before this one is audited.

    def plan(self, step: int, micro_batches: int, *, last: bool) -> Plan:
        """The ``last`` step is audited, so that no run ends on work that nobody has checked."""
        plan = divide(micro_batches, self.costs)
        period = math.ceil(AUDIT_EVERY * len(self.costs) / micro_batches)
        due = last or step < self.audit_before or (step + 1) % period == 0
        return _with_audits(plan, random.Random(step)) if due else plan


@functools.lru_cache(maxsize=16)
def divide(micro_batches: int, costs: tuple[float, ...]) -> Plan:
    """The division that ends soonest. Each rank gets at least one, so that its speed is known."""
    cuts = _cuts(micro_batches, costs)
    shares = tuple(itertools.starmap(range, itertools.pairwise(cuts)))
    return Plan(
        shares,
        tuple(tuple(tree.cover(share, micro_batches)) for share in shares),
        tuple(() if share else (rank % micro_batches,) for rank, share in enumerate(shares)),
    )


def retrial(plan: Plan, disputed: Collection[int]) -> Plan:
    """The same step once more, in which a third worker also computes each disputed micro-batch."""
    ranks = range(len(plan.shares))
    parties = {index: plan.computers_of(index) for index in sorted(disputed)}
    involved = set().union(*parties.values())
    extras = [[index for index in each if index in parties] for each in plan.extras]
    for index, theirs in parties.items():
        others = [rank for rank in ranks if rank not in theirs]
        if others and len(theirs) < 3:
            extras[min(others, key=lambda r: (r in involved, len(extras[r])))].append(index)
    return dataclasses.replace(plan, extras=tuple(map(tuple, extras)), audited=frozenset(disputed))


def _cuts(micro_batches: int, costs: tuple[float, ...]) -> list[int]:
    size = len(costs)
    if micro_batches <= size:
        return [min(rank, micro_batches) for rank in range(size + 1)]
    # Gives each further micro-batch to the rank that would end it first, to find the step's length.
    ends, length = sorted((2 * cost, cost, 2) for cost in costs), max(costs)
    for _ in range(micro_batches - size):
        end, cost, count = ends[0]
        heapq.heapreplace(ends, ((count + 1) * cost, cost, count + 1))
        length = max(length, end)
    most = [int(length / cost * (1 + 1e-9)) for cost in costs]
    # Within that length, a cut at a rounder number leaves fewer nodes to send.
    cuts, room = [0], sum(most)
    for rank, count in enumerate(most):
        room -= count
        low = max(cuts[-1] + 1, micro_batches - room)
        high = min(cuts[-1] + count, micro_batches - (size - 1 - rank))
        cuts.append(max(range(low, high + 1), key=lambda cut: cut & -cut))
    return cuts


def _with_audits(plan: Plan, rng: random.Random) -> Plan:
    """All ranks audit in the same step. One at a time, each would keep all the others waiting."""
    sampled = [rng.choice(share) for share in plan.shares if share]
    shift = rng.randrange(1, max(len(sampled), 2))
    extras = tuple((sampled[(rank + shift) % len(sampled)],) for rank in range(len(plan.shares)))
    return dataclasses.replace(plan, extras=extras, audited=frozenset(sampled))
