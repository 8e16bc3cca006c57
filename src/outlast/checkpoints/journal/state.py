"""What a run's journal comes to, once its records are applied in order."""

from dataclasses import dataclass, field

from outlast.checkpoints.journal.records import (
    Amended,
    Change,
    Committed,
    Decided,
    Deleted,
    Finished,
    LaunchCommand,
    Leader,
    Learned,
    Quarantined,
    Readmitted,
    Reserved,
    Resigned,
    Rewound,
    Struck,
    Withdrawn,
)
from outlast.protocol.decisions import Decision
from outlast.protocol.entries import CatalogEntry, ResumeRequest, Rewind
from outlast.protocol.hangs import HangLessons
from outlast.protocol.health import QuarantineEntry
from outlast.protocol.values import StateVersion

_MAX_STRIKES = 1000  # The coordinator goes by no more.


@dataclass(eq=False)
class JournalState:
    """A summary stores it, so a field may be added with a default, but never renamed."""

    term: int = 0
    leader: Leader | None = None
    run_id: str = ""  # Unless the first record is lost.
    leaders: dict[int, str] = field(default_factory=dict)  # The node of each term.
    resigned: Resigned | None = None
    endings: dict[str, Resigned] = field(default_factory=dict)  # By launch.
    finished_at: int = 0  # The number of the record, unless a commit followed it.
    has_finished: bool = False  # Likewise, and also of a script that reports checkpoints.
    recipe: LaunchCommand | None = None  # The latest launch's.
    first_recipe: LaunchCommand | None = None  # Of the first launch that committed.
    # Of the launches that finished the run.
    finishing_commands: list[LaunchCommand] = field(default_factory=list)
    entries: dict[str, CatalogEntry] = field(default_factory=dict)
    # By a rewind. They are still stored.
    undone: dict[str, CatalogEntry] = field(default_factory=dict)
    rewinds: list[Rewind] = field(default_factory=list)
    is_rewound: bool = False  # No commit has followed the last rewind.
    # What counted beside an undone one.
    lines: dict[str, tuple[CatalogEntry, ...]] = field(default_factory=dict)
    last_commit: Committed | None = None
    deleted: dict[str, Deleted] = field(default_factory=dict)  # Since the last commit, by folder.
    reserved: dict[str, bool] = field(default_factory=dict)  # By folder: whether it was committed.
    written_off: set[tuple[str, str]] = field(default_factory=set)  # Folders with their attempts.
    decisions: list[Decision] = field(default_factory=list)
    strikes: list[Struck] = field(default_factory=list)
    quarantine: dict[str, QuarantineEntry] = field(default_factory=dict)  # By id.
    hang_lessons: HangLessons | None = None
    damage: list[str] = field(default_factory=list)
    committer: LaunchCommand | None = None  # Of the last commit.

    @property
    def resume_requests(self) -> list[ResumeRequest]:
        return [rewind.request for rewind in self.rewinds if rewind.request]

    @property
    def is_at_beginning(self) -> bool:
        return self.is_rewound and not self.rewinds[-1].kept

    @property
    def abandoned(self) -> list[StateVersion]:
        return [rewind.abandoned for rewind in self.rewinds if rewind.abandoned]

    def line_to(self, entry: CatalogEntry) -> list[CatalogEntry]:
        """It and the stored checkpoints that came before it in its history, oldest first."""
        line = self.lines[entry.name] if entry.name in self.undone else (*self.entries.values(),)
        stored = {(each.name, each.attempt) for each in (self.undone | self.entries).values()}
        earlier = line[: line.index(entry)]
        return [*(each for each in earlier if (each.name, each.attempt) in stored), entry]

    def apply(self, record: Change, number: int) -> None:
        match record:
            case Leader():
                self.leader, self.term, self.resigned = record, number, None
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
                self.committer, self.is_rewound = self.recipe, False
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
                self.finished_at = number
                self._note_finish()

    def drop_needless(self) -> None:
        """Forgets checkpoints that are gone and old strikes, which would pile up without end."""
        stored = {entry.folder for entry in [*self.entries.values(), *self.undone.values()]}
        needed = stored | self.deleted.keys()
        self.reserved = {f: done for f, done in self.reserved.items() if not done or f in needed}
        self.written_off = {each for each in self.written_off if each[0] not in stored}
        del self.strikes[:-_MAX_STRIKES]
        self.lines = {name: line for name, line in self.lines.items() if name in self.undone}

    def _rewind(self, rewind: Rewind) -> None:
        self.lines |= dict.fromkeys(self.entries, tuple(self.entries.values()))
        self.undone |= self.entries
        if (imported := rewind.imported) is not None:
            self.undone[imported.name], self.reserved[imported.folder] = imported, True
        self.entries = {name: self.undone.pop(name) for name in rewind.kept if name in self.undone}
        shared = 0 if imported else rewind.step  # Steps that the old and the new history share.
        self.decisions = [each for each in self.decisions if each.outlasts_rewind(shared)]
        self.finished_at, self.has_finished = 0, False
        self.is_rewound = True
        self.rewinds.append(rewind)

    def _is_the_reporting_command(self) -> bool:
        """Another command that exits 0, such as an evaluation, does not finish the run."""
        ours, theirs, last = self.recipe, self.committer, self.last_commit
        if ours is None or theirs is None or last is None or last.entry.kind != "files":
            return False
        return (ours.program, ours.arguments) == (theirs.program, theirs.arguments)

    def _note_finish(self) -> None:
        self.has_finished = True
        if self.recipe is not None and self.recipe not in self.finishing_commands[-1:]:
            self.finishing_commands.append(self.recipe)
