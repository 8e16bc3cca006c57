"""Waiting for nodes: at the start, after a takeover, and whenever too few are left."""

from typing import Literal

from outlast.core.context import Context, JobResult
from outlast.core.membership.placement import Placement
from outlast.protocol.messages import Dismiss, Join, Say
from outlast.protocol.records import Waiting
from outlast.protocol.values import ExitCode

Succession = Literal["none", "handover", "crash"]


class Rendezvous:
    def __init__(self, context: Context, placement: Placement, succession: Succession) -> None:
        self._context = context
        self._placement = placement
        self.succession = succession  # Until the former coordinator's nodes have been waited for.
        self._heirs = self._heirs_joined = 0
        self._short = False
        self._contenders: dict[str, tuple[Join, float]] = {}

    @property
    def nodes(self) -> int:
        return len(self._context.membership.nodes) - len(self._context.membership.draining)

    @property
    def short(self) -> bool:
        settings = self._context.settings
        if settings.max_workers is None:
            return self.nodes < settings.min_nodes
        return self._placement.seats() < self._context.min_workers

    def contend(self, name: str, join: Join) -> None:
        """Its node rank is taken, perhaps by its own former self, which has yet to time out."""
        context, settings = self._context, self._context.settings
        patience_s = 1.1 * settings.node_timeout_s
        if join.stands_by:  # The holder may be using all its grace to save.
            patience_s += settings.shutdown_timeout_s
            text = f"node rank {join.node_rank} is taken; standing by for up to {patience_s:.0f} s"
            context.send_to(name, Say(text))
        self._contenders[name] = join, context.now + patience_s

    def see_off(self, name: str) -> None:
        """A contender that is told to stop has nothing to save."""
        if self._contenders.pop(name, None):
            self._context.send_to(name, Dismiss(ExitCode.STOPPED, "this node has left on request"))

    def withdraw(self, name: str) -> None:
        self._contenders.pop(name, None)

    def successful_contender(self) -> tuple[str, Join] | None:
        context = self._context
        for name, (join, deadline) in list(self._contenders.items()):
            holder = context.membership.holder_of(join.node_rank)
            if holder is None:
                del self._contenders[name]
                return name, join
            if context.reached("contender", deadline):
                del self._contenders[name]
                text = f"--node-rank {join.node_rank} is taken by {holder.host} at {holder.address}"
                code = ExitCode.STOPPED if join.stands_by else ExitCode.USAGE
                context.send_to(name, Dismiss(code, text))
        return None

    def remember(self, join: Join) -> None:
        """Takes up what a node recalls of earlier coordinators."""
        context, standing = self._context, join.standing
        context.restarts = max(context.restarts, standing.restarts)
        if not context.announced:
            context.generation = max(context.generation, standing.generation)
            self._heirs = max(self._heirs, standing.heirs)
            self._heirs_joined += standing.is_heir

    def awaits_heirs(self) -> bool:
        """They hold the newest state, so starting without them could lose steps."""
        settings = self._context.settings
        patience_s = max(settings.last_call_s, settings.node_timeout_s / 2)
        return self._heirs_joined < self._heirs and not self._context.due("heirs", patience_s)

    def is_complete(self) -> bool:
        """For a job that has its minimum: whether to wait for no more."""
        context, settings = self._context, self._context.settings
        return (
            self.nodes >= settings.max_nodes
            or context.generation >= 0
            or (
                settings.max_workers is not None and self._placement.seats() >= settings.max_workers
            )
            or context.due("last call", settings.last_call_s)
        )

    def wait_if(self, short: bool) -> bool:
        """Ends the job once it has been short of its minimum for ``--join-timeout``."""
        context, timeout_s = self._context, self._context.settings.join_timeout_s
        if not short:
            context.cancel("join")
        elif context.due("join", timeout_s):
            reason = f"JoinTimeout after {timeout_s:g} s: {self._placement.shortfall()}"
            context.end(JobResult(ExitCode.FAILED, reason, join_timeout=True))
        elif not self._short:
            context.log(Waiting(f"{self._placement.shortfall()}; waiting up to {timeout_s:g} s"))
        self._short = short
        return short
