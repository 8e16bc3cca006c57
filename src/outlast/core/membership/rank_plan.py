"""The ranks of workers that start while a job runs: those that the next generation will give them.

A script reads its rank variables long before it joins a generation. A further failure meanwhile
can still change its ranks, and the generation then renews them.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

from outlast.core.nodes import Membership, Node, Worker

T = TypeVar("T")


class _Numbers(Generic[T]):
    """Who has which number. One is free again once its holder no longer ``stays``."""

    def __init__(self, stays: Callable[[T], bool]) -> None:
        self.holders: dict[int, T] = {}
        self.lowest_free = 0  # None below it is free.
        self._stays = stays

    def is_free(self, number: int) -> bool:
        return number not in self.holders or not self._stays(self.holders[number])

    def choose(self, preferred: int | None) -> int:
        if preferred is not None and preferred >= 0 and self.is_free(preferred):
            return preferred
        while not self.is_free(self.lowest_free):
            self.lowest_free += 1
        return self.lowest_free


class RankPlan:
    """Starts from the ranks of the latest generation."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._ranks = _Numbers[Worker](lambda w: w.id in membership.workers and self._stays(w.node))
        self._node_ranks = _Numbers[Node](self._stays)
        self._ranks.holders = {worker.rank: worker for worker in membership.workers.values()}
        firsts = {
            node: min(ranks) for node in membership.active.values() if (ranks := _ranks(node))
        }
        self._node_ranks.holders = dict(enumerate(sorted(firsts, key=firsts.__getitem__)))
        self._by_node = {node: number for number, node in self._node_ranks.holders.items()}
        self._draining = len(membership.draining)

    def note_departure(self) -> None:
        self._ranks.lowest_free = self._node_ranks.lowest_free = 0

    def node_rank(self, node: Node) -> int:
        if self._draining != len(self._membership.draining):
            self._draining = len(self._membership.draining)
            self.note_departure()
        number = self._by_node.get(node)
        if number is None or self._node_ranks.holders[number] is not node:
            number = self._by_node[node] = self._node_ranks.choose(node.join.node_rank)
            self._node_ranks.holders[number] = node
        return number

    def rank(self, node: Node, local_rank: int) -> int:
        """Its predecessor's, or its place beside its siblings, or the lowest that is free."""
        preferred = node.vacancies[local_rank]
        if preferred is None and (sibling := next(iter(node.workers.values()), None)):
            preferred = sibling.rank - sibling.local_rank + local_rank
        elif preferred is None and node.join.node_rank is not None:
            preferred = node.join.node_rank * node.size + local_rank
        return self._ranks.choose(preferred)

    def assign(self, worker: Worker) -> None:
        self._ranks.holders[worker.rank] = worker

    def _stays(self, node: Node) -> bool:
        return self._membership.active.get(node.id) is node and node.drain_signal is None


def _ranks(node: Node) -> list[int]:
    vacant = (rank for rank in node.vacancies.values() if rank is not None)
    return [*(worker.rank for worker in node.workers.values()), *vacant]
