"""Waiting for nodes: before a launch, and whenever too few are left."""

from outlast.core.actions import Send
from outlast.core.context import Context
from outlast.core.membership.placement import Placement
from outlast.core.outcome import JobResult
from outlast.protocol.agent_messages import Dismiss, Join, Say
from outlast.protocol.health import QuarantineEntry
from outlast.protocol.records import Waiting
from outlast.protocol.values import ExitCode


class Rendezvous:
    def __init__(self, context: Context, placement: Placement) -> None:
        self._context = context
        self._placement = placement
        self._was_short = False
        self._contention = context.deadline()
        self._last_call = context.deadline()
        self._join = context.deadline()
        self._spare = context.deadline()
        self._contenders: dict[str, tuple[Join, float]] = {}

    @property
    def nodes(self) -> int:
        return self._context.membership.available

    @property
    def below_minimum(self) -> bool:
        settings = self._context.settings
        if settings.max_workers is None:
            return self.nodes < settings.min_nodes
        return self._placement.capacity() < self._context.min_workers

    def add_contender(self, name: str, join: Join) -> None:
        """The node's rank is taken, perhaps by its own last connection, which will time out."""
        context, settings = self._context, self._context.settings
        patience_s = 1.1 * settings.node_timeout_s
        if join.stands_by:  # The holder may be using all its grace to save.
            patience_s += settings.shutdown_timeout_s
            text = f"node rank {join.node_rank} is taken; standing by for up to {patience_s:.0f} s"
            context.actions.append(Send(name, Say(text)))
        self._contenders[name] = join, context.now + patience_s

    def dismiss_contender(self, name: str) -> None:
        """A contender that is told to stop has nothing to save."""
        if self._contenders.pop(name, None):
            self._context.actions.append(
                Send(name, Dismiss(ExitCode.STOPPED, "this node has left on request"))
            )

    def forget_contender(self, name: str) -> None:
        self._contenders.pop(name, None)

    def admit_contender(self) -> tuple[str, Join] | None:
        """Returns one whose node rank has come free. Sends away those that waited too long."""
        context = self._context
        for name, (join, deadline) in list(self._contenders.items()):
            holder = context.membership.holder_of(join.node_rank)
            if holder is None:
                del self._contenders[name]
                return name, join
            if self._contention.reached(deadline):
                del self._contenders[name]
                text = f"--node-rank {join.node_rank} is taken by {holder.host} at {holder.address}"
                code = ExitCode.STOPPED if join.stands_by else ExitCode.USAGE
                context.actions.append(Send(name, Dismiss(code, text)))
        return None

    def is_complete(self) -> bool:
        """Whether a job that has its minimum should start. Only its first launch waits."""
        context, settings = self._context, self._context.settings
        # Before a quarantined node is put to work, a spare gets the last call to come.
        quarantined = context.membership.quarantined.values() if settings.max_nodes > 1 else ()
        reserve = sum(not node.unfit for node in quarantined)
        return (
            (self.nodes >= settings.max_nodes and self.nodes - reserve >= settings.min_nodes)
            or context.generation >= 0
            or (
                settings.max_workers is not None
                and self._placement.capacity() >= settings.max_workers
            )
            or self._last_call.waited(settings.last_call_s)
        )

    def wait_if(self, short: bool) -> bool:
        """Ends the job once it has been short of its minimum for ``--join-timeout``."""
        context, timeout_s = self._context, self._context.settings.join_timeout_s
        if not short:
            self._join.cancel()
            self._spare.cancel()
        elif entry := self._unfit_but_needed:
            # A spare may be starting, or on its way back after a takeover.
            if context.settings.max_nodes == 1 or self._spare.waited(context.settings.last_call_s):
                context.outcome.fail(
                    f"the job cannot do without {entry.name}, which is quarantined: {entry.reason}."
                    " Run it on another machine, or let this one back with `outlast readmit`"
                )
        elif self._join.waited(timeout_s):
            reason = f"JoinTimeout after {timeout_s:g} s: {self._placement.shortfall()}"
            context.outcome.decide(JobResult(ExitCode.FAILED, reason, join_timeout=True))
        elif not self._was_short:
            context.log(Waiting(f"{self._placement.shortfall()}; waiting up to {timeout_s:g} s"))
        self._was_short = short
        if short and context.membership.quarantined:
            self._placement.call_up_reserve()
        return short

    @property
    def _unfit_but_needed(self) -> QuarantineEntry | None:
        """If a job of a fixed size has all its nodes and one is unfit, no other is expected."""
        context, settings = self._context, self._context.settings
        entries = (node.quarantine for node in context.membership.quarantined.values())
        unfit = [entry for entry in entries if entry is not None and entry.unfit]
        fixed = settings.min_nodes == settings.max_nodes and settings.max_workers is None
        needed = fixed and self.nodes < settings.min_nodes <= self.nodes + len(unfit)
        return unfit[0] if needed else None
