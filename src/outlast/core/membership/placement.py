"""Placement: which nodes work and which are spares, and starting workers on them."""

import itertools
import math

from outlast.core.context import Context
from outlast.core.health.checks import HealthChecks
from outlast.core.membership.failover import Failover
from outlast.core.membership.rank_plan import RankPlan
from outlast.core.nodes import Node, Worker
from outlast.protocol.agent_messages import Spawn
from outlast.protocol.records import WorkersLaunched
from outlast.wording import count


class Placement:
    def __init__(self, context: Context, failover: Failover, checks: HealthChecks) -> None:
        self._context = context
        self._failover = failover
        self._checks = checks
        self._needed_nodes = context.settings.min_nodes
        self._called_up = context.deadline()
        self._checkpoint: str | None = None  # What ${checkpoint} stands for in this launch.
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
        self._vacant = dict.fromkeys(filter(self._is_being_checked, vacant))
        node_ranks: dict[Worker, int] = {}
        for node in (n for n in vacant if n.drain_signal is None and n not in self._vacant):
            plan = self._current_rank_plan()
            node_rank = plan.node_rank(node)
            for local_rank in sorted(node.vacancies):
                worker = self._add_worker(node, local_rank, plan.rank(node, local_rank))
                plan.assign(worker)
                node_ranks[worker] = node_rank
        if not node_ranks:
            return []
        leaving = [node for node in membership.draining.values() if node.id in membership.active]
        expelled = (n for n in membership.quarantined.values() if n.id not in membership.active)
        workers = len(membership.workers) - sum(len(n.workers) for n in (*leaving, *expelled))
        world_size = max(workers, self._context.min_workers, *(w.rank + 1 for w in node_ranks))
        nodes = max(len(membership.active) - len(leaving), max(node_ranks.values()) + 1)
        for worker, node_rank in node_ranks.items():
            self._spawn(worker, world_size, node_rank, nodes, elastic=True)
        return list(node_ranks)

    @property
    def awaits_checks(self) -> bool:
        """Whether a replacement is due, and will start when its node's health checks have ended."""
        return any(map(self._is_being_checked, self._vacant))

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

    def can_spare(self, node: Node) -> bool:
        """Whether the job has its minimum without this node, counting the sound spares."""
        membership = self._context.membership
        if len(membership.nodes) <= self._needed_nodes:
            return False
        working = [n for n in membership.active.values() if n is not node and not n.drain_signal]
        spares = (n for n in membership.spares.values() if self._is_idle(n) and not n.quarantine)
        return self._suffice(working + [n for n in spares if not self._is_being_checked(n)])

    def note_needed(self, node: Node) -> None:
        assert node.quarantine is not None
        name = node.quarantine.name
        self._context.warn(f"{name} works in spite of its quarantine, as the job needs it")

    def stand_down(self, node: Node) -> None:
        """Makes a working node a spare."""
        membership = self._context.membership
        if node.id in membership.active:
            self.free_ranks(node)
            membership.deactivate(node)
        if node.stays:
            node.drain_signal, node.stays = None, False
            del membership.draining[node.id]

    def call_up_reserve(self) -> None:
        """The job is stuck for lack of workers, so its minimum is greater than its flags say.

        That happens when the script's mesh cannot use the workers that are left.
        """
        context, membership = self._context, self._context.membership
        idle = (node for node in membership.spares.values() if self._is_idle(node))
        if (
            any(idle)
            and not self.promotable()
            and not any(n.held for n in membership.nodes.values())
        ):
            working = sum(not node.drain_signal for node in membership.active.values())
            if self._needed_nodes <= working < context.settings.max_nodes:
                self._needed_nodes = working + 1
                self._called_up.set(context.now + 0.1)

    def promotable(self) -> list[Node]:
        """The spares for which there is room. Quarantined ones serve only to reach the minimum."""
        context, membership = self._context, self._context.membership
        if not membership.spares:
            return []
        working = len(membership.active) - sum(
            node in membership.active for node in membership.draining
        )
        room = context.settings.max_nodes - working
        ready: list[Node] = []
        reserve: list[Node] = []
        most = context.settings.max_workers
        free = most - self._active_capacity() if most else math.inf
        awaited = False
        for node in filter(self._is_idle, membership.spares.values()):
            if len(ready) >= room:
                break
            if self._is_being_checked(node):
                awaited = True
            elif node.quarantine is not None:
                reserve.append(node)
            elif node.size <= free:
                free -= node.size
                ready.append(node)
        if reserve and not awaited:
            staying = [node for node in membership.active.values() if node.drain_signal is None]
            for node in reserve:
                if len(ready) < room and node.size <= free and not self._suffice(staying + ready):
                    free -= node.size
                    ready.append(node)
        return ready

    def capacity(self) -> int:
        """How many workers a launch would start."""
        return self._active_capacity() + sum(node.size for node in self.promotable())

    def shortfall(self) -> str:
        """Who came, and how many are missing."""
        context = self._context
        present = [node for node in context.membership.nodes.values() if node.drain_signal is None]
        nodes = [node for node in present if not node.unfit]
        names = [f"{n.host} at {n.address}{' is quarantined' * n.unfit}" for n in present[:8]]
        more = f" and {len(present) - 8} more" if len(present) > 8 else ""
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

    def _suffice(self, nodes: list[Node]) -> bool:
        workers = sum(node.size for node in nodes)
        return len(nodes) >= self._needed_nodes and workers >= self._context.min_workers

    def _is_being_checked(self, node: Node) -> bool:
        return node.held or self._checks.is_in_doubt(node)

    @staticmethod
    def _is_idle(spare: Node) -> bool:
        return not (spare.drain_signal or spare.workers or spare.unfit)

    def _promote(self) -> None:
        for node in self.promotable():
            if node.quarantine is not None:
                self.note_needed(node)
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
