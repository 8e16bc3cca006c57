"""The records of a run's journal. They are stored: see ``docs/formats.md``."""

from outlast.protocol.decisions import Decision
from outlast.protocol.entries import CatalogEntry, Rewind
from outlast.protocol.hangs import HangLessons
from outlast.protocol.health import QuarantineEntry, Readmission, Strike
from outlast.protocol.values import Value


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


class Record(Value, tag_field="record", omit_defaults=False):
    pass


class Leader(Record, tag="leader", kw_only=True):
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


class Resigned(Record, tag="resigned"):
    """The leader gave up its lease. With no exit code, the job goes on under another node."""

    exit_code: int | None
    reason: str = ""
    step: int | None = None  # The furthest that the workers were seen at, under @elastic.
    keeps_checkpoints: bool = False  # The script saves through Outlast, not by itself.


class Reserved(Record, tag="reserved"):
    """A save writes straight into this folder, with no staging.

    That is so for every reported checkpoint, and for all on storage that cannot rename.
    """

    folder: str


class Committed(Record, tag="committed"):
    entry: CatalogEntry
    staged: str
    displaces: bool = False  # A folder of that name existed, and is moved to aside/.
    rejected: list[str] = []  # Damaged checkpoints, which no longer count.


class Amended(Record, tag="amended"):
    """A validation has ended: this is what the checkpoint's entry is now."""

    entry: CatalogEntry


class Deleted(Record, tag="deleted"):
    name: str
    attempt: str
    folder: str


class Finished(Record, tag="finished"):
    """The ``@elastic`` function ran to its end."""


class Struck(Record, tag="struck"):
    strike: Strike
    time: float  # Seconds since 1970.


class Quarantined(Record, tag="quarantined"):
    entry: QuarantineEntry


class Readmitted(Record, tag="readmitted"):
    readmission: Readmission


class Decided(Record, tag="decided"):
    decision: Decision


class Learned(Record, tag="learned"):
    hangs: HangLessons


class Withdrawn(Record, tag="withdrawn"):
    """An operator has taken a decision back."""

    decision: Decision


class Rewound(Record, tag="rewound"):
    rewind: Rewind


Change = (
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
