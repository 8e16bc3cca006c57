"""Which checkpoints a run has, which one a resume takes, and how they rank."""

import math
from collections.abc import Iterable

from outlast.protocol.entries import (
    CatalogEntry,
    Kind,
)
from outlast.protocol.values import Metrics, Score, StateVersion
from outlast.wording import count

_IN_A_TRAINER = ", or a trainer's CheckpointConfig(resume_nonfinite=True)"


class Catalog:
    """Checkpoints in the order of their commits, which after a fall-back is not that of steps."""

    def __init__(
        self,
        entries: Iterable[CatalogEntry] = (),
        undone: Iterable[CatalogEntry] = (),
        abandoned: Iterable[StateVersion] = (),
        *,
        unreadable: bool = False,
        is_rewound: bool = False,
    ) -> None:
        self._entries = {entry.name: entry for entry in entries}
        self.undone = {entry.name: entry for entry in undone}  # By a rewind. They do not count.
        self._abandoned = list(abandoned)
        self.is_rewound = is_rewound  # Before this term, and no commit has followed.
        # The last step that no faulty worker can have spoilt, in a job that audits its workers.
        self.vouched_step = self.entries[-1].vouched if self._entries else None
        self.pending = {e.name: e for e in self.entries if e.status == "pending_validation"}
        self.pruned: set[str] = set()  # The folders of reports that were deleted in this launch.
        self.score_noted = False  # The score's metric has been seen, or its absence told.
        self._rejected: list[str] = []
        self._unreadable = unreadable
        self._trainings = {entry.training.number for entry in self.entries}  # That have had one.

    @property
    def entries(self) -> list[CatalogEntry]:
        return list(self._entries.values())

    @property
    def kind(self) -> Kind | None:
        """Of the latest checkpoint."""
        last = self.latest(nonfinite=True)
        return last.kind if last else None

    @property
    def had_any(self) -> bool:
        """Whether starting from the beginning would throw work away."""
        return self._unreadable or bool(self._trainings)

    def had_any_of(self, training: int | None) -> bool:
        """Like ``had_any``, for one training if it is given."""
        return self.had_any if training is None else self._unreadable or training in self._trainings

    @property
    def rejected(self) -> list[str]:
        """Damaged checkpoints that no commit has written off yet. Until then, a repair counts."""
        return list(self._rejected)

    def latest(
        self, *, nonfinite: bool = False, training: int | None = None
    ) -> CatalogEntry | None:
        usable = (e for e in reversed(self._entries.values()) if e.finite or nonfinite)
        return next((e for e in usable if training is None or e.training.number == training), None)

    def add(self, entry: CatalogEntry) -> CatalogEntry | None:
        """Returns the entry of that name that it replaces, if any."""
        replaced = self.remove(entry.name)
        self.amend(entry)
        self._rejected.clear()
        self.is_rewound = False
        self._trainings.add(entry.training.number)
        return replaced

    def amend(self, entry: CatalogEntry) -> None:
        """The entry of that name keeps its place in the order."""
        self._entries[entry.name] = entry
        self.pending.pop(entry.name, None)
        if entry.status == "pending_validation":
            self.pending[entry.name] = entry

    def remove(self, name: str) -> CatalogEntry | None:
        self.pending.pop(name, None)
        return self._entries.pop(name, None) or self.undone.pop(name, None)

    def rewind(self, abandoned: StateVersion) -> list[str]:
        """Undoes the checkpoints after that step, and returns their names."""
        later = [entry for entry in self.entries if entry.step > abandoned.step]
        for entry in later:
            self.remove(entry.name)
            self.undone[entry.name] = entry
        self._abandoned.append(abandoned)
        if not self._entries and not self._rejected:
            self._trainings.clear()
        return [entry.name for entry in later]

    def is_abandoned(self, version: StateVersion) -> bool:
        """Whether a rewind has given that state up."""
        return any(
            version.step > last.step
            and (version.term, version.generation) <= (last.term, last.generation)
            for last in self._abandoned
        )

    def reject(self, name: str) -> bool:
        """Stops counting on a damaged checkpoint. Returns whether that is news."""
        if self.remove(name) is None:
            return False
        self._rejected.append(name)
        return True

    def refusal(self, training: int | None = None) -> str:
        """What to say when there were checkpoints, and ``latest`` finds none."""
        left = [e for e in self.entries if training is None or e.training.number == training]
        several = training is not None and len(self._trainings) > 1
        whose = f"training {(training or 0) + 1} of this run" if several else "this run"
        hint = (
            f" {count(len(left), 'checkpoint')} with non-finite weights can be taken with"
            f" --resume-nonfinite{_IN_A_TRAINER if left[-1].kind == 'files' else ''}."
            if left
            else ""
        )
        return (
            f"{whose} has checkpoints, but none that is good, and it will not start over silently."
            f"{hint} Restore one from a backup, or choose another --run-dir."
        )


def ranked(entries: Iterable[CatalogEntry], score: Score | None) -> list[CatalogEntry]:
    """Worst first. Ties favour the newer."""
    return sorted(entries, key=lambda entry: _merit(entry, score))


def contenders(entries: Iterable[CatalogEntry], score: Score | None) -> list[CatalogEntry]:
    """Those that may be called best, worst first: finite, and with a score that is a number."""
    return [e for e in ranked(entries, score) if e.finite and _merit(e, score)[0] == 0]


def has_metric(metrics: Metrics, name: str) -> bool:
    """Whether it is a number, or NaN."""
    value = score_of(metrics, name)
    return isinstance(value, int | float) or value in ("nan", "inf", "-inf")


def score_of(metrics: Metrics, name: str) -> object:
    """``a/b`` names a nested metric, unless one has that very name."""
    value: object = metrics.get(name)
    if value is None:
        value = metrics
        for key in name.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _merit(entry: CatalogEntry, score: Score | None) -> tuple[int, float]:
    """A missing score ranks below any number, and NaN below that."""
    if score is None:
        return 0, 0
    value = score_of(entry.metrics, score.metric)
    if value in ("nan", "inf", "-inf"):
        value = float(str(value))
    if not isinstance(value, int | float):
        return -1, 0
    if math.isnan(value):
        return -2, 0
    return 0, value if score.order == "max" else -value
