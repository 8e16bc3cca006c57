"""Placement: which nodes work and which are spares, and starting workers on them."""

import itertools
import math

from outlast.core.context import Context
from outlast.core.membership.blocklist import Blocklist
from outlast.core.membership.failover import Failover
from outlast.core.membership.rank_plan import RankPlan
from outlast.core.nodes import Node, Worker
from outlast.protocol.agent_messages import Spawn
from outlast.protocol.records import NodeBenched, WorkersLaunched
from outlast.wording import count


class Placement:
    def __init__(self, context: Context, failover: Failover) -> None:
        self._context = context
        self._failover = failover
        self._unblock = context.deadline()
        self._checkpoint: str | None = None  # What ${checkpoint} stands for in this launch.
        self._blocklist = Blocklist()
        self._serial = 0
        self._master: Node | None = None
        self._rank_plan: tuple[int, RankPlan] | None = None  # With its generation.
        self._endpoints: list[str] = []
        self._vacant: dict[Node, None] = {}

    def launch(self, checkpoint: str | None) -> None:
        """Starts a whole set of workers. No earlier worker is left."""
        context, membership = self._context, self._context.membership
        for node in list(membership.active.values()):
            node.vacancies = dict.fromkeys(range(node.size))
        self._promote()
        nodes = sorted(membership.active.values(), key=lambda node: node.join.node_rank or 0)
        world_size = sum(node.size for node in nodes)
        context.generation += 1
        context.log(WorkersLaunched(context.generation, world_size, len(nodes), context.restarts))
        self._master, self._rank_plan, self._checkpoint = nodes[0], None, checkpoint
        self._vacant.clear()
        self._failover.announce_generation(nodes)
        self._endpoints = [f"{n.address}:{port}" for n in nodes for port in n.join.worker_ports]
        ranks = itertools.count()
        for node_rank, node in enumerate(nodes):
            for local_rank in sorted(node.vacancies):
                worker = self._add_worker(node, local_rank, next(ranks))
                self._spawn(worker, world_size, node_rank, len(nodes), elastic=False)

    def replenish(self) -> list[Worker]:
        """Starts replacements, and the workers of nodes for which there is room."""
        membership = self._context.membership
        self._promote()
        vacant = [n for n in self._vacant if membership.active.get(n.id) is n and n.vacancies]
        self._vacant.clear()
        node_ranks: dict[Worker, int] = {}
        for node in (node for node in vacant if node.drain_signal is None):
            plan = self._current_rank_plan()
            node_rank = plan.node_rank(node)
            for local_rank in sorted(node.vacancies):
                worker = self._add_worker(node, local_rank, plan.rank(node, local_rank))
                plan.assign(worker)
                node_ranks[worker] = node_rank
        if not node_ranks:
            return []
        leaving = [node for node in membership.draining.values() if node.id in membership.active]
        workers = len(membership.workers) - sum(len(node.workers) for node in leaving)
        world_size = max(workers, self._context.min_workers, *(w.rank + 1 for w in node_ranks))
        nodes = max(len(membership.active) - len(leaving), max(node_ranks.values()) + 1)
        for worker, node_rank in node_ranks.items():
            self._spawn(worker, world_size, node_rank, nodes, elastic=True)
        return list(node_ranks)

    def adopt(self, node: Node) -> None:
        """Puts a node to work whose workers are running already."""
        self._context.membership.activate(node)
        self._vacant[node] = None
        self._rank_plan = None
        # If the job was waiting to restart all workers, it now goes on with these instead. So the
        # other working nodes, whose workers have all been stopped, need new ones.
        for other in self._context.membership.active.values():
            if not other.workers and not other.vacancies:
                other.vacancies = dict.fromkeys(range(other.size))
                self._vacant[other] = None

    def vacate(self, worker: Worker) -> None:
        worker.node.vacancies[worker.local_rank] = worker.rank
        self._vacant[worker.node] = None

    def free_ranks(self, node: Node) -> None:
        """Before the node is removed, so that the others keep their node ranks."""
        if node.id in self._context.membership.active:
            self._current_rank_plan().note_departure()

    def note_failure(self, node: Node, *, lost: bool) -> None:
        """A lost node returns under another id, so losses count against its host and address."""
        self._blocklist.strike(_machine(node) if lost else node.id, self._context.now)

    def block_if_due(self, node: Node) -> bool:
        """Takes a node off work if it keeps failing and the job can do without it."""
        context, membership = self._context, self._context.membership
        for_s = self._blocked_until(node) - context.now
        others = len(membership.active) - len(membership.draining) - 1
        if for_s <= 0 or node.id not in membership.active or others < context.settings.min_nodes:
            return False
        self.free_ranks(node)
        membership.deactivate(node)
        self._log_blocked(node, for_s)
        return True

    def note_arrival(self, node: Node) -> None:
        for_s = self._blocked_until(node) - self._context.now
        if for_s > 0 and len(self._context.membership.active) >= self._context.settings.min_nodes:
            self._log_blocked(node, for_s)

    def promotable(self) -> list[Node]:
        """The spares for which there is room. Blocked ones serve only to reach the minimum."""
        context, membership = self._context, self._context.membership
        if not membership.spares:
            return []
        working = len(membership.active) - sum(
            node in membership.active for node in membership.draining
        )
        room = context.settings.max_nodes - working
        ready: list[Node] = []
        blocked: list[Node] = []
        most = context.settings.max_workers
        free = most - self._active_capacity() if most else math.inf
        for node in membership.spares.values():
            if len(ready) >= room:
                break
            if node.drain_signal is None and not node.workers and node.size <= free:
                free -= node.size
                (blocked if self._blocked_until(node) > context.now else ready).append(node)
        if blocked:
            self._unblock.set(min(map(self._blocked_until, blocked)))
        return ready + blocked[: max(context.settings.min_nodes - working - len(ready), 0)]

    def capacity(self) -> int:
        """How many workers a launch would start."""
        return self._active_capacity() + sum(node.size for node in self.promotable())

    def shortfall(self) -> str:
        """Who came, and how many are missing."""
        context = self._context
        nodes = [node for node in context.membership.nodes.values() if node.drain_signal is None]
        names = [f"{node.host} at {node.address}" for node in nodes[:8]]
        more = f" and {len(nodes) - 8} more" if len(nodes) > 8 else ""
        came = f"({', '.join(names)}{more})"
        needed = context.settings.min_nodes
        if len(nodes) < needed:
            return f"{len(nodes)} of {needed} nodes came {came}; {needed - len(nodes)} missing"
        workers = (
            self.capacity() if context.settings.max_workers else len(context.membership.workers)
        )
        state = "came" if context.generation < 0 else "is left" if workers == 1 else "are left"
        if workers >= context.min_workers:
            return f"{count(workers, 'worker')} {state} {came}, and the script's mesh needs more"
        return (
            f"{count(workers, 'worker')} of the {context.min_workers} needed {state} {came};"
            f" {context.min_workers - workers} missing"
        )

    def _active_capacity(self) -> int:
        active = self._context.membership.active.values()
        return sum(node.size for node in active if node.drain_signal is None)

    def _promote(self) -> None:
        for node in self.promotable():
            self._context.membership.activate(node)
            self._vacant[node] = None

    def _current_rank_plan(self) -> RankPlan:
        context = self._context
        if self._rank_plan is None or self._rank_plan[0] != context.generation:
            self._rank_plan = context.generation, RankPlan(context.membership)
        return self._rank_plan[1]

    def _add_worker(self, node: Node, local_rank: int, rank: int) -> Worker:
        context = self._context
        self._serial += 1
        worker = Worker(f"{context.term}.{self._serial}", node, local_rank, rank, context.now)
        context.membership.add_worker(worker)
        del node.vacancies[local_rank]
        return worker

    def _spawn(
        self, worker: Worker, world_size: int, node_rank: int, nodes: int, *, elastic: bool
    ) -> None:
        context, node = self._context, worker.node
        master = self._master or node
        spawn = Spawn(
            worker.id,
            worker.local_rank,
            worker.rank,
            world_size,
            node_rank,
            nodes,
            node.address,
            master.address,
            master.join.store_port,
            context.restarts,
            elastic,
            self._endpoints,
            self._checkpoint,
            node.size,
        )
        context.send(node, spawn)

    def _blocked_until(self, node: Node) -> float:
        if self._context.settings.max_workers:  # Whoever places the nodes chooses among them.
            return -math.inf
        return max(self._blocklist.until(node.id), self._blocklist.until(_machine(node)))

    def _log_blocked(self, node: Node, for_s: float) -> None:
        strikes = max(self._blocklist.strikes(node.id), self._blocklist.strikes(_machine(node)))
        self._context.log(NodeBenched(node.host, strikes, round(for_s, 1)))


def _machine(node: Node) -> str:
    return f"{node.host}/{node.join.address}"
