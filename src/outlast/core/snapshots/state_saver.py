"""Saves the state of quiesced workers before it can be lost, trying each way once."""

from outlast.core.context import Context
from outlast.core.nodes import Worker
from outlast.core.outcome import JobResult
from outlast.core.snapshots import restore_sources
from outlast.core.snapshots.tracker import SnapshotTracker
from outlast.protocol.messages import Quiesced


class StateSaver:
    def __init__(
        self, context: Context, snapshots: SnapshotTracker, quiesced: dict[Worker, Quiesced]
    ) -> None:
        """``quiesced`` is a live view: its owner keeps it up to date."""
        self._context = context
        self._snapshots = snapshots
        self._writer = snapshots.writer
        self._checkpoints = snapshots.writer.checkpoints
        self._quiesced = quiesced
        self._tried: set[tuple[object, ...]] = set()

    def begin(self) -> None:
        """A generation starts."""
        self._tried.clear()

    @property
    def unsaved(self) -> bool:
        """Whether workers or agents hold a state that no checkpoint has."""
        snapshots = self._snapshots
        whole = restore_sources.newest_whole(self._quiesced)
        newest = whole[0] if whole else snapshots.latest.version if snapshots.latest else None
        revised = self._checkpoints.last_problem and any(
            quiesced.revised for quiesced in self._quiesced.values()
        )
        return bool(revised) or (newest is not None and not self._stored(newest.step))

    def save(self, *, durable: bool) -> bool:
        """Takes the newest state one stage further: to memory, then with ``durable`` to storage.

        Returns whether nothing is left to try. ``unsaved`` then says whether it failed.
        """
        snapshots = self._snapshots
        if snapshots.staging or (durable and self._writer.writes):
            return False
        snapshot = snapshots.latest
        whole = restore_sources.newest_whole(self._quiesced)
        if whole is not None:
            version, holders = whole
            revised = any(self._quiesced[holder].revised for holder in holders)
            uncopied = snapshot is None or snapshot.version < version
            if durable and uncopied and not revised and self._stored(version.step):
                return True
            if (uncopied or revised) and self._first_try(version, durable, *holders):
                undivided = any(self._quiesced[holder].weights_revised for holder in holders)
                absent = restore_sources.absent_ranks(self._quiesced, holders)
                snapshots.request(
                    version, holders, durable=durable, undivided=undivided, absent=absent
                )
                return False
        if not durable or snapshot is None or self._stored(snapshot.version.step):
            return True
        if not (snapshot.durable and snapshot.version.copy) and self._first_try(snapshot.version):
            self._writer.write(snapshot)
            return False
        return True

    def fail(self, result: JobResult) -> None:
        """The job would have ended well, but its state is ``unsaved``."""
        problem = self._checkpoints.last_problem
        self._context.outcome.fail(f"{result.reason}, but its last checkpoint failed: {problem}")

    def _first_try(self, *attempt: object) -> bool:
        first = attempt not in self._tried
        self._tried.add(attempt)
        return first

    def _stored(self, step: int) -> bool:
        """Whether a checkpoint of this step would add nothing."""
        catalog, outcome = self._checkpoints.catalog, self._context.outcome
        good, last = catalog.latest(), catalog.latest(nonfinite=True)
        if last is None:
            return step == 0 and not outcome.finished
        ours = last.attempt.startswith(f"{self._context.term}.")
        return (good is not None and good.step >= step) or (ours and last.step == step)
