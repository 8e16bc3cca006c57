"""Which node is to copy which parts of a snapshot from which other."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from outlast.core.nodes import Node
from outlast.core.snapshots.snapshot import Snapshot

_ALTERNATIVES = 2  # Further nodes to try, when one cannot take a copy.


@dataclass(slots=True)
class CopyPlan:
    copies: dict[tuple[Node, Node], list[int]] = field(default_factory=dict)  # By source, target.
    falls_short: bool = False  # Even with these, some part lacks a copy.


def plan_copies(
    snapshot: Snapshot, working: list[Node], copies: int, is_open: Callable[[Node, Node], bool]
) -> CopyPlan:
    """Gives each part ``copies + 1`` holders, as far as there are ``working`` nodes to take it.

    At least one of them works, since only a worker can serve a part to a new group. ``is_open``
    says whether a source may send to a target. The work is linear in the parts and the nodes.
    """
    ring, plan = _Ring(working), CopyPlan()
    groups: dict[tuple[Node, ...], list[int]] = {}
    for part in range(snapshot.parts):
        groups.setdefault(tuple(snapshot.holders[part]), []).append(part)
    for number, (holders, parts) in enumerate(groups.items()):
        at_work = sum(holder in ring for holder in holders)
        missing = min(max(copies + 1 - len(holders), 1 - at_work), len(working) - at_work)
        if missing <= 0 or copies == 0:
            continue
        others = (node for node in ring.after(holders[0], number) if node not in holders)
        for target in itertools.islice(others, missing + _ALTERNATIVES):
            source = next((holder for holder in holders if is_open(holder, target)), None)
            if source is not None and missing:
                plan.copies.setdefault((source, target), []).extend(parts)
                missing -= 1
        plan.falls_short |= missing > 0
    return plan


class _Ring:
    """The working nodes, in an order that spreads copies evenly and puts other machines first."""

    def __init__(self, nodes: list[Node]) -> None:
        machines: dict[str, list[Node]] = {}
        for node in nodes:
            machines.setdefault(node.join.machine or node.id, []).append(node)
        self._machines = list(machines.values())
        self._places = {
            node: (machine, index)
            for machine, agents in enumerate(self._machines)
            for index, node in enumerate(agents)
        }
        self._widest = max(map(len, self._machines), default=0)

    def __contains__(self, node: Node) -> bool:
        return node in self._places

    def after(self, node: Node, number: int) -> Iterator[Node]:
        """Every node once. If ``node`` is not among them, ``number`` says where to start."""
        count = len(self._machines)
        machine, index = self._places.get(node, (number % count, number // count))
        for turn in range(self._widest):
            for step in range(1, count + 1):
                agents = self._machines[(machine + step) % count]
                if turn < len(agents):
                    yield agents[(index + turn) % len(agents)]
