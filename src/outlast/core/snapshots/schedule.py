"""When a save that goes by the clock is due. The workers start those that go by steps."""

from outlast.core.context import Context
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.core.snapshots.writer import SnapshotWriter
from outlast.protocol.messages import Purpose

SNAPSHOT_SHARE = 0.01  # Of training time, unless --snapshot-every says otherwise.
SNAPSHOT_MIN_INTERVAL_S = 2.0


class TimedSaves:
    """It outlasts generations, so that frequent failures cannot put a checkpoint off for ever."""

    def __init__(self, context: Context, snapshots: SnapshotTracker, writer: SnapshotWriter):
        self._context = context
        self._snapshots = snapshots
        self._writer = writer
        self._checkpoint = context.deadline()
        self._snapshot = context.deadline()

    def take_due(self, *, stepping: bool) -> list[Purpose]:
        """The saves to make at the next step. ``stepping`` means that every rank has made one."""
        snapshots, writing = self._snapshots, self._writer.writes
        due: list[Purpose] = []
        has_room = snapshots.kept.fallback is None  # For a snapshot. A checkpoint makes room.
        if snapshots.redo is not None and (has_room or snapshots.redo != "snapshot"):
            due.append(snapshots.redo)
            snapshots.redo = None
        idle = stepping and not snapshots.staging
        every_s = self._context.settings.checkpoint_every.seconds
        if every_s and self._checkpoint.waited(every_s) and idle and not writing:
            self._checkpoint.set(self._context.now + every_s)
            self._snapshot.cancel()
            due.append("checkpoint")
        every_s = self._snapshot_interval_s()
        if every_s and idle and self._snapshot.waited(every_s) and has_room and not writing:
            self._snapshot.cancel()
            due.append("snapshot")
        return due

    def _snapshot_interval_s(self) -> float | None:
        cadence, last = self._context.settings.snapshot_every, self._snapshots.latest
        if cadence is not None:
            return cadence.seconds
        return max(last.cost_s / SNAPSHOT_SHARE if last else 0, SNAPSHOT_MIN_INTERVAL_S)
