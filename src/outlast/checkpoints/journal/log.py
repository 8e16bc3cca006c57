"""A run's journal: numbered files, each created only if absent. It is the catalog and the fence.

Every takeover, commit and deletion claims the next number. A leader that has been deposed finds its
next number taken, so it can change nothing.

Now and then the leader appends a summary of the whole state, and removes the records before the
previous summary. So a damaged summary loses nothing. It never removes a ``Leader`` record, because
that is the one which has taken a deposed leader's next number.
"""

import contextlib
import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

from outlast.checkpoints import checksummed
from outlast.checkpoints.journal.records import Change, Leader, Record
from outlast.checkpoints.journal.state import JournalState
from outlast.errors import CheckpointError, OutlastError
from outlast.protocol.entries import CatalogEntry
from outlast.storage.base import Storage

JOURNAL = "journal"
_SLOT = re.compile(r"(\d{10})\.json")
SUMMARY_EVERY = 128  # Records, or twice as many as there are checkpoints.


class Fenced(OutlastError):
    """Another coordinator has taken the run."""


class RunFolderGone(OSError):
    """The run's folder has been deleted, or its path leads to another run's."""


class Summary(Record, tag="summary"):
    state: JournalState


JournalRecord = Change | Summary


class Journal(JournalState):
    """``refresh`` reads the new records."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage
        self.length = 0
        self._summarized_at = 0
        # The leader's record and the last one, to recognise this journal by.
        self._known_records: dict[str, tuple[int, bytes]] = {}
        self._unconfirmed: JournalRecord | None = None

    def refresh(self) -> None:
        if slots := self._new_slots():
            self._read(slots)

    def skim(self, term: int) -> None:
        """Learns only who leads: it reads that term's record, and the last few."""
        slots = self._new_slots()
        self._read(sorted({*slots[-8:], *{term}.intersection(slots)}))
        self.damage.clear()

    def _slots(self) -> list[int]:
        matches = map(_SLOT.fullmatch, self.storage.names(JOURNAL))
        return sorted(int(match[1]) for match in matches if match)

    def _new_slots(self) -> list[int]:
        return [slot for slot in self._slots() if slot > self.length]

    def _read(self, slots: list[int]) -> None:
        with ThreadPoolExecutor(16) as pool:
            read = map if self.storage.is_local else pool.map
            for slot, data in zip(slots, read(self._read_if_there, slots), strict=True):
                if data is not None:
                    self._decode_and_apply(slot, data, self.storage.locate(_path(slot)))
                elif slot not in (now := self._new_slots()):  # A summary has replaced it since.
                    return self._read(now)
        return None

    def _decode_and_apply(self, slot: int, data: bytes, where: str) -> None:
        """Raises at a record of a newer format, so this release never appends after one."""
        if slot != self.length + 1:
            self.damage.append(f"{self.storage.locate(_path(self.length + 1))} is missing")
        try:
            record = checksummed.decode(data, JournalRecord, where)
        except CheckpointError as error:
            self.damage.append(str(error))
            self.length = slot
        else:
            self._advance(slot, record, data)

    def _advance(self, slot: int, record: JournalRecord, data: bytes) -> None:
        self.length = slot
        if isinstance(record, Summary):
            vars(self).update(vars(record.state))
            self._summarized_at = slot
        else:
            self.apply(record, slot)
        # A new dict, since other threads read it.
        self._known_records = self._known_records | {
            "leader" if slot == self.term else "last": (slot, data)
        }

    def require_same_run(self) -> None:
        """Raises ``RunFolderGone`` unless storage still holds this journal. Thread-safe.

        Record numbers alone cannot fence a leader whose folder was replaced by another run's: its
        next number may be free there.
        """
        for which, (slot, known) in self._known_records.items():
            with contextlib.suppress(CheckpointError):  # Damage is no sign of another run.
                if (data := self._read_if_there(slot)) == known:
                    continue
                if data is None and which == "last" and self._slots()[-1:] > [slot]:
                    continue  # A summary has replaced it.
                if data is not None:
                    with contextlib.suppress(checksummed.NewerFormat):
                        checksummed.decode(data, JournalRecord, _path(slot))
                where = self.storage.location
                raise RunFolderGone(f"the run folder {where} has been deleted or replaced")

    def _read_if_there(self, slot: int) -> bytes | None:
        try:
            return self.storage.read(_path(slot))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def folder_of(self, entry: CatalogEntry) -> str:
        """Where a checkpoint is now. A leader may have died between its commit and the rename."""
        last = self.last_commit
        if last is not None and last.entry == entry and self.storage.names(last.staged):
            return last.staged
        return entry.folder

    def superseded(self) -> bool:
        """Whether someone has written past what this reader knows."""
        return bool(self._new_slots())

    def deposed(self) -> bool:
        """Whether the next record is a rival's. Safe beside an ``append`` in another thread."""
        term, path = self.term, _path(self.length + 1)
        try:
            record = checksummed.decode(self.storage.read(path), JournalRecord, path)
        except (FileNotFoundError, CheckpointError):
            return False
        except checksummed.NewerFormat:
            return True
        return isinstance(record, Leader) and record.node != self.leaders.get(term)

    def append(self, record: JournalRecord) -> None:
        """Writes the next record, or raises ``Fenced`` if another leader has that number.

        After an ``OSError`` the record may or may not exist. The next call checks, so that it does
        not mistake our own record for a rival's.
        """
        self.require_same_run()
        if (unconfirmed := self._unconfirmed) is not None:
            data = checksummed.encode(unconfirmed)
            if self._read_if_there(self.length + 1) == data:
                self._advance(self.length + 1, unconfirmed, data)
        self._unconfirmed, data = record, checksummed.encode(record)
        created = self.storage.create(_path(self.length + 1), data)
        self._unconfirmed = None
        # To a standby that is far behind, a number may be free again because a summary has replaced
        # its record. What the standby has written there is harmless, since the summary follows it.
        if not created or (isinstance(record, Leader) and self._slots()[-1:] > [self.length + 1]):
            raise Fenced(f"another coordinator has taken over {self.storage.location}")
        self._advance(self.length + 1, record, data)

    def summarize_if_due(self) -> None:
        """For the leader. It bounds the number of records, however long the run."""
        previous = self._summarized_at
        if self.length - previous < max(SUMMARY_EVERY, 2 * len(self.entries)):
            return
        self.drop_needless()
        names = (field.name for field in dataclasses.fields(JournalState))
        self.append(Summary(JournalState(**{name: getattr(self, name) for name in names})))
        replaced = (slot for slot in self._slots() if slot < previous and slot not in self.leaders)
        with ThreadPoolExecutor(16) as pool:
            each = map if self.storage.is_local else pool.map
            list(each(self.storage.remove, map(_path, replaced)))


def _path(slot: int) -> str:
    return f"{JOURNAL}/{slot:010d}.json"
