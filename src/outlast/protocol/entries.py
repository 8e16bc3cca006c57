"""A checkpoint as the catalog, the journal and the workers know it."""

from typing import Literal

from outlast.protocol.values import Metrics, StateVersion, Value

# In a run's folder: a framework's snapshot, from a job that ended before it could save.
LAST_SNAPSHOT = "last-snapshot"

Kind = Literal["state", "files"]  # A State's shards, or what a script has reported.
Status = Literal[
    "committed", "pending_validation", "validated", "validation_failed", "validation_timeout"
]


class ValidationTask(Value):
    """A validation that was asked for."""

    kwargs: Metrics = {}
    timeout_s: float | None = None


class Training(Value):
    """One of the trainings that a script makes one after another."""

    number: int = 0
    base: int = 0  # The run's step at which this training's own step is 0.
    work_dir: str = ""  # Where its framework kept its files when it began.


class RetentionHint(Value):
    """What a framework asks of retention. Within a training, the latest checkpoint's holds."""

    keep: int | None = None  # Unless the run has a number of its own.
    best: int | None = None  # The step of a checkpoint that it will load at the end.
    metric: str | None = None  # What it chooses the best by.
    training: Training | None = None


class CatalogEntry(Value):
    """A committed checkpoint. ``attempt`` tells it from others that had the same name."""

    name: str
    step: int
    attempt: str
    folder: str
    metrics: Metrics = {}
    finite: bool = True
    kind: Kind = "state"
    status: Status = "committed"
    task: ValidationTask | None = None
    wish: RetentionHint | None = None  # Stored under this name.
    vouched: int | None = None  # The last step that audits had shown to be sound by then.

    @property
    def training(self) -> Training:
        return (self.wish and self.wish.training) or Training()


class ResumeRequest(Value):
    """A value of ``--resume-from``, in each form by which a later launch may name the same."""

    place: str  # As it was typed, less its ``#`` and ``repeat``.
    repeat: int
    path: str = ""
    attempt: str = ""  # Of the checkpoint, if it is the run's own.


class Rewind(Value):
    """Takes a run back to ``step``. Every checkpoint but those named in ``kept`` is undone."""

    step: int
    kept: list[str]  # Oldest first.
    imported: CatalogEntry | None = None  # Another run's, which was copied in.
    request: ResumeRequest | None = None  # Unless the job itself has decided to go back.
    # Workers and agents may still hold later steps of this generation or of earlier ones.
    abandoned: StateVersion | None = None
    snapshots: list[str] = []  # The folders in last-snapshot/, which go.


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def folder_name(folder: str) -> str:
    """Of a reported checkpoint: its path from ``checkpoints/``, which it may lie beside."""
    parent, _, name = folder.rpartition("/")
    return name if parent else f"../{name}"
