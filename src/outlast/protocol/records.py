"""The history of a run: one record to a line of ``events.jsonl``.

These are stored, so a field may be added but never renamed, removed or given a new meaning.
Readers skip a record that they do not know, and refuse a log with a greater ``EVENTS_VERSION``.
"""

import re
from typing import Literal

from outlast.protocol.decisions import Decision
from outlast.protocol.entries import Status
from outlast.protocol.health import QuarantineEntry
from outlast.protocol.values import ExceptionInfo, Failure, Metrics, Score, Value

EVENTS = "events.jsonl"
EVENTS_VERSION = 1

Activity = Literal["startup", "training", "recovery", "checkpoint", "waiting_for_nodes", "shutdown"]
RestoreOrigin = Literal["script", "peers", "memory", "storage"]
Resource = Literal["memory", "disk"]
ShortageResponse = Literal["saving", "just_saved", "no_room", "none"]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Record(Value, tag_field="event", tag=_snake_case, omit_defaults=False):
    pass


class RunStarted(Record):
    """A coordinator took the run: at its start, at a resume, or in a takeover."""

    run_id: str
    term: int
    host: str
    folder: str
    takeover: bool
    score: Score | None = None


class NodeJoined(Record):
    node: str
    host: str
    workers: int


class NodeLeft(Record):
    node: str
    host: str
    reason: str
    lost: bool


class NodeQuarantined(Record):
    node: str
    host: str
    entry: QuarantineEntry
    earlier: bool = False  # It has joined, and was quarantined before.


class NodeReadmitted(Record):
    id: str  # Of its entry.
    name: str
    reason: str


class NodeBenched(Record):
    """Only in the logs of releases that had no quarantine."""

    host: str
    failures: int
    for_s: float


class Waiting(Record):
    reason: str


class Warned(Record):
    """Something that the user should know, and that does not end the run."""

    text: str


class WorkersLaunched(Record):
    generation: int
    world_size: int
    nodes: int
    restarts: int


class WorkersReady(Record):
    """Newcomers wait to be let in at the next step boundary."""

    waiting: int


class WorkerFailed(Record):
    failure: Failure
    victims: list[int]
    outcome: str


class StepRaised(Record):
    rank: int
    host: str
    step: int | None
    error: ExceptionInfo


class StepDecided(Record):
    decision: Decision


class Hung(Record):
    rank: int
    host: str
    reason: str
    stack: str
    killed: bool


class HangLimitsSet(Record):
    """A hang is killed after ``long_s``, or after ``short_s`` if all wait for one idle rank."""

    short_s: float | None
    long_s: float
    learned: bool


class ShortageBegan(Record):
    """It is about to run out. ``host`` is empty for the disk, and for memory the first to tell."""

    resource: Resource
    host: str
    left_bytes: int
    total_bytes: int
    response: ShortageResponse


class ShortageEnded(Record):
    resource: Resource


class GroupFormed(Record):
    generation: int
    world_size: int
    nodes: int
    step: int
    source: RestoreOrigin
    resized: bool


class Recovered(Record):
    """Every rank has committed a step again, ``seconds`` after the failure was noticed."""

    generation: int
    world_size: int
    step: int
    source: RestoreOrigin
    seconds: float


class RanksAssigned(Record):
    """By node: the ranks of those whose ranks have changed."""

    generation: int
    nodes: dict[str, list[int]]


class Sampled(Record):
    """What the job does from now on. ``step`` is None for a plain script.

    It has not moved for ``stalled_s``. Since the last sample, the rank that waited longest for
    checkpoints did so for ``saving_s``. ``stepped`` means that a job counts as training only once
    it has made a step.
    """

    activity: Activity
    step: int | None
    stalled_s: float
    saving_s: float
    waiting_for: str
    stragglers: dict[int, float]  # By rank: its rate over the fastest's.
    stepped: bool = False
    steps_at_risk: tuple[int, int] | None = None  # If a worker failed now, and if a node did.
    snapshot_steps: int | None = None  # Between two snapshots, if they go by steps.


class Progressed(Record):
    step: int
    metrics: Metrics


class StragglerFound(Record):
    rank: int
    host: str
    relative_rate: float


class CheckpointCommitted(Record):
    name: str
    step: int
    size_bytes: int
    seconds: float
    finite: bool
    metrics: Metrics
    status: Status = "committed"
    training: int = 1  # Which of the script's trainings has saved it.
    best_step: int | None = None  # Of the checkpoint that its framework now holds to be the best.
    best_by: str | None = None  # The metric that it goes by.


class CheckpointValidated(Record):
    name: str
    status: Status
    seconds: float
    metrics: Metrics
    problem: str


class Resumed(Record):
    """A script was given this checkpoint to start from, and every byte of it was checked."""

    name: str
    step: int


class RunRewound(Record):
    """The run has gone back to ``step``. The lists name checkpoints."""

    step: int
    reason: str
    undone: list[str]
    revived: list[str]


class CheckpointFailed(Record):
    step: int
    problem: str


class CheckpointRejected(Record):
    name: str
    problem: str


class JournalDamaged(Record):
    problem: str


class CheckpointDeleted(Record):
    name: str


class StopRequested(Record):
    host: str
    signal: str
    whole_job: bool
    by_command: bool = False  # `outlast stop` asked, on that host; no signal was received.
    reason: str = ""  # Nobody asked: Outlast stops the job for this reason.


class ResumeChosen(Record):
    """What ``${checkpoint}`` stands for in the next launch."""

    checkpoint: str | None
    folder: str


class RunEnded(Record):
    exit_code: int
    reason: str
