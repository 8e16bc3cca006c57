"""The nodes and workers of a job, and their ranks."""

from collections import OrderedDict
from dataclasses import dataclass, field

from outlast.protocol.addresses import is_loopback
from outlast.protocol.agent_messages import Join
from outlast.protocol.health import QuarantineEntry
from outlast.protocol.values import ExceptionInfo


@dataclass(eq=False, slots=True)
class Node:
    id: str
    join: Join
    address: str
    workers: dict[int, "Worker"] = field(default_factory=dict)  # By local rank.
    vacancies: dict[int, int | None] = field(default_factory=dict)  # Local rank to its last rank.
    drain_signal: str | None = None
    stays: bool = False  # It is drained for its quarantine, and will be a spare afterwards.
    quarantine: QuarantineEntry | None = None
    held: bool = False  # It gets no worker until its health checks have ended.
    retired: int = 0  # Workers that the job goes on without, since no restart was left for them.

    @property
    def size(self) -> int:
        return self.join.workers - self.retired

    @property
    def host(self) -> str:
        return self.join.host

    @property
    def unfit(self) -> bool:
        return self.quarantine is not None and self.quarantine.unfit


@dataclass(eq=False, slots=True)
class Worker:
    id: str
    node: Node
    local_rank: int
    rank: int
    spawned_at: float
    stepped: bool = False  # It has committed a step.
    dismissed: bool = False  # Its end is planned, so its exit is no failure.
    hang: str | None = None  # Why it is being killed as hung.
    corruption: str | None = None  # Likewise, for computing wrong results.
    error: ExceptionInfo | None = None  # The exception that is carrying it out of its script.
    raised_at: float | None = None


class Membership:
    """Nodes are active (they run workers) or spare, and may be draining or quarantined as well."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.active: dict[str, Node] = {}
        self.spares: OrderedDict[str, Node] = OrderedDict()  # Taken from the front.
        self.draining: dict[str, Node] = {}
        self.quarantined: dict[str, Node] = {}
        self.workers: dict[str, Worker] = {}
        self.workers_per_node = 0  # The least that a node has offered.
        self.changes = 0  # How often a node has become active, spare or gone.
        self._node_ranks: dict[int | None, Node] = {}

    def holder_of(self, node_rank: int | None) -> Node | None:
        return None if node_rank is None else self._node_ranks.get(node_rank)

    def add_node(self, node: Node, own_node: str) -> None:
        self.nodes[node.id] = self.spares[node.id] = self._node_ranks[node.join.node_rank] = node
        own = self.nodes.get(own_node)
        if own is not None and is_loopback(node.address):
            node.address = node.address if is_loopback(own.address) else own.address
        elif own is not None and is_loopback(own.address) and node.join.via:
            # This host knew only its loopback address. A peer has now reached it at another.
            for local in self.nodes.values():
                local.address = node.join.via if is_loopback(local.address) else local.address
        self.workers_per_node = min(self.workers_per_node or node.join.workers, node.join.workers)

    def activate(self, node: Node) -> None:
        self.changes += 1
        self.active[node.id] = self.spares.pop(node.id)
        node.vacancies = {i: None for i in range(node.join.workers) if i not in node.workers}

    def deactivate(self, node: Node) -> None:
        self.changes += 1
        self.spares[node.id] = self.active.pop(node.id)
        node.vacancies.clear()

    def set_quarantine(self, node: Node, entry: QuarantineEntry | None) -> None:
        node.quarantine = entry
        if entry is None:
            del self.quarantined[node.id]
        else:
            self.quarantined[node.id] = node

    @property
    def available(self) -> int:
        """How many nodes could work: all but those that are leaving or unfit."""
        leaving = sum(not node.stays for node in self.draining.values())
        unfit = (node for node in self.quarantined.values() if node.unfit)
        return len(self.nodes) - leaving - sum(n.stays or not n.drain_signal for n in unfit)

    def remove_node(self, node: Node) -> None:
        self.changes += 1
        self._node_ranks.pop(node.join.node_rank, None)
        for nodes in (self.nodes, self.active, self.spares, self.draining, self.quarantined):
            nodes.pop(node.id, None)
        for worker in list(node.workers.values()):
            self.remove_worker(worker)

    def add_worker(self, worker: Worker) -> None:
        self.workers[worker.id] = worker.node.workers[worker.local_rank] = worker

    def remove_worker(self, worker: Worker) -> None:
        del self.workers[worker.id], worker.node.workers[worker.local_rank]


def assign_ranks(workers: list[Worker]) -> list[Worker]:
    """Orders a new group so that as many workers as possible keep their rank.

    Of two that claim one rank, the one that has trained keeps it.
    """
    ranked: list[Worker | None] = [None] * len(workers)
    movers = []
    for worker in sorted(workers, key=lambda worker: (worker.rank, not worker.stepped)):
        if worker.rank < len(ranked) and ranked[worker.rank] is None:
            ranked[worker.rank] = worker
        else:
            movers.append(worker)
    rest = iter(movers)
    return [worker or next(rest) for worker in ranked]
