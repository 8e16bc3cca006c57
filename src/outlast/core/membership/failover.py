"""Carries a job over from one coordinator to the next.

A coordinator keeps nothing of the membership on disk. It leaves each agent a ``FailoverState``,
and its successor pieces the job together from what the agents say as they join it.
"""

from typing import Literal

from outlast.core.context import Context
from outlast.core.nodes import Node
from outlast.protocol.agent_messages import FailoverState

Succession = Literal["none", "handover", "crash"]  # How the previous coordinator went.


class Failover:
    def __init__(self, context: Context, succession: Succession) -> None:
        self._context = context
        self.succession = succession  # It becomes "none" once the previous members are back.
        # The working nodes but the coordinator's own, once this coordinator has begun a generation.
        self._members: set[str] | None = None
        self._previous_members = self._rejoined = 0
        self._rejoin = context.deadline()

    @property
    def in_progress(self) -> bool:
        return self.succession != "none"

    def on_join(self, node: Node) -> None:
        """Takes up what the node recalls of earlier coordinators."""
        context, recalled = self._context, node.join.failover
        context.script.declares_elastic |= node.join.declared
        context.script.attached |= node.join.attach
        context.script.reports |= node.join.reporting
        context.script.own_group |= recalled.own_group
        context.restarts = max(context.restarts, recalled.restarts)
        if self._members is None:
            context.generation = max(context.generation, recalled.generation)
            self._previous_members = max(self._previous_members, recalled.members)
            self._rejoined += recalled.is_member
        self._send_state(node)

    def awaits_previous_members(self) -> bool:
        """They hold the newest state, so starting without them could lose steps."""
        settings = self._context.settings
        patience_s = max(settings.last_call_s, settings.node_timeout_s / 2)
        return self._rejoined < self._previous_members and not self._rejoin.waited(patience_s)

    def complete(self) -> Succession:
        """Returns how the previous coordinator went, the first time only."""
        succession, self.succession = self.succession, "none"
        return succession

    def working_nodes(self) -> list[Node]:
        """The nodes that ran workers. After a takeover, only their own records show that."""
        membership = self._context.membership
        if self._members is not None:
            return list(membership.active.values())
        return [node for node in membership.nodes.values() if node.join.failover.is_member]

    def announce_generation(self, working: list[Node]) -> None:
        self._members = {node.id for node in working} - {self._context.own_node}
        for node in self._context.membership.nodes.values():
            self._send_state(node)

    def _send_state(self, node: Node) -> None:
        context = self._context
        if self._members is not None:
            members = len(self._members), node.id in self._members
            counts, own_group = (context.generation, context.restarts), context.script.own_group
            context.send(node, FailoverState(*counts, *members, node.address, own_group))
