"""The messages of ``outlast.train``: reports, their checkpoints, and validations.

``messages`` says who sends which. Reports are numbered from 1 in each launch.
"""

from typing import Literal

from outlast.protocol.entries import CatalogEntry, RetentionHint, Status, ValidationTask
from outlast.protocol.values import FileSum, Message, Metrics, Value


class Registered(Message):
    """The script uses ``outlast.train``, and so will stop at a checkpoint when it is told to."""


class RankCheckpoint(Value):
    """A rank's checkpoint. It is ``placed`` if it lies in the run's folder and is to stay there."""

    placed: str | None = None
    task: ValidationTask | None = None


class BarrierReached(Message):
    """A rank is at the barrier that begins a report. Only rank 0 brings metrics."""

    name: str
    named: bool = False  # By the script, and not by default.
    offer: RankCheckpoint | None = None
    metrics: Metrics = {}
    step: int | None = None  # A framework's own count, in place of the count of reports.
    retention: RetentionHint | None = None


class MetricsLogged(Message):
    """Rank 0's metrics at a framework's step. No rank waits for it."""

    step: int
    metrics: Metrics = {}


class SnapshotFound(Message):
    """Rank 0 has seen the snapshot that an earlier job has stored, which no journal lists."""

    folder: str
    step: int
    resumed: bool


class BarrierPassed(Message):
    """All ranks have arrived. After the ``last`` report they leave; with no step, at once."""

    step: int | None
    folder: str = ""
    last: bool = False
    latest: tuple[int, str] | None = None  # The step and folder of this launch's latest commit.


class UploadFinished(Message):
    """A rank's files are in ``folder``, or ``problem`` says why not.

    ``files`` is None if Outlast did not write them, and so knows neither names nor checksums.
    """

    step: int
    folder: str = ""
    files: dict[str, FileSum] | None = None
    problem: str | None = None


class QueryCatalog(Message):
    """For the checkpoint to resume from, or for the catalog once it has come this far.

    A call that asks for ``nothing`` has given up waiting.
    """

    call: int
    what: Literal["latest", "now", "committed", "validated", "nothing"]
    training: int | None = None  # The ``latest`` must be of this one.


class CatalogReply(Message):
    call: int
    entries: list[CatalogEntry]
    more: bool = False
    is_rewound: bool = False  # The run has gone back, and has made no checkpoint since.


class Stopping(Message):
    """Pass this signal to the script, if that has a handler for it."""

    signal: str


class Halt(Message):
    """From the agent: the signal that it has just sent is to end the worker."""

    signal: str


class Scan(Message):
    """Read this node's share of a folder: to ``check`` it by its manifest, or for its commit."""

    call: int
    folder: str
    part: int
    parts: int
    check: bool
    known: list[str] = []


class FileScan(Value):
    sum: FileSum | None = None  # Unless it was known.
    nonfinite: str | None = None  # As in "has NaN in head.weight".


class Scanned(Message):
    call: int
    files: dict[str, FileScan] = {}
    damage: str | None = None
    problem: str | None = None  # Storage failed, which says nothing against the folder.


class Validate(Message):
    """It ends any validation that the node is still running."""

    call: int
    folder: str
    task: ValidationTask


class Validated(Message):
    call: int
    status: Status
    metrics: Metrics = {}
    problem: str = ""
    retryable: bool = False
