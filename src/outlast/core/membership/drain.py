"""Requests to stop: a node that is preempted drains, and when all do, the job stops."""

from outlast.core.context import Context
from outlast.core.membership.failover import Failover
from outlast.core.nodes import Node
from outlast.core.outcome import JobResult
from outlast.protocol.agent_messages import Drain
from outlast.protocol.records import StopRequested
from outlast.protocol.values import ExitCode


class Drains:
    def __init__(self, context: Context, failover: Failover) -> None:
        self._context = context
        self._failover = failover
        self._stop: JobResult | None = None  # What the latest drain would end the job with.

    def on_drain(self, node: Node, drain: Drain) -> None:
        context = self._context
        if not context.outcome.stopped and (drain.whole_job or node.stays or not node.drain_signal):
            host, by_command = drain.asked_on or node.host, bool(drain.asked_on)
            context.log(
                StopRequested(host, drain.signal, drain.whole_job, by_command, drain.reason)
            )
        node.drain_signal, node.stays = drain.signal, False
        context.membership.draining[node.id] = node
        cause = "outlast stop" if drain.asked_on else drain.reason or drain.signal
        self._stop = JobResult(ExitCode.STOPPED, f"stopped on request ({cause})")
        if drain.whole_job:
            context.outcome.decide(self._stop)
        self.stop_if_all_drain()

    def stop_if_all_drain(self) -> None:
        """Not during a failover: the nodes that have yet to join again may be staying."""
        membership = self._context.membership
        everyone = bool(membership.draining) and not membership.available
        if self._stop is not None and everyone and not self._failover.in_progress:
            self._context.outcome.decide(self._stop)
