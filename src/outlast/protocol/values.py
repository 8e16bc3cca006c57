"""Small values that messages, records and decisions share."""

from enum import IntEnum
from typing import Any, Literal, dataclass_transform

import msgspec

Metrics = dict[str, Any]


@dataclass_transform(frozen_default=True)  # Subclasses inherit that; type checkers must be told.
class Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value that can be sent or stored, and so is part of no reference cycle."""


class Message(Value, tag=True):
    """Something that one process says to another."""


class ExitCode(IntEnum):
    FINISHED = 0
    FAILED = 1
    USAGE = 2
    STOPPED = 75


class StateVersion(msgspec.Struct, frozen=True, order=True, array_like=True):
    """Names one version of the training state. A greater version is the newer history.

    Steps alone cannot do that: a step is made again after a fall-back, and a node that was cut off
    may return with steps that the job has since abandoned.
    """

    term: int
    generation: int
    step: int
    copy: int = 0  # Tells apart snapshots of one state that were cut into parts differently.

    @property
    def state(self) -> "StateVersion":
        return StateVersion(self.term, self.generation, self.step)

    def __str__(self) -> str:
        return f"{self.term}-{self.generation}-{self.step}-{self.copy % 2**32}"


class Cadence(Value):
    """Every so many steps, or every so many seconds."""

    steps: int | None = None
    seconds: float | None = None


class Score(Value):
    metric: str
    order: Literal["min", "max"]


class Validation(Value):
    """That the job has a validator, and how patient it is with it. -1 retries are unlimited."""

    timeout_s: float | None = None
    max_retries: int = 3


GuardFields = tuple[tuple[str, str | int | float], ...]  # Those that ``--guard`` sets.


class SkipSteps(Value):
    """Each range is a first and a last step. ``forget`` drops those that the run remembers."""

    ranges: list[tuple[int, int]]
    forget: bool = False


class Settings(Value, kw_only=True):
    """What all the nodes of a job must agree on."""

    rdzv_id: str = "none"
    min_nodes: int = 1
    max_nodes: int = 1
    min_workers: int | None = None
    max_workers: int | None = None  # Set where a job is sized in workers, on any number of nodes.
    max_restarts: int | None = None
    checkpoint_every: Cadence = Cadence(seconds=300)
    checkpoint_every_given: bool = False  # A framework's callback follows it only then.
    snapshot_every: Cadence | None = None
    snapshot_copies: int = 1
    keep: int | None = None
    score: Score | None = None
    validation: Validation | None = None
    resume_nonfinite: bool = False
    resume_from: str | None = None
    skip_steps: SkipSteps | None = None
    guard: GuardFields = ()
    hang_timeout_s: float | None = None
    hang_floor_s: float = 35  # The least that the learned limits, the short and the long, can be.
    hang_long_floor_s: float = 600
    hang_report_s: float = 60
    join_timeout_s: float = 600
    node_timeout_s: float = 15
    regroup_timeout_s: float = 60
    last_call_s: float = 5
    shutdown_timeout_s: float = 900
    failure_grace_s: float = 30
    stop_signal: str | None = None
    checkpoint_dir: str | None = None
    passes_checkpoint: bool = False  # The script's arguments hold ${checkpoint}.

    @property
    def elastic_hang_timeout_s(self) -> float:
        return self.hang_timeout_s or self.hang_long_floor_s


class ExceptionInfo(Value):
    """An exception in a worker, as text."""

    summary: str
    traceback: str = ""
    lost_peer: bool = False  # A collective failed because of another rank.
    refusal: ExitCode | None = None  # Outlast itself says no; a restart would do no better.


class ExitStatus(Value):
    """How a worker process ended, with the evidence that its agent has."""

    exit_code: int = 0
    signal: str | None = None
    error: ExceptionInfo | None = None
    step: int | None = None  # Commits so far, under @elastic.
    log_path: str = ""
    log_tail: str = ""
    out_of_memory: bool = False
    provoked: bool = False  # It showed no fault of its own before its agent signalled it.

    @property
    def clean(self) -> bool:
        return self.exit_code == 0 and self.signal is None


class Failure(Value):
    """A worker's exit that nobody asked for. It is stored in events, with these field names."""

    rank: int
    host: str
    death: ExitStatus
    hang: str | None = None  # Why Outlast killed it, if it did.
    corruption: str | None = None  # Or how it was caught computing wrong results.


class Stack(Value):
    rank: int
    host: str
    text: str


class FileSum(Value):
    """A file's size, and the XXH3-64 of each of the consecutive segments that tile it."""

    size: int
    segments: list[tuple[int, str]]
