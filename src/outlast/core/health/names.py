"""Names for nodes that outlive their agents, since an agent's id is new at each start.

Most nodes go by their machine's name. Where several agents share that, as containers may, a node
goes by the first of its longer names that no other has. The last resort is its id, so a doubt
never puts one agent's failures on another.
"""

from collections import Counter

from outlast.core.nodes import Node


def aliases(node: Node) -> list[str]:
    """All names that may mean this node, the most general first."""
    join = node.join
    machine = (join.name or join.host).replace("/", "_")
    rank = "" if join.node_rank is None else f"node-rank-{join.node_rank}"
    marks = (join.devices and f"gpu-{join.devices}", rank, join.address, node.id)
    return [machine, *(f"{machine}/{mark}" for mark in marks if mark)]


class NodeNames:
    def __init__(self) -> None:
        self._bearers = Counter[str]()

    def add(self, node: Node) -> None:
        self._bearers.update(aliases(node))

    def remove(self, node: Node) -> None:
        self._bearers.subtract(aliases(node))

    def of(self, node: Node) -> str:
        *general, own = aliases(node)
        return next((name for name in general if self._bearers[name] == 1), own)
