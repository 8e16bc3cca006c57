"""Saves the state of a group's parked workers before it can be lost, trying each way once."""

from outlast.core.checkpointing import restore_sources
from outlast.core.checkpointing.snapshots import Saves
from outlast.core.context import Context
from outlast.core.membership.nodes import Worker
from outlast.protocol.messages import Quiesced
from outlast.protocol.values import ExitCode


class SaveOnExit:
    def __init__(self, context: Context, saves: Saves, parked: dict[Worker, Quiesced]) -> None:
        """``parked`` is the group's own, which that keeps up to date."""
        self._context = context
        self._saves = saves
        self._parked = parked
        self._tried: set[tuple[object, ...]] = set()

    def begin(self) -> None:
        """A generation starts."""
        self._tried.clear()

    @property
    def unsaved(self) -> bool:
        """Whether workers or agents hold a state that no checkpoint has."""
        saves = self._saves
        whole = restore_sources.newest_whole(self._parked)
        newest = whole[0] if whole else saves.snapshot.stamp if saves.snapshot else None
        revised = saves.problem and any(parked.revised for parked in self._parked.values())
        return bool(revised) or (newest is not None and not self._stored(newest.step))

    def secure(self, *, durable: bool) -> bool:
        """Moves the newest state to memory, or on to storage. Returns whether that is over."""
        saves = self._saves
        if saves.capturing or (durable and saves.writing):
            return False
        snapshot = saves.snapshot
        whole = restore_sources.newest_whole(self._parked)
        if whole is not None:
            stamp, holders = whole
            revised = any(self._parked[holder].revised for holder in holders)
            uncopied = snapshot is None or snapshot.stamp < stamp
            if durable and uncopied and not revised and self._stored(stamp.step):
                return True
            if (uncopied or revised) and self._first_try(stamp, durable, *holders):
                undivided = any(self._parked[holder].reweighted for holder in holders)
                saves.capture(stamp, holders, durable=durable, undivided=undivided)
                return False
        if not durable or snapshot is None or self._stored(snapshot.stamp.step):
            return True
        if not (snapshot.durable and snapshot.stamp.copy) and self._first_try(snapshot.stamp):
            saves.write_snapshot()
            return False
        return True

    def _first_try(self, *attempt: object) -> bool:
        first = attempt not in self._tried
        self._tried.add(attempt)
        return first

    def _stored(self, step: int) -> bool:
        """Whether a checkpoint of this step would add nothing."""
        catalog, ending = self._saves.catalog, self._context.ending
        good, last = catalog.latest(), catalog.latest(nonfinite=True)
        if last is None:
            return step == 0 and (ending is None or ending.code != ExitCode.FINISHED)
        ours = last.attempt.startswith(f"{self._context.term}.")
        return (good is not None and good.step >= step) or (ours and last.step == step)
