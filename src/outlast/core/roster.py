"""A node's arrival in the job and its removal: each part that keeps track of nodes is told."""

from outlast.core.components import Components
from outlast.core.nodes import Node, Worker
from outlast.core.supervision.supervisor import Next, Supervisor
from outlast.protocol import records
from outlast.protocol.agent_messages import Dismiss, Drain, Join
from outlast.protocol.values import ExitCode


class Roster:
    def __init__(self, parts: Components) -> None:
        self._parts = parts
        self._context = parts.context

    def admit(self, name: str, join: Join) -> Node | None:
        """Returns None if the node must wait, because another has its node rank."""
        context, parts = self._context, self._parts
        if context.membership.holder_of(join.node_rank) is not None:
            parts.rendezvous.add_contender(name, join)
            return None
        node = Node(name, join, join.address)
        context.membership.add_node(node, context.own_node)
        context.log(records.NodeJoined(name, node.host, join.workers))
        parts.quarantine.on_join(node)
        parts.checks.on_join(node)
        parts.failover.on_join(node)
        parts.snapshots.inherit(node, join.held)
        return node

    def adopt_survivors(self, node: Node, supervisor: Supervisor) -> None:
        context = self._context
        for survivor in node.join.survivors:
            worker = Worker(survivor.worker, node, survivor.local_rank, survivor.rank, context.now)
            context.membership.add_worker(worker)
        supervisor.adopt(node)

    def check_can_save(self, worker: Worker, supervisor: Supervisor) -> Dismiss | None:
        """The worker has shown that the job saves checkpoints, so its node must be able to.

        Returns a dismissal if the node must leave.
        """
        node, outcome = worker.node, self._context.outcome
        if node.join.cannot_save:
            outcome.refuse(node.join.cannot_save)
        if node.join.sees_folder or worker.dismissed:
            return None
        reason = (
            f"{node.host} at {node.address} does not see the run folder that the coordinator"
            " sees, so its part of a checkpoint would be lost. Give every node a --run-dir on"
            " shared storage."
        )
        if supervisor.can_refuse_nodes:
            return Dismiss(ExitCode.USAGE, reason)
        outcome.refuse(reason)
        return None

    def on_lost(self, node: Node, reason: str, supervisor: Supervisor) -> None:
        self._context.log(records.NodeLeft(node.id, node.host, reason, lost=True))
        self._parts.failures.on_node_lost(node)
        if any(not worker.dismissed for worker in node.workers.values()):
            supervisor.on_node_lost(node, reason)
        self._remove(node, supervisor)

    def dismiss(self, node: Node, dismissal: Dismiss, supervisor: Supervisor) -> None:
        context = self._context
        reason = "it was drained" if node.drain_signal else dismissal.text.splitlines()[0]
        context.send(node, dismissal)
        context.log(records.NodeLeft(node.id, node.host, reason, lost=False))
        self._remove(node, supervisor)

    def relieve_quarantined(self, supervisor: Supervisor, *, running: bool) -> Next:
        """Takes quarantined nodes off their work, as far as the job can do without them.

        A node with workers is drained, so that nothing that only they hold is lost.
        """
        context, placement = self._context, self._parts.placement
        membership = context.membership
        for node in [n for n in membership.quarantined.values() if n.id in membership.active]:
            if node.unfit and not context.outcome.finished:
                self._expel(node, supervisor)
            elif node.drain_signal or context.outcome.decided or self._parts.failover.in_progress:
                continue
            elif not placement.can_spare(node):
                placement.note_needed(node)
            elif not node.workers:
                placement.stand_down(node)
            elif running:
                node.drain_signal, node.stays = "SIGTERM", True
                membership.draining[node.id] = node
                return supervisor.on_drain(node, Drain("SIGTERM"))
        return Next.CONTINUE

    def readmit(self, entry_id: str) -> None:
        quarantine = self._parts.quarantine
        if (entry := quarantine.entries.get(entry_id)) is not None:
            self._parts.strikes.forgive(entry.name)
            quarantine.readmit(entry_id, "outlast readmit was run", by_command=True)

    def remove_worker(self, worker: Worker) -> None:
        self._context.membership.remove_worker(worker)
        self._forget(worker)

    def _expel(self, node: Node, supervisor: Supervisor) -> None:
        """What its workers hold is not to be trusted, so the job takes them for lost at once."""
        workers = [worker for worker in node.workers.values() if not worker.dismissed]
        if workers:
            supervisor.on_node_lost(node, "it computes wrong results")
        for worker in workers:
            self._context.dismiss(worker, None, 0)
            supervisor.on_worker_lost(worker)
        self._parts.placement.stand_down(node)

    def _remove(self, node: Node, supervisor: Supervisor) -> None:
        parts, workers = self._parts, list(node.workers.values())
        parts.placement.free_ranks(node)
        self._context.membership.remove_node(node)
        for part in (
            parts.snapshots,
            parts.writer,
            parts.scans,
            parts.validations,
            parts.shortages,
        ):
            part.on_node_gone(node)
        parts.quarantine.on_node_gone(node)
        parts.checks.on_node_gone(node)
        for worker in workers:
            self._forget(worker)
            supervisor.on_worker_lost(worker)

    def _forget(self, worker: Worker) -> None:
        self._parts.hangs.forget(worker)
        self._parts.progress.forget(worker)
