"""Compares the ranks' rates, tells them the fastest, and names those that lag."""

import heapq
from collections.abc import Collection

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.protocol.batches import heartbeat_delay_s
from outlast.protocol.messages import FastestRate
from outlast.protocol.records import StragglerFound

STRAGGLER_BELOW = 0.8
COMPARE_EVERY_S = 0.25
NAME_AFTER_S = 3.0  # A rank must lag this long before the console names it.
NAMED_AT_ONCE = 16
NAME_AGAIN_AFTER_S = 600.0
_LARGE_JOB_TOLERANCE = 0.02  # A smaller change of the fastest rate is not worth telling all ranks.


class StragglerDetector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rates: dict[Worker, float] = {}
        self._slow_since: dict[Worker, float] = {}
        self._named_at: dict[Worker, float] = {}
        self._fastest = self._told = 0.0
        self._changed = False
        self._compare = context.deadline()

    def on_rate(self, worker: Worker, rate: float | None) -> None:
        self._changed = True
        if rate is None:
            self._rates.pop(worker, None)
        else:
            self._rates[worker] = rate

    def named(self) -> dict[int, float]:
        """By rank: the relative rates of a few that have lagged for long enough."""
        lagging = (
            (worker.rank, round(self._rates[worker] / self._fastest, 3))
            for worker, since in self._slow_since.items()
            if self._context.now - since >= NAME_AFTER_S and worker in self._rates
        )
        return dict(heapq.nsmallest(NAMED_AT_ONCE, lagging, key=lambda item: item[1]))

    def advance(self, members: Collection[Worker]) -> None:
        context = self._context
        delay_s = heartbeat_delay_s(len(members))
        if not self._changed or not self._compare.waited(max(COMPARE_EVERY_S, delay_s)):
            return
        self._compare.cancel()
        self._changed = False
        fastest = max(self._rates.values(), default=0.0)
        if fastest <= 0:
            return
        self._fastest = fastest
        if abs(fastest - self._told) > (_LARGE_JOB_TOLERANCE * self._told if delay_s else 0):
            self._told = fastest
            for worker in members:
                context.tell(worker, FastestRate(fastest))
        self._slow_since = {
            worker: self._slow_since.get(worker, context.now)
            for worker, rate in self._rates.items()
            if rate / fastest < STRAGGLER_BELOW
        }
        for worker, since in self._slow_since.items():
            named_at = self._named_at.get(worker, float("-inf"))
            if context.now - since >= NAME_AFTER_S and context.now - named_at > NAME_AGAIN_AFTER_S:
                self._named_at[worker] = context.now
                relative = self._rates[worker] / fastest
                context.log(StragglerFound(worker.rank, worker.node.host, round(relative, 3)))
