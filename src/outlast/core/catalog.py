"""Which checkpoints a run has, which one a resume takes, and which may go."""

import math
from collections.abc import Iterable

from outlast.core.values import Metrics, Score, Value

DEFAULT_KEEP = 3
ALWAYS_KEPT = 2  # So that there is one to fall back to when the latest is damaged.


class Entry(Value):
    """A committed checkpoint. ``attempt`` tells it from others that had the same name."""

    name: str
    step: int
    attempt: str
    folder: str
    metrics: Metrics = {}
    finite: bool = True


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


class Catalog:
    """Checkpoints in the order of their commits, which after a fall-back is not that of steps."""

    def __init__(self, entries: Iterable[Entry] = (), *, unreadable: bool = False) -> None:
        self._entries = {entry.name: entry for entry in entries}
        self._rejected: list[str] = []
        self._had_any = unreadable or bool(self._entries)

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def had_any(self) -> bool:
        """Whether starting from the beginning would throw work away."""
        return self._had_any

    @property
    def rejected(self) -> list[str]:
        """Damaged checkpoints that no commit has written off yet. Until then, a repair counts."""
        return list(self._rejected)

    def latest(self, *, nonfinite: bool = False) -> Entry | None:
        return next((e for e in reversed(self._entries.values()) if e.finite or nonfinite), None)

    def add(self, entry: Entry) -> Entry | None:
        """Returns the entry of that name that it replaces, if any."""
        replaced = self._entries.pop(entry.name, None)
        self._entries[entry.name] = entry
        self._rejected.clear()
        self._had_any = True
        return replaced

    def remove(self, name: str) -> None:
        self._entries.pop(name, None)

    def reject(self, name: str) -> bool:
        """Stops counting on a damaged checkpoint. Returns whether that is news."""
        if self._entries.pop(name, None) is None:
            return False
        self._rejected.append(name)
        return True

    def surplus(self, keep: int | None, score: Score | None) -> list[Entry]:
        """All but the best ``keep`` and the latest. Non-finite ones take no finite one's place."""
        entries = self.entries
        finite = [entry for entry in entries if entry.finite]
        ranked = sorted(finite, key=lambda entry: _merit(entry, score))  # Ties favour the newer.
        kept = [*ranked[-(keep or DEFAULT_KEEP) :], *finite[-ALWAYS_KEPT:], *entries[-1:]]
        names = {entry.name for entry in kept}
        return [entry for entry in entries if entry.name not in names]


def _merit(entry: Entry, score: Score | None) -> tuple[int, float]:
    """A missing score ranks below any number, and NaN below that."""
    if score is None:
        return 0, 0
    value: object = entry.metrics.get(score.metric)
    if value is None:
        value = entry.metrics
        for key in score.metric.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
    if value in ("nan", "inf", "-inf"):
        value = float(str(value))
    if not isinstance(value, int | float):
        return -1, 0
    if math.isnan(value):
        return -2, 0
    return 0, value if score.order == "max" else -value
