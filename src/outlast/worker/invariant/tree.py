"""The one order in which a step's gradients are added up.

The micro-batches are the leaves of a binary tree. Each node covers an aligned range whose length is
a power of two, cut off at the last micro-batch. The tree depends only on their number, so the sum
does not depend on who computes which node.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Fold(Generic[T]):
    """Adds up adjacent nodes, given from left to right, as far as the tree allows."""

    def __init__(self, leaves: int, add: Callable[[T, T], T]) -> None:
        self.nodes: list[range] = []
        self.sums: list[T] = []
        self._leaves, self._add = leaves, add

    def push(self, node: range, value: T) -> None:
        while self.nodes and _are_siblings(self.nodes[-1], node, self._leaves):
            node, value = (
                range(self.nodes.pop().start, node.stop),
                self._add(self.sums.pop(), value),
            )
        self.nodes.append(node)
        self.sums.append(value)

    def terms_with(self, node: range, value: T) -> list[list[T]]:
        """What ``push`` would leave, without adding anything.

        Each list is for one node, and is to be added up from its first term to its last.
        """
        kept, terms = len(self.nodes), [value]
        while kept and _are_siblings(self.nodes[kept - 1], node, self._leaves):
            kept -= 1
            node = range(self.nodes[kept].start, node.stop)
            terms.append(self.sums[kept])
        return [*([each] for each in self.sums[:kept]), terms]


def cover(share: Iterable[int], leaves: int) -> list[range]:
    """The fewest nodes that make up a run of adjacent leaves."""
    fold = Fold[None](leaves, lambda _left, _right: None)
    for leaf in share:
        fold.push(range(leaf, leaf + 1), None)
    return fold.nodes


def _are_siblings(left: range, right: range, leaves: int) -> bool:
    width = len(left)
    return left.start % (2 * width) == 0 and right.stop == min(left.stop + width, leaves)
