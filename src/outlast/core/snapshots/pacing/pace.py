"""How often to take snapshots, unless ``--snapshot-every`` says: as often as costs 1% of the time.

Where survivors can restore a failed worker, snapshots are only a net. They then go by the clock,
and all the time that one takes counts as its cost. Otherwise every step since the last one is at
stake. They then go by steps, down to every step, and by the cost that ``cost`` measures.
"""

import math

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.snapshots.pacing.cost import StepHistory, Taken, reach
from outlast.core.snapshots.pacing.exposure import Exposure
from outlast.core.snapshots.snapshot import Snapshot
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.protocol.messages import (
    Heartbeat,
    ShardHeld,
    SnapshotInterval,
    StepCadence,
    WorkerMessage,
)
from outlast.protocol.values import StateVersion

SNAPSHOT_SHARE = 0.01  # Of training time.
SNAPSHOT_MIN_INTERVAL_S = 2.0  # For those that go by the clock.
_INTERVAL_PER_RANK_S = 0.001  # The coordinator's work for a snapshot grows with the ranks.
_LEAST_COST_S = 0.001
_COLD_SNAPSHOTS = 2  # Each node's first two fault their buffers in.
# The first snapshots come fast, whatever they cost. One unlucky sample would otherwise put the next
# one off for long.
_FIRST_SAMPLES = 3
_FIRST_SNAPSHOTS = 12
_FEW_CLEAN_STEPS = 16  # Enough, if they show that snapshots may come as fast as they can.
_MANY_CLEAN_STEPS = 64  # Otherwise a smaller error may yet show it.
_TOLERANCE = 0.1  # A smaller change is not worth telling the workers.
_MEASURE_EVERY_S = 0.01  # For each step in the history, so that measuring stays cheap.


class SnapshotPace:
    def __init__(self, context: Context, snapshots: SnapshotTracker) -> None:
        self._context = context
        self._snapshots = snapshots
        self._exposure = Exposure(context, snapshots)
        self.cadence: StepCadence | None = None  # If they go by steps.
        self.interval_s = SNAPSHOT_MIN_INTERVAL_S  # The same in time, if they do.
        self.counted: Snapshot | None = None  # The last one that it has looked at.
        self.counted_at = context.now
        self._members: list[Worker] = []
        self._history = StepHistory()
        self._taken = 0  # By groups of this size.
        self._has_samples = False
        self._clean_steps = 0
        self._busy_s: float | None = None
        self._measured_s = math.inf
        self._measured_at = -math.inf
        self._has_news = False
        self._told_s = 0.0

    @property
    def snapshot_steps(self) -> int | None:
        """Between two snapshots, if they go by steps."""
        cadence = self._context.settings.snapshot_every or self.cadence
        return cadence.steps if cadence else None

    def steps_at_risk(self, step: int) -> tuple[int, int]:
        return self._exposure.steps_at_risk(step)

    def on_message(self, worker: Worker, message: WorkerMessage) -> None:
        if isinstance(message, ShardHeld):
            self._exposure.on_shard_held(worker, message.shard)
        elif isinstance(message, Heartbeat) and message.timed:
            self.follow_group()
            if message.generation in (-1, self._context.generation):
                self._history.steps.extend(message.timed)
                self._has_news = True

    def follow_group(self) -> None:
        """What it has learnt of one group holds for the next, if that has the same size."""
        members = self._snapshots.members
        if members is self._members or not members:
            return
        if len(members) != len(self._members):
            self._taken, self._measured_s, self.cadence = 0, math.inf, None
            self._has_samples = False
        self._members, self._history, self._told_s = members, StepHistory(), 0.0

    def advance(self) -> None:
        context, snapshots = self._context, self._snapshots
        if context.settings.snapshot_every is not None or not snapshots.members:
            return
        self.follow_group()
        latest = snapshots.latest
        if latest is not None and latest is not self.counted and not snapshots.copier.busy:
            self._count(latest)
        elif not self._has_news:
            return
        if self._busy_s is not None:
            self._update(self._busy_s)

    def _count(self, snapshot: Snapshot) -> None:
        context, version = self._context, snapshot.version
        self.counted, self.counted_at = snapshot, context.now
        if version != StateVersion(context.term, context.generation, version.step):
            return  # It tells nothing of this group's steps.
        self._busy_s = max(snapshot.cost_s + snapshot.copy_s, _LEAST_COST_S)
        typical = self._taken >= _COLD_SNAPSHOTS and not snapshot.durable
        self._history.taken.append(Taken(version.step, self._busy_s, typical))
        self._taken += 1

    def _update(self, busy_s: float) -> None:
        context = self._context
        self._has_news = False
        least_s = _INTERVAL_PER_RANK_S * len(self._members)
        if not (self._exposure.relies_on_snapshots and self._history.steps):
            if self.cadence is None:
                self.interval_s = max(busy_s / SNAPSHOT_SHARE, SNAPSHOT_MIN_INTERVAL_S, least_s)
            interval_s = self.interval_s
        else:
            step_s = self._history.step_s()
            steps = max(self._steps_between(busy_s, step_s), int(least_s / step_s))
            if self.cadence is None or _differ(steps, self.cadence.steps):
                last = self._history.taken[-1].step if self._history.taken else 0
                self.cadence = StepCadence(steps, last)
            self.interval_s = self.cadence.steps * step_s
            interval_s = self.interval_s - 0.9 * step_s  # A framework asks in the midst of a step.
        if not context.script.is_elastic and _differ(interval_s, self._told_s):
            self._told_s = interval_s
            context.tell(self._members[0], SnapshotInterval(interval_s))

    def _steps_between(self, busy_s: float, step_s: float) -> int:
        def within_budget(cost_s: float) -> int:
            return math.ceil(max(cost_s, _LEAST_COST_S) / SNAPSHOT_SHARE / step_s)

        surely = within_budget(busy_s)
        if surely == 1:
            return 1
        self._measure()
        probing = reach(busy_s, step_s) + 2  # It leaves two steps that no snapshot overlaps.
        if not self._has_samples:
            return min(probing, surely)
        steps, least = within_budget(min(self._measured_s, busy_s)), math.ceil(busy_s / step_s)
        if self._clean_steps < (_FEW_CLEAN_STEPS if steps <= least else _MANY_CLEAN_STEPS):
            least = probing
        return min(max(steps, least), surely)

    def _measure(self) -> None:
        now, snapshots = self._context.now, self._snapshots
        if now < self._measured_at + _MEASURE_EVERY_S * len(self._history.steps):
            return
        under_way = (s for s in (snapshots.latest, *snapshots.staging.values()) if s is not None)
        until = min((s.version.step for s in under_way if s is not self.counted), default=math.inf)
        found = self._history.measure(until)
        self._measured_at, self._clean_steps = now, found.clean_steps
        self._measured_s = self._measured_s if found.cost_s is None else found.cost_s
        self._has_samples |= found.samples >= _FIRST_SAMPLES or self._taken >= _FIRST_SNAPSHOTS


def _differ(new: float, old: float) -> bool:
    return abs(new - old) > _TOLERANCE * old
