"""Asks nodes for their health checks, and judges the results.

A failed check is a node's own fault only if another node passes it. Otherwise the check is wrong,
or what it found is shared, as a full disk may be. A pass from before the failure proves nothing,
even if it arrives afterwards. So a few other nodes are checked anew, as controls.
"""

import itertools
from dataclasses import dataclass, field

from outlast.core.clock import Deadline
from outlast.core.context import Context
from outlast.core.health.quarantine import Quarantine
from outlast.core.nodes import Node
from outlast.protocol.agent_messages import Checked, CheckHealth
from outlast.protocol.health import CHECKS, Check

CONTROLS = 3
RECHECK_S = 60.0
_TRANSIENT: tuple[Check, ...] = ("disk", "memory")  # Their quarantine ends when the node passes.


@dataclass(slots=True)
class _Inquiry:
    """What is known of one check."""

    failing: dict[Node, str] = field(default_factory=dict)  # Those that have not been blamed.
    controls: set[Node] = field(default_factory=set)  # Those that have yet to answer.

    @property
    def is_open(self) -> bool:
        return bool(self.failing and self.controls)


@dataclass(slots=True)
class _Awaited:
    limit: Deadline
    calls: dict[Check, int] = field(default_factory=dict)


class HealthChecks:
    def __init__(self, context: Context, quarantine: Quarantine) -> None:
        self._context = context
        self._quarantine = quarantine
        self._inquiries = {check: _Inquiry() for check in CHECKS}
        self._awaited: dict[Node, _Awaited] = {}
        self._calls = itertools.count(1)
        self._suspects: set[Node] = set()  # Those whose checks after a failure are under way.
        self._recheck = context.deadline()

    @property
    def may_launch(self) -> bool:
        return not (self._is_inquiring or any(node.held for node in self._awaited))

    @property
    def delay_the_end(self) -> bool:
        """A job that has failed waits to learn if a node was the cause, unless it has no other."""
        suspects = any(self._has_peers or node.join.can_move for node in self._suspects)
        return suspects or self._is_inquiring

    def is_in_doubt(self, node: Node) -> bool:
        """Whether it has failed a check, and the controls have yet to answer."""
        return any(each.controls and node in each.failing for each in self._inquiries.values())

    def on_join(self, node: Node) -> None:
        """Its agent has begun the checks by itself. Only the user's must end before it works."""
        if node.join.awaits_command and not node.join.survivors:
            self._await(node, ("command",), 0)
            node.held = True

    def on_failure(self, node: Node, *, stepped: bool) -> None:
        """The checks run beside the recovery.

        But if a worker fails there again meanwhile, without having ``stepped``, the node gets no
        other until they have ended. It could otherwise use up all restarts before it is found out.
        """
        if node in self._suspects and self._has_peers and not stepped:
            node.held = True
        self.check(node)

    def check(self, node: Node) -> None:
        if node.join.check_limit_s and node.quarantine is None and node not in self._suspects:
            self._suspects.add(node)
            self._ask(node, CHECKS)

    def on_checked(self, node: Node, checked: Checked) -> None:
        result, awaited = checked.result, self._awaited.get(node)
        check, inquiry = result.check, self._inquiries[result.check]
        answers = awaited is not None and awaited.calls.get(check) == checked.call
        if result.wrong_results:
            self._quarantine.add(node, "wrong_results", result.problem)
        elif not result.problem:
            self._on_pass(node, check, as_control=answers and node in inquiry.controls)
        elif result.hardware and not self._has_peers:
            self._quarantine.add(node, check, result.problem)
        elif node.quarantine is None:
            inquiry.failing[node] = result.problem
            if not inquiry.controls:
                self._ask_controls(check)
        if awaited is not None and answers:
            inquiry.controls.discard(node)
            del awaited.calls[check]
            if not awaited.calls:
                self._stop_awaiting(node)

    def on_node_gone(self, node: Node) -> None:
        self._stop_awaiting(node)
        for inquiry in self._inquiries.values():
            inquiry.failing.pop(node, None)

    def advance(self) -> None:
        context = self._context
        for node in [node for node, each in self._awaited.items() if each.limit.expired]:
            self._stop_awaiting(node)  # An agent reports a check that hangs, so this is rare.
        for inquiry in self._inquiries.values():
            if inquiry.failing and not inquiry.controls and context.generation >= 0:
                self._warn(inquiry)
        if context.membership.quarantined:
            self._check_again()

    @property
    def _has_peers(self) -> bool:
        return len(self._context.membership.nodes) > 1

    @property
    def _is_inquiring(self) -> bool:
        return any(inquiry.is_open for inquiry in self._inquiries.values())

    def _on_pass(self, node: Node, check: Check, *, as_control: bool) -> None:
        inquiry, entry = self._inquiries[check], node.quarantine
        inquiry.failing.pop(node, None)
        if entry is not None and entry.cause == check and check in _TRANSIENT:
            self._quarantine.readmit(entry.id, f"it has enough free {check} again")
        if inquiry.controls and not as_control:
            return
        failing, inquiry.failing = inquiry.failing, {}
        inquiry.controls.clear()
        for other, problem in failing.items():
            if as_control:
                self._quarantine.add(other, check, problem)
            else:  # Its failure is older than this pass, and the cause may be gone for all.
                self._ask(other, (check,))
                other.held |= not other.workers

    def _ask_controls(self, check: Check) -> None:
        inquiry, nodes = self._inquiries[check], self._context.membership.nodes.values()
        sound = (n for n in nodes if not (n.quarantine or n.drain_signal or n in inquiry.failing))
        for node in itertools.islice((n for n in sound if n.join.check_limit_s), CONTROLS):
            inquiry.controls.add(node)
            self._ask(node, (check,))

    def _check_again(self) -> None:
        nodes = self._context.membership.quarantined.values()
        causes = ((node, node.quarantine and node.quarantine.cause) for node in nodes)
        due = [(node, check) for node, cause in causes for check in _TRANSIENT if check == cause]
        if due and self._recheck.waited(RECHECK_S):
            self._recheck.set(self._context.now + RECHECK_S)
            for node, check in due:
                self._ask(node, (check,))

    def _warn(self, inquiry: _Inquiry) -> None:
        node, problem = next(iter(inquiry.failing.items()))
        why = "no other node has passed that check" if self._has_peers else "it is the only node"
        self._context.warn(f"on {node.host}, {problem}. It is not quarantined, as {why}")

    def _ask(self, node: Node, checks: tuple[Check, ...]) -> None:
        call = next(self._calls)
        self._context.send(node, CheckHealth(checks, call))
        self._await(node, checks, call)

    def _await(self, node: Node, checks: tuple[Check, ...], call: int) -> None:
        awaited = self._awaited.setdefault(node, _Awaited(self._context.deadline()))
        awaited.calls |= dict.fromkeys(checks, call)
        awaited.limit.set(self._context.now + node.join.check_limit_s)

    def _stop_awaiting(self, node: Node) -> None:
        if awaited := self._awaited.pop(node, None):
            awaited.limit.cancel()
        node.held = False
        self._suspects.discard(node)
        for inquiry in self._inquiries.values():
            inquiry.controls.discard(node)
