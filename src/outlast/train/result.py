"""What ``fit`` returns, and what it raises."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from outlast.checkpoints.journal import Journal
from outlast.checkpoints.ledger import catalog_of
from outlast.checkpoints.storage import open_storage
from outlast.core.catalog import Entry, ranked, score_of
from outlast.core.metrics import freeze
from outlast.core.values import Score
from outlast.errors import CheckpointError, OutlastError, UsageError
from outlast.train.checkpoint import Checkpoint, reported


@dataclass
class Result:
    """``checkpoint`` and ``metrics`` are the latest's. ``best_checkpoints`` is worst first."""

    metrics: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    error: BaseException | None = None
    path: str | None = None
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(default_factory=list)
    return_value: Any = None
    _kept: list[tuple[Checkpoint, dict[str, Any]]] = field(default_factory=list, repr=False)

    @classmethod
    def from_path(cls, path: "str | os.PathLike[str]") -> "Result":
        """Of a run's folder. ``best_checkpoints`` has all that are kept, in report order."""
        return read_result(os.fspath(path), None, None, set())

    @property
    def metrics_dataframe(self) -> Any:
        """The kept checkpoints' metrics, in report order. It needs pandas."""
        import pandas

        return pandas.DataFrame([metrics for _, metrics in self._kept]) if self._kept else None

    def get_best_checkpoint(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint:
        if mode not in ("min", "max"):
            raise UsageError(f"mode must be 'min' or 'max', and is {mode!r}")
        entries = [
            Entry("", index, "", "", freeze(metrics, "metrics", lambda _, value: value))
            for index, (_, metrics) in enumerate(self._kept)
            if score_of(metrics, metric) is not None
        ]
        if not entries:
            raise UsageError(f"no checkpoint has the metric {metric!r}")
        return self._kept[ranked(entries, Score(metric, mode))[-1].step][0]


class TrainingFailedError(OutlastError, RuntimeError):
    """``result`` has the checkpoints that stand."""

    result: Result | None = None


class WorkerGroupError(TrainingFailedError):
    """``worker_failures`` has the exception of each rank that failed by its own fault."""

    def __init__(self, error_message: str, worker_failures: dict[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.worker_failures)


def read_result(run_dir: str, keep: int | None, score: Score | None, damaged: set[str]) -> Result:
    journal = Journal(open_storage(run_dir))
    journal.refresh()
    if not journal.length:
        raise CheckpointError(f"{run_dir} is not the folder of a run")
    location = journal.storage.location
    entries = [entry for entry in catalog_of(journal).entries if entry.name not in damaged]
    pairs = {}
    for entry in entries:
        each = reported(location, entry)
        pairs[entry.name] = each.checkpoint, each.metrics
    checkpoint, metrics = pairs[entries[-1].name] if entries else (None, None)
    best = [pairs[entry.name] for entry in ranked(entries, score)[-(keep or 0) :]]
    return Result(metrics, checkpoint, None, location, best, None, list(pairs.values()))
