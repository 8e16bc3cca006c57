"""When a save that goes by the clock, or by a shortage, is due.

The workers start those that go by steps.
"""

from outlast.core.context import Context
from outlast.core.health.shortages import Shortages
from outlast.core.snapshots.pacing.pace import SNAPSHOT_MIN_INTERVAL_S, SnapshotPace
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.protocol.messages import Purpose


class TimedSaves:
    """It outlasts generations, so that frequent failures cannot put a checkpoint off for ever."""

    def __init__(
        self, context: Context, snapshots: SnapshotTracker, pace: SnapshotPace, shortages: Shortages
    ) -> None:
        self._context = context
        self._snapshots = snapshots
        self._pace = pace
        self._shortages = shortages
        self._asked_at: float | None = None  # For the last save, or else when training began.
        self._checkpoint = context.deadline()
        self._snapshot = context.deadline()

    def take_due(self, *, stepping: bool) -> list[Purpose]:
        """The saves to make at the next step. ``stepping`` means that every rank has made one."""
        snapshots, writing = self._snapshots, self._snapshots.writer.writes
        due: list[Purpose] = []
        has_room = snapshots.kept.fallback is None  # For a snapshot. A checkpoint makes room.
        if snapshots.redo is not None and (has_room or snapshots.redo != "snapshot"):
            due.append(snapshots.redo)
            snapshots.redo = None
        idle = stepping and not snapshots.staging
        every_s = self._context.settings.checkpoint_every.seconds
        is_time = bool(every_s and self._checkpoint.waited(every_s))
        if (is_time or self._shortages.wants_save) and idle and not writing:
            self._shortages.wants_save = False
            if every_s:
                self._checkpoint.set(self._context.now + every_s)
            self._snapshot.cancel()
            self._asked_at = self._context.now
            due.append("checkpoint")
        if idle and self._is_time_for_snapshot() and has_room and not writing:
            self._snapshot.cancel()
            self._asked_at = self._context.now
            due.append("snapshot")
        return due

    def _is_time_for_snapshot(self) -> bool:
        cadence, pace = self._context.settings.snapshot_every, self._pace
        if cadence is not None:
            return cadence.seconds is not None and self._snapshot.waited(cadence.seconds)
        if self._asked_at is None:
            self._asked_at = self._context.now
        # Where they go by steps, the clock steps in only if those have become far slower.
        every_s = max(pace.interval_s * (2 if pace.cadence else 1), SNAPSHOT_MIN_INTERVAL_S)
        return self._snapshot.reached(max(self._asked_at, pace.counted_at) + every_s)
