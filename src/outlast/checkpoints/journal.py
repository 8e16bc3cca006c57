"""A run's journal: numbered files, each created only if absent. It is the catalog and the fence.

Every takeover, commit and deletion claims the next number. A leader that has been deposed finds its
next number taken, so it can change nothing.
"""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

from outlast.checkpoints import checksummed
from outlast.errors import CheckpointError, OutlastError
from outlast.protocol.decisions import Decision
from outlast.protocol.entries import CatalogEntry, ResumeRequest, Rewind
from outlast.protocol.hangs import HangLessons
from outlast.protocol.health import QuarantineEntry, Readmission, Strike
from outlast.protocol.values import StateVersion, Value
from outlast.storage.base import Storage

JOURNAL = "journal"
_SLOT = re.compile(r"(\d{10})\.json")


class Fenced(OutlastError):
    """Another coordinator has taken the run."""


class RunFolderGone(OSError):
    """The run's folder has been deleted, or its path leads to another run's."""


class LaunchCommand(Value, kw_only=True):
    """What a launch was asked to run."""

    program: str = ""  # As it was typed.
    is_function: bool = False  # A trainer's, whose config stands for the arguments.
    path: str = ""  # The program's file, and the hash of that.
    digest: str = ""
    arguments: dict[str, list[str]] = {}  # The values by flag; under "", those that follow none.
    settings: dict[str, str] = {}  # The launcher's, by flag.
    directory: str = ""
    run_dir: str = ""


class _Record(Value, tag_field="record", omit_defaults=False):
    pass


class Leader(_Record, tag="leader", kw_only=True):
    """A coordinator took the run. The number of this record is its term."""

    run_id: str
    node: str
    host: str
    pid: int
    machine: str  # The kernel's boot id.
    job: str  # Equal for the nodes of one job; empty for a job that takes no other node.
    address: str = ""
    port: int = 0
    lease_s: float
    launch: str = ""  # Passed on in a takeover, and new when the job is started again.
    checkpoint_dir: str | None = None
    recipe: LaunchCommand | None = None  # Only the first leader of a launch has it.


class Resigned(_Record, tag="resigned"):
    """The leader gave up its lease. With no exit code, the job goes on under another node."""

    exit_code: int | None
    reason: str = ""
    step: int | None = None  # The furthest that the workers were seen at, under @elastic.
    keeps_checkpoints: bool = False  # The script saves through Outlast, not by itself.


class Reserved(_Record, tag="reserved"):
    """A save writes straight into this folder, with no staging.

    That is so for every reported checkpoint, and for all on storage that cannot rename.
    """

    folder: str


class Committed(_Record, tag="committed"):
    entry: CatalogEntry
    staged: str
    displaces: bool = False  # A folder of that name existed, and is moved to aside/.
    rejected: list[str] = []  # Damaged checkpoints, which no longer count.


class Amended(_Record, tag="amended"):
    """A validation has ended: this is what the checkpoint's entry is now."""

    entry: CatalogEntry


class Deleted(_Record, tag="deleted"):
    name: str
    attempt: str
    folder: str


class Finished(_Record, tag="finished"):
    """The ``@elastic`` function ran to its end."""


class Struck(_Record, tag="struck"):
    strike: Strike
    time: float  # Seconds since 1970.


class Quarantined(_Record, tag="quarantined"):
    entry: QuarantineEntry


class Readmitted(_Record, tag="readmitted"):
    readmission: Readmission


class Decided(_Record, tag="decided"):
    decision: Decision


class Learned(_Record, tag="learned"):
    hangs: HangLessons


class Withdrawn(_Record, tag="withdrawn"):
    """An operator has taken a decision back."""

    decision: Decision


class Rewound(_Record, tag="rewound"):
    rewind: Rewind


JournalRecord = (
    Leader
    | Resigned
    | Reserved
    | Committed
    | Amended
    | Deleted
    | Finished
    | Struck
    | Quarantined
    | Readmitted
    | Decided
    | Learned
    | Withdrawn
    | Rewound
)


