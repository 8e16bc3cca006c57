"""The edge of the core: what its shell tells it, and what it asks its shell to do."""

from dataclasses import dataclass
from typing import Literal

from outlast.protocol.agent_messages import AgentCommand, Dismiss, NodeMessage
from outlast.protocol.decisions import Decision
from outlast.protocol.entries import CatalogEntry, Rewind
from outlast.protocol.hangs import HangLessons
from outlast.protocol.health import HealthChange
from outlast.protocol.records import Record
from outlast.protocol.values import ExitCode, FileSum, Stack, StateVersion


@dataclass(frozen=True, slots=True)
class Received:
    node: str
    message: NodeMessage


@dataclass(frozen=True, slots=True)
class NodeLost:
    node: str
    reason: str


@dataclass(frozen=True, slots=True)
class StagingReady:
    """Answers ``Stage`` and ``Reserve``."""

    version: StateVersion
    folder: str = ""
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class CommitFinished:
    """Answers ``Commit``."""

    version: StateVersion
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class RewindRecorded:
    """Answers ``Remember`` of a rewind. With a ``problem``, the journal may lack the record."""

    rewind: Rewind
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Tick:
    """``Job.deadline`` has come."""


@dataclass(frozen=True, slots=True)
class Slept:
    """The coordinator was suspended. What it did not hear meanwhile is nobody's fault."""

    seconds: float


@dataclass(frozen=True, slots=True)
class StopAsked:
    """``outlast stop`` was run on ``host``. With ``kill``, the workers' grace is over."""

    signal: str
    host: str
    kill: bool
    reason: str = ""  # In place of a host, if the coordinator itself asks.


@dataclass(frozen=True, slots=True)
class ReadmissionAsked:
    """``outlast readmit`` was run for this entry of the quarantine."""

    id: str


@dataclass(frozen=True, slots=True)
class StacksAsked:
    request: str


@dataclass(frozen=True, slots=True)
class ScriptSaved:
    """Something new is in ``--checkpoint-dir``."""


@dataclass(frozen=True, slots=True)
class DiskMeasured:
    """The disk of the run's checkpoints, between two saves."""

    left_bytes: int
    total_bytes: int
    checkpoint_bytes: int = 0  # Of the latest.
    just_saved: bool = False  # That one is new since the last measurement.
    is_memory: bool = False  # It is a tmpfs.


@dataclass(frozen=True, slots=True)
class ScriptCheckpointsVerified:
    """Answers ``VerifyScriptCheckpoints``."""

    request: "VerifyScriptCheckpoints"
    checkpoint: str | None = None
    passed_over: tuple[str, ...] = ()  # Newer ones, each with its damage.
    problem: str | None = None
    nothing_saved: bool = False  # After a stop: nothing has been saved since the first launch.
    warnings: tuple[str, ...] = ()  # What the checkpoint lacks, though it is whole.


Event = (
    Received
    | NodeLost
    | StagingReady
    | CommitFinished
    | RewindRecorded
    | Tick
    | Slept
    | StopAsked
    | ReadmissionAsked
    | StacksAsked
    | ScriptSaved
    | DiskMeasured
    | ScriptCheckpointsVerified
)


@dataclass(frozen=True, slots=True)
class Send:
    node: str
    command: AgentCommand


@dataclass(frozen=True, slots=True)
class Log:
    record: Record


@dataclass(frozen=True, slots=True)
class Stage:
    """Find this attempt at a checkpoint a folder that no other attempt writes to."""

    version: StateVersion
    name: str


@dataclass(frozen=True, slots=True)
class Reserve:
    """Likewise for a report, whose files go straight to where they will stay."""

    version: StateVersion
    name: str


@dataclass(frozen=True, slots=True)
class Commit:
    version: StateVersion
    folder: str
    entry: CatalogEntry
    files: dict[str, FileSum]
    rejected: list[str]


@dataclass(frozen=True, slots=True)
class Discard:
    """Remove what an abandoned attempt staged."""

    folder: str


@dataclass(frozen=True, slots=True)
class Amend:
    """Store a validation's outcome."""

    entry: CatalogEntry


@dataclass(frozen=True, slots=True)
class Delete:
    entry: CatalogEntry


@dataclass(frozen=True, slots=True)
class Remember:
    """Put this into the journal."""

    what: Decision | Rewind


@dataclass(frozen=True, slots=True)
class RecordHealth:
    """Put a strike, a quarantine or its end into the journal."""

    change: HealthChange


@dataclass(frozen=True, slots=True)
class RememberHangs:
    """Put these into the journal, in place of the earlier ones."""

    lessons: HangLessons


@dataclass(frozen=True, slots=True)
class Reply:
    """Answers ``StacksAsked``."""

    request: str
    stacks: list[Stack]


@dataclass(frozen=True, slots=True)
class MarkFinished:
    """The ``@elastic`` function ran to its end."""


@dataclass(frozen=True, slots=True)
class Close:
    """This coordinator is done. With no exit code the job is not: another node takes over.

    The ``farewell`` goes to all nodes once the run folder says so too.
    """

    code: ExitCode | None
    farewell: Dismiss | None = None


@dataclass(frozen=True, slots=True)
class VerifyScriptCheckpoints:
    """Verify in ``--checkpoint-dir``: what a launch should resume from, or what a stop saved."""

    occasion: Literal["launch", "stop"]
    min_workers: int = 1
    workers: int | None = None  # Of this launch, unless its command is a launcher itself.


Action = (
    Send
    | Log
    | Stage
    | Reserve
    | Commit
    | Discard
    | Amend
    | Delete
    | Remember
    | RecordHealth
    | RememberHangs
    | Reply
    | MarkFinished
    | Close
    | VerifyScriptCheckpoints
)
