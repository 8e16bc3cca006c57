"""What ``fit`` returns, and what it raises."""

import os
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.store import catalog_of
from outlast.core.checkpointing.catalog import contenders, has_metric
from outlast.errors import CheckpointError, OutlastError, Unreadable, UsageError
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.metrics import scalars, thaw
from outlast.protocol.values import Score
from outlast.storage.factory import open_storage
from outlast.train.checkpoint import Checkpoint, reported, require_intact


@dataclass
class Result:
    """``checkpoint`` and ``metrics`` are those that a resume would take.

    ``best_checkpoints`` is worst first, and has none whose weights or score are NaN.
    """

    metrics: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    error: BaseException | None = None
    path: str | None = None
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(default_factory=list)
    return_value: Any = None
    _kept: list[CatalogEntry] = field(default_factory=list, repr=False)

    @classmethod
    def from_path(cls, path: "str | os.PathLike[str]") -> "Result":
        """Of a run's folder. ``best_checkpoints`` has the finite ones, in report order."""
        return read_result(os.fspath(path), None, None, set())

    @property
    def metrics_dataframe(self) -> Any:
        """The kept checkpoints' metrics, in report order. It needs pandas."""
        import pandas

        return (
            pandas.DataFrame([thaw(entry.metrics) for entry in self._kept]) if self._kept else None
        )

    def get_best_checkpoint(self, metric: str, mode: Literal["min", "max"]) -> Checkpoint:
        if mode not in ("min", "max"):
            raise UsageError(f"mode must be 'min' or 'max', and is {mode!r}")
        if not any(has_metric(entry.metrics, metric) for entry in self._kept):
            names = sorted({name for entry in self._kept for name in scalars(entry.metrics)})
            there = ", ".join(names[:40]) or "none"
            raise UsageError(f"no checkpoint has the metric {metric!r}; they have {there}")
        entries = contenders(self._kept, Score(metric, mode))
        if (best := _last_intact(str(self.path), entries, {})) is None:
            raise CheckpointError(
                f"each checkpoint with the metric {metric!r} is damaged, or has NaN there or in its"
                " weights"
            )
        return reported(str(self.path), best).checkpoint


class TrainingFailedError(OutlastError, RuntimeError):
    """``result`` has the checkpoints that were committed before the failure."""

    result: Result | None = None


class WorkerGroupError(TrainingFailedError):
    """``worker_failures`` has the exception of each rank that failed by its own fault."""

    def __init__(self, error_message: str, worker_failures: dict[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = worker_failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.worker_failures)


def read_result(
    run_dir: str,
    keep: int | None,
    score: Score | None,
    damaged: set[str],
    *,
    nonfinite: bool = False,
) -> Result:
    """Verifies the latest and the best checkpoint now. The others are verified when read."""
    journal = Journal(open_storage(run_dir))
    journal.refresh()
    if not journal.length:
        raise CheckpointError(f"{run_dir} is not the folder of a run")
    location, intact = journal.storage.location, dict[str, bool]()
    entries = [entry for entry in catalog_of(journal).entries if entry.name not in damaged]
    if entries and not (entries[-1].finite or nonfinite):
        warnings.warn(f"passing over {entries[-1].name}: its weights are not finite", stacklevel=3)
    latest = _last_intact(location, [e for e in entries if e.finite or nonfinite], intact)
    _last_intact(location, contenders(entries, score), intact)
    entries = [entry for entry in entries if intact.get(entry.name, True)]

    def pair(entry: CatalogEntry) -> tuple[Checkpoint, dict[str, Any]]:
        return reported(location, entry).checkpoint, thaw(entry.metrics)

    checkpoint, metrics = pair(latest) if latest else (None, None)
    best = list(map(pair, contenders(entries, score)[-(keep or 0) :]))
    return Result(metrics, checkpoint, None, location, best, None, entries)


def _last_intact(
    run_dir: str, entries: list[CatalogEntry], intact: dict[str, bool]
) -> CatalogEntry | None:
    """The last entry that verifies, with a warning for each damaged one after it.

    ``intact`` caches the verdicts by name.
    """
    for entry in reversed(entries):
        if entry.name not in intact:
            try:
                require_intact(reported(run_dir, entry).checkpoint)
                intact[entry.name] = True
            except Unreadable:
                raise
            except CheckpointError as error:
                intact[entry.name] = False
                warnings.warn(f"passing over {entry.name}: {error}", stacklevel=3)
        if intact[entry.name]:
            return entry
    return None