class Journal:
    """The state that results from applying the records. ``refresh`` reads the new ones."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.length = 0
        self.term = 0
        self.leader: Leader | None = None
        self.run_id = ""  # Unless the first record is lost.
        self.leaders: dict[int, str] = {}  # The node of each term.
        self.resigned: Resigned | None = None
        self.endings: dict[str, Resigned] = {}  # By launch.
        self.finished_at = 0  # The number of the record, unless a commit followed it.
        self.has_finished = False  # Likewise, and also of a script that reports checkpoints.
        self.recipe: LaunchCommand | None = None  # The latest launch's.
        self.first_recipe: LaunchCommand | None = None  # Of the first launch that committed.
        self.finishing_commands: list[LaunchCommand] = []  # Of the launches that finished the run.
        self.entries: dict[str, CatalogEntry] = {}
        self.undone: dict[str, CatalogEntry] = {}  # By a rewind. They are still stored.
        self.rewinds: list[Rewind] = []
        self.is_at_beginning = False  # A rewind has gone back there, and no commit has followed.
        self._lines: dict[str, tuple[CatalogEntry, ...]] = {}  # What counted beside an undone one.
        self.last_commit: Committed | None = None
        self.deleted: dict[str, Deleted] = {}  # Since the last commit, by folder.
        self.reserved: dict[str, bool] = {}  # By folder: whether it was committed.
        self.written_off: set[tuple[str, str]] = set()  # Folders with their attempts.
        self.decisions: list[Decision] = []
        self.strikes: list[Struck] = []
        self.quarantine: dict[str, QuarantineEntry] = {}  # By id.
        self.hang_lessons: HangLessons | None = None
        self.damage: list[str] = []
        self._committer: LaunchCommand | None = None  # Of the last commit.
        # The leader's record and the last one, to recognise this journal by.
        self._known_records: dict[str, tuple[int, bytes]] = {}
        self._unconfirmed: JournalRecord | None = None

    def refresh(self) -> None:
        if self.length and not self.superseded():
            return
        self._read(self._new_slots())

    def skim(self, term: int) -> None:
        """Learns only who leads: it reads that term's record, and the last few."""
        slots = self._new_slots()
        self._read(sorted({*slots[-8:], *{term}.intersection(slots)}))
        self.damage.clear()

    def _new_slots(self) -> list[int]:
        matches = map(_SLOT.fullmatch, self.storage.names(JOURNAL))
        return sorted(slot for m in matches if m and (slot := int(m[1])) > self.length)

    def _read(self, slots: list[int]) -> None:
        paths = [_path(slot) for slot in slots]
        with ThreadPoolExecutor(16) as pool:
            read = map if self.storage.is_local else pool.map
            for slot, path, data in zip(slots, paths, read(self.storage.read, paths), strict=True):
                self._decode_and_apply(slot, data, self.storage.locate(path))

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
        self._apply(record)
        # A new dict, since other threads read it.
        self._known_records = self._known_records | {
            "leader" if slot == self.term else "last": (slot, data)
        }

    def require_same_run(self) -> None:
        """Raises ``RunFolderGone`` unless storage still holds this journal. Thread-safe.

        Record numbers alone cannot fence a leader whose folder was replaced by another run's: its
        next number may be free there.
        """
        for slot, known in self._known_records.values():
            with contextlib.suppress(CheckpointError):  # Damage is no sign of another run.
                if (data := self._read_if_there(slot)) == known:
                    continue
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

    @property
    def resume_requests(self) -> list[ResumeRequest]:
        return [rewind.request for rewind in self.rewinds if rewind.request]

    @property
    def abandoned(self) -> list[StateVersion]:
        return [rewind.abandoned for rewind in self.rewinds if rewind.abandoned]

    def line_to(self, entry: CatalogEntry) -> list[CatalogEntry]:
        """It and the stored checkpoints that came before it in its history, oldest first."""
        line = self._lines[entry.name] if entry.name in self.undone else (*self.entries.values(),)
        stored = {(each.name, each.attempt) for each in (self.undone | self.entries).values()}
        earlier = line[: line.index(entry)]
        return [*(each for each in earlier if (each.name, each.attempt) in stored), entry]

    def superseded(self) -> bool:
        """Whether someone has written past what this reader knows."""
        return self.storage.exists(_path(self.length + 1))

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
        if not created:
            raise Fenced(f"another coordinator has taken over {self.storage.location}")
        self._advance(self.length + 1, record, data)

    def _apply(self, record: JournalRecord) -> None:
        match record:
            case Leader():
                self.leader, self.term, self.resigned = record, self.length, None
                self.leaders[self.term] = record.node
                self.run_id = record.run_id if self.term == 1 else self.run_id
                self.recipe = record.recipe or self.recipe
            case Resigned():
                self.resigned = record
                # The deletions are done. If such a folder exists again, a user has put it back.
                self.deleted.clear()
                if record.exit_code == 0 and self._is_the_reporting_command():
                    self._note_finish()
                if self.leader is not None and record.exit_code is not None:
                    self.endings[self.leader.launch] = record
            case Reserved():
                self.reserved[record.folder] = False
            case Committed(entry=entry):
                for name in [*record.rejected, entry.name]:
                    if former := self.entries.pop(name, None) or self.undone.pop(name, None):
                        self.written_off.add((former.folder, former.attempt))
                self.entries[entry.name] = entry
                self.deleted.clear()
                if entry.folder in self.reserved:
                    self.reserved[entry.folder] = True
                self.last_commit, self.finished_at = record, 0
                self.has_finished, self.first_recipe = False, self.first_recipe or self.recipe
                self._committer, self.is_at_beginning = self.recipe, False
            case Amended(entry=entry):
                if (known := self.entries.get(entry.name)) and known.attempt == entry.attempt:
                    self.entries[entry.name] = entry
            case Deleted():
                for listed in (self.entries, self.undone):
                    if (known := listed.get(record.name)) and known.attempt == record.attempt:
                        del listed[record.name]
                self.deleted[record.folder] = record
            case Struck():
                self.strikes.append(record)
            case Quarantined():
                self.quarantine[record.entry.id] = record.entry
            case Readmitted(readmission=end):
                self.quarantine.pop(end.id, None)
                if end.by_command:
                    self.strikes = [each for each in self.strikes if each.strike.name != end.name]
            case Decided():
                self.decisions.append(record.decision)
            case Learned():
                self.hang_lessons = record.hangs
            case Withdrawn():
                self.decisions = [each for each in self.decisions if each != record.decision]
            case Rewound():
                self._rewind(record.rewind)
            case Finished():
                self.finished_at = self.length
                self._note_finish()

    def _rewind(self, rewind: Rewind) -> None:
        self._lines |= dict.fromkeys(self.entries, tuple(self.entries.values()))
        self.undone |= self.entries
        if (imported := rewind.imported) is not None:
            self.undone[imported.name], self.reserved[imported.folder] = imported, True
        self.entries = {name: self.undone.pop(name) for name in rewind.kept if name in self.undone}
        shared = 0 if imported else rewind.step  # Steps that the old and the new history share.
        self.decisions = [each for each in self.decisions if each.outlasts_rewind(shared)]
        self.finished_at, self.has_finished = 0, False
        self.is_at_beginning = not rewind.kept
        self.rewinds.append(rewind)

    def _is_the_reporting_command(self) -> bool:
        """Another command that exits 0, such as an evaluation, does not finish the run."""
        ours, theirs, last = self.recipe, self._committer, self.last_commit
        if ours is None or theirs is None or last is None or last.entry.kind != "files":
            return False
        return (ours.program, ours.arguments) == (theirs.program, theirs.arguments)

    def _note_finish(self) -> None:
        self.has_finished = True
        if self.recipe is not None and self.recipe not in self.finishing_commands[-1:]:
            self.finishing_commands.append(self.recipe)


def _path(slot: int) -> str:
    return f"{JOURNAL}/{slot:010d}.json"
