"""A training's place among those that a script makes one after another.

A training is known by its number. Its framework counts steps from 0, while the run's steps rise
through all trainings, so each begins at the run's step where the one before it ended.
"""

import msgspec

from outlast.errors import UsageError
from outlast.protocol.entries import CatalogEntry, RetentionHint, Training

SAME_ORDER = "A script must make its trainings in the same order at every launch."
_earlier: list["Place"] = []  # Of this process.


def steps_made() -> int:
    """The highest step of the run that this process's earlier trainings have reached."""
    return max((place.reached for place in _earlier), default=0)


class Place:
    """Of the next training in this process."""

    def __init__(self, catalog: list[CatalogEntry], work_dir: str, least_base: int) -> None:
        number, self._work_dir = len(_earlier), work_dir
        self._others = {entry.training.number: entry.training for entry in catalog}
        stored = self._others.pop(number, None)
        if stored is None:
            ends = [entry.step for entry in catalog if entry.training.number < number]
            stored = Training(number, max([least_base, *ends]))
        self.training = msgspec.structs.replace(stored, work_dir=stored.work_dir or work_dir)
        self.reached = stored.base
        self._has_same_work_dir = stored.work_dir == work_dir
        self._resumed_at: int | None = None
        self._require_own_work_dir(stored.work_dir)

    def claim(self) -> None:
        """From now on it counts, and the next training gets the next number."""
        if self not in _earlier:
            _earlier.append(self)

    @property
    def is_one_of_several(self) -> bool:
        return bool(self.training.number or self._others)

    @property
    def title(self) -> str:
        number = self.training.number + 1
        return f"training {number} of this run" if self.is_one_of_several else "this run"

    @property
    def is_ambiguous(self) -> bool:
        """Whether only its settings tell it from the script's other trainings."""
        others = [*self._others.values(), *(p.training for p in _earlier if p is not self)]
        is_named = self._has_same_work_dir and all(
            other.work_dir != self._work_dir for other in others
        )
        return self.is_one_of_several and not is_named

    @property
    def is_left_behind(self) -> bool:
        """Whether a later training has begun where this one resumes.

        If it resumes from further back, because its last checkpoint is damaged, it trains again.
        """
        bases = [each.base for each in self._others.values() if each.number > self.training.number]
        return self._resumed_at is not None and bool(bases) and self._resumed_at >= min(bases)

    def note_resume(self, entry: CatalogEntry) -> None:
        self._resumed_at = entry.step
        self.reached = max(self.reached, entry.step)

    def run_step(self, step: int) -> int:
        self.reached = max(self.reached, self.training.base + step)
        return self.training.base + step

    def checkpoint_name(self, step: int) -> str:
        number = self.training.number
        return f"training-{number + 1}-checkpoint-{step}" if number else f"checkpoint-{step}"

    def for_run(self, hint: RetentionHint) -> RetentionHint:
        best = None if hint.best is None else self.training.base + hint.best
        return msgspec.structs.replace(hint, best=best, training=self.training)

    def for_framework(self, entry: CatalogEntry) -> CatalogEntry:
        """The entry with this training's own steps."""
        base, hint = self.training.base, entry.wish
        if hint is not None and hint.best is not None:
            hint = msgspec.structs.replace(hint, best=hint.best - base)
        return msgspec.structs.replace(entry, step=entry.step - base, wish=hint)

    def _require_own_work_dir(self, stored: str) -> None:
        """Refuses the folder that another training began with, if the two have changed places.

        A folder that is simply new proves nothing: its name may hold the time.
        """
        if stored == self._work_dir:
            return
        moved = [place.training for place in _earlier if place._work_dir != self._work_dir]
        for other in [*moved, *(self._others.values() if stored else ())]:
            if other.work_dir == self._work_dir:
                raise UsageError(
                    f"the training that saves in {self._work_dir} was number {other.number + 1} of"
                    f" this run, and is now number {self.training.number + 1}, so the trainings"
                    f" would get each other's weights. {SAME_ORDER} Change that back to resume, or"
                    " choose another --run-dir."
                )
