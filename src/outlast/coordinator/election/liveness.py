"""Whether the run in a folder is live, as any machine that sees the folder can tell."""

import time
from enum import Enum, auto

from outlast.coordinator.election.lease import Lease, LeaseState, clock
from outlast.coordinator.mailbox import poll_interval_s
from outlast.storage.base import Storage

_PATIENCE_S = 10.0  # Someone is waiting for the answer, and may have a time limit.


class Liveness(Enum):
    NO_RUN = auto()  # Nothing has ever run in the folder.
    LIVE = auto()
    ENDED = auto()  # Its coordinator resigned: see ``journal.resigned``.
    CRASHED = auto()  # Its coordinator vanished, and none took over.
    UNKNOWN = auto()  # Not known until the lease is renewed, or runs out.


class RunObserver:
    """Follows a run, and writes nothing. Every method blocks, and may raise ``OSError``."""

    def __init__(self, storage: Storage) -> None:
        self._lease = Lease(storage, node="")
        self.journal = self._lease.journal
        self._vacant: tuple[int, float] | None = None  # The term that ended, and when we saw that.

    @property
    def leader_is_gone(self) -> bool:
        """At the last look the coordinator was gone, though another node may yet take over."""
        return self._vacant is not None and self._vacant[0] == self.journal.term

    def look(self) -> Liveness:
        with self.journal.storage.hurry(_PATIENCE_S):
            return self._look()

    def _look(self) -> Liveness:
        journal = self.journal
        holder = self._lease.observe()
        leader, length = journal.leader, journal.length
        if leader is None:
            return Liveness.NO_RUN
        if journal.resigned is not None and journal.resigned.exit_code is not None:
            return Liveness.ENDED
        # A leader that is suspended renews no lease, and yet may go on.
        if holder is LeaseState.HELD or (not journal.resigned and self._lease.is_locked(leader)):
            self._vacant = None
            return Liveness.LIVE
        if holder is LeaseState.UNKNOWN:
            return Liveness.UNKNOWN
        # The leader appends its resignation and then removes its lease file. If it did both after
        # we read the journal, the missing file would look like a crash, so read it again.
        journal.refresh()
        if journal.length != length:
            return self._look()
        if self._vacant is None or self._vacant[0] != journal.term:
            self._vacant = journal.term, clock()
        # Another node takes over once it, too, has watched the lease run out.
        if leader.job and clock() - self._vacant[1] < 2 * leader.lease_s:
            return Liveness.UNKNOWN
        return Liveness.CRASHED if journal.resigned is None else Liveness.ENDED

    def judge(self) -> Liveness:
        """Polls until the answer is known.

        That is at once on the machine of a live or a one-node run. Elsewhere a live run shows
        within a sixth of its ``--node-timeout``, and a crash within three times that timeout.
        """
        while (liveness := self.look()) is Liveness.UNKNOWN:
            time.sleep(poll_interval_s(self.journal.storage) / 2)
        return liveness
