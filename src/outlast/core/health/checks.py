"""Asks nodes for their health checks, and judges the results.

A failed check is a node's own fault only if another node passes it. Otherwise the check is wrong,
or what it found is shared, as a full disk may be. Before the first launch, all nodes have just been
checked. Later an old pass proves nothing, so a few other nodes are checked anew, as controls.
"""

from dataclasses import dataclass, field
from itertools import islice

from outlast.core.clock import Deadline
from outlast.core.context import Context
from outlast.core.health.quarantine import Quarantine
from outlast.core.nodes import Node
from outlast.protocol.agent_messages import CheckHealth
from outlast.protocol.health import CHECKS, Check, CheckResult

CONTROLS = 3
RECHECK_S = 60.0
_TRANSIENT: tuple[Check, ...] = ("disk", "memory")  # Their quarantine ends when the node passes.


@dataclass(slots=True)
class _Inquiry:
    """What is known of one check."""

    failing: dict[Node, str] = field(default_factory=dict)  # Those that have not been blamed.
    controls: set[Node] = field(default_factory=set)  # Those that have yet to answer.
    passed: set[Node] = field(default_factory=set)  # Before the first launch.


class HealthChecks:
    def __init__(self, context: Context, quarantine: Quarantine) -> None:
        self._context = context
        self._quarantine = quarantine
        self._inquiries = {check: _Inquiry() for check in CHECKS}
        self._awaited: dict[Node, tuple[set[Check], Deadline]] = {}
        self._failed: set[Node] = set()  # Those whose checks after a failure are under way.
        self._recheck = context.deadline()

    @property
    def may_launch(self) -> bool:
        waits = any(node.held for node in self._awaited)
        return not (waits or any(map(self.is_in_doubt, self._context.membership.active.values())))

    @property
    def delay_the_end(self) -> bool:
        """A job that has failed waits to learn whether a node was the cause."""
        open_cases = (each.controls and each.failing for each in self._inquiries.values())
        return self._has_peers and (bool(self._failed) or any(open_cases))

    def on_join(self, node: Node) -> None:
        """Its agent has begun the checks by itself. Only the user's must end before it works."""
        if node.join.awaits_command and not node.join.survivors:
            self._await(node, {"command"})
            node.held = True

    def on_failure(self, node: Node, *, stepped: bool) -> None:
        """The checks run beside the recovery.

        But if a worker fails there again meanwhile, without having ``stepped``, the node gets no
        other until they have ended. It could otherwise use up all restarts before it is found out.
        """
        if node in self._failed:
            node.held = self._has_peers and node.quarantine is None and not stepped
        else:
            self.check(node)

    def check(self, node: Node) -> None:
        if node.join.check_limit_s and node.quarantine is None and node not in self._failed:
            self._failed.add(node)
            self._ask(node, CHECKS)

    def on_result(self, node: Node, result: CheckResult) -> None:
        inquiry = self._inquiries[result.check]
        was_control = node in inquiry.controls
        if result.wrong_results:
            self._quarantine.add(node, "wrong_results", result.problem)
        elif not result.problem:
            self._on_pass(node, result.check, was_control=was_control)
        elif node.quarantine is None:
            inquiry.failing[node] = result.problem
            inquiry.passed.discard(node)
            if self._context.generation < 0 and inquiry.passed:
                self._blame(result.check)
            elif self._context.generation >= 0 and not inquiry.controls:
                self._ask_controls(result.check)
        inquiry.controls.discard(node)
        if node in self._awaited:
            self._awaited[node][0].discard(result.check)
            if not self._awaited[node][0]:
                self._stop_awaiting(node)

    def on_node_gone(self, node: Node) -> None:
        self._stop_awaiting(node)
        for inquiry in self._inquiries.values():
            inquiry.failing.pop(node, None)

    def is_in_doubt(self, node: Node) -> bool:
        """Whether it has failed a check, and the controls have yet to answer."""
        return any(each.controls and node in each.failing for each in self._inquiries.values())

    def advance(self) -> None:
        context = self._context
        if self._awaited:
            for node in [node for node, (_, limit) in self._awaited.items() if limit.expired]:
                self._stop_awaiting(node)  # An agent reports a check that hangs, so this is rare.
        for inquiry in self._inquiries.values():
            if inquiry.failing and not inquiry.controls and context.generation >= 0:
                self._warn(inquiry)
        if context.membership.quarantined:
            self._check_again()

    @property
    def _has_peers(self) -> bool:
        return len(self._context.membership.nodes) > 1

    def _on_pass(self, node: Node, check: Check, *, was_control: bool) -> None:
        inquiry, entry = self._inquiries[check], node.quarantine
        inquiry.failing.pop(node, None)
        if entry is not None and entry.cause == check and check in _TRANSIENT:
            self._quarantine.readmit(entry.id, f"it has enough free {check} again")
        if self._context.generation < 0:
            inquiry.passed.add(node)
        if was_control or self._context.generation < 0:
            self._blame(check)
        elif not inquiry.controls:  # Their failures are older, and the cause may be gone for all.
            failing, inquiry.failing = inquiry.failing, {}
            for other in failing:
                self._ask(other, (check,))

    def _blame(self, check: Check) -> None:
        inquiry = self._inquiries[check]
        for node, problem in inquiry.failing.items():
            self._quarantine.add(node, check, problem)
        inquiry.failing.clear()

    def _ask_controls(self, check: Check) -> None:
        inquiry, nodes = self._inquiries[check], self._context.membership.nodes.values()
        sound = (n for n in nodes if not (n.quarantine or n.drain_signal or n in inquiry.failing))
        for node in islice((node for node in sound if node.join.check_limit_s), CONTROLS):
            inquiry.controls.add(node)
            self._ask(node, (check,))

    def _check_again(self) -> None:
        nodes = self._context.membership.quarantined.values()
        due = [
            (n, c) for n in nodes for c in _TRANSIENT if n.quarantine and n.quarantine.cause == c
        ]
        if due and self._recheck.waited(RECHECK_S):
            self._recheck.set(self._context.now + RECHECK_S)
            for node, check in due:
                self._ask(node, (check,))

    def _warn(self, inquiry: _Inquiry) -> None:
        node, problem = next(iter(inquiry.failing.items()))
        why = "no other node has passed that check" if self._has_peers else "it is the only node"
        self._context.warn(f"on {node.host}, {problem}. It is not quarantined, as {why}")

    def _ask(self, node: Node, checks: tuple[Check, ...]) -> None:
        self._context.send(node, CheckHealth(checks))
        self._await(node, set(checks))

    def _await(self, node: Node, checks: set[Check]) -> None:
        awaited, limit = self._awaited.setdefault(node, (set(), self._context.deadline()))
        awaited |= checks
        limit.set(self._context.now + node.join.check_limit_s)

    def _stop_awaiting(self, node: Node) -> None:
        if entry := self._awaited.pop(node, None):
            entry[1].cancel()
        node.held = False
        self._failed.discard(node)
        for inquiry in self._inquiries.values():
            inquiry.controls.discard(node)
