"""Tells the coordinator when this node's memory is about to run out."""

from outlast.agent import memory
from outlast.agent.workers.manager import WorkerManager
from outlast.core.health.gauge import Gauge
from outlast.protocol.agent_messages import MemoryLow, MemoryRecovered


class MemoryWatch:
    def __init__(self, workers: WorkerManager) -> None:
        self.alarm: MemoryLow | None = None  # While it lasts. A new coordinator must hear of it.
        self._gauge = Gauge()
        self._workers = workers
        self._kills = workers.oom.kills

    def check(self, now: float) -> MemoryLow | MemoryRecovered | None:
        """Call it once a second."""
        workers, children = self._workers, self._workers.children.values()
        gauge, (total_bytes, left_bytes) = self._gauge, memory.tightest_limit()
        if 2 * left_bytes < total_bytes:
            left_bytes = max(left_bytes - memory.own_promised_bytes(), 0)
        if not (children and all(child.has_stepped for child in children)):
            gauge.forget_trend()  # A worker that starts takes its memory fast, and then stops.
        if workers.oom.kills > self._kills:
            self._kills = workers.oom.kills
            gauge.rearm()
        # An elastic job saves from buffers that it has already. A framework may first gather its
        # weights in memory, which with Adam are a third of its state.
        save_bytes = workers.state_bytes / 3 * any(child.takes_snapshots for child in children)
        floor_bytes = memory.reserve_of(total_bytes) / 2 + min(save_bytes, total_bytes / 8)
        match gauge.read(now, left_bytes, total_bytes, floor_bytes):
            case "low":
                self.alarm = MemoryLow(left_bytes, total_bytes, left_bytes > save_bytes)
                return self.alarm
            case "over":
                self.alarm = None
                return MemoryRecovered()
        return None
