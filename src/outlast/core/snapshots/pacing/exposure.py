"""How many steps it would cost if a worker failed now, or a node."""

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.snapshots.snapshot import Snapshot
from outlast.core.snapshots.tracker import SnapshotTracker


class Exposure:
    def __init__(self, context: Context, snapshots: SnapshotTracker) -> None:
        self._context = context
        self._snapshots = snapshots
        self._shards: dict[Worker, int] = {}
        self._members: list[Worker] = []
        # Whether the survivors would have the whole state, whichever worker or node were lost.
        self._covers: tuple[bool, bool] | None = None

    def on_shard_held(self, worker: Worker, shard: int) -> None:
        if self._members is not self._snapshots.members:
            self._members, self._shards = self._snapshots.members, {}
        self._shards[worker], self._covers = shard, None

    @property
    def relies_on_snapshots(self) -> bool:
        """Whether some failure that a snapshot can outlive would go back to the last one."""
        if (covers := self._survivors_cover()) is None:
            return False
        several = len(self._context.membership.active) > 1
        copied = several and self._context.settings.snapshot_copies > 0
        return not covers[0] or (copied and not covers[1])

    def steps_at_risk(self, step: int) -> tuple[int, int]:
        """For the worst worker and the worst node. Each counts the step that is under way."""
        kept, checkpoint = self._snapshots.kept, self._snapshots.writer.checkpoints.resumable()
        whole = [snapshot for snapshot in (kept.latest, kept.fallback) if snapshot is not None]
        copied = [s for s in whole if all(len(nodes) > 1 for nodes in s.holders.values())]

        def since(snapshots: list[Snapshot]) -> int:
            saved = [checkpoint.step if checkpoint else 0, *(s.version.step for s in snapshots)]
            return max(step - max(saved), 0) + 1

        of_worker, of_node = self._survivors_cover() or (False, False)
        return 1 if of_worker else since(whole), 1 if of_node else since(copied)

    def _survivors_cover(self) -> tuple[bool, bool] | None:
        """None until every member has said what it holds."""
        members = self._snapshots.members
        if members is not self._members or not members or len(self._shards) < len(members):
            return None
        if self._covers is None:
            holders: dict[int, list[Worker]] = {}
            for worker, shard in self._shards.items():
                holders.setdefault(shard, []).append(worker)
            # Nothing frees a survivor from a collective of a group that the script has made.
            freed = not self._context.script.own_group
            self._covers = (
                freed and all(len(workers) > 1 for workers in holders.values()),
                freed and all(len({w.node for w in workers}) > 1 for workers in holders.values()),
            )
        return self._covers
