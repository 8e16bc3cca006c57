"""Which checkpoints a folder holds at one moment, to tell later which of them is new."""

import contextlib
import itertools
import os
from dataclasses import dataclass

from outlast.verification.api import Saved, examine, newest_saved
from outlast.verification.checks.inspection import Progress
from outlast.verification.formats import loose
from outlast.verification.readers.files import Place
from outlast.verification.series import series_in
from outlast.verification.verdict import Verification

_MOST_FILES = 10_000
_TENSOR_SUFFIXES = (*loose.SUFFIXES, *loose.AMBIGUOUS_SUFFIXES, ".distcp", ".metadata")


@dataclass(frozen=True)
class Inventory:
    folder: str
    saved: tuple[Saved, ...]  # Newest first. One that the tracker has yet to name is left out.
    written_at: float  # The last write to the newest, by the storage's clock; 0 if unknown.

    @classmethod
    def take(cls, folder: str) -> "Inventory":
        """Blocks, and reads no tensor. Raises ``CheckpointError`` if storage fails."""
        if (series := series_in(Place.at(folder), expected=True)) is None:
            saved = tuple(filter(None, [newest_saved(folder)]))
        else:
            counted = [each for each in series.candidates if not each.skip_reason]
            saved = tuple(Saved(each.step, each.place.location) for each in counted)
        return cls(folder, saved, _written_at(saved[0].path) if saved else 0)

    @property
    def newest(self) -> Saved | None:
        return self.saved[0] if self.saved else None

    def new_since(self, before: "Inventory") -> Saved | None:
        """It need not have the highest step: a crash may have left a later one half written."""
        if self.written_at > before.written_at and self.saved:
            return self.saved[0]
        known = set(before.saved)
        return next((each for each in self.saved if each not in known), None)

    def verify(self, saved: Saved, progress: Progress | None) -> Verification:
        """The newest is judged together with its tracker, as a resume would meet it."""
        if saved == self.newest:
            return examine(self.folder, progress=progress, holds_series=True)
        return examine(saved.path, progress=progress)


def _written_at(path: str) -> float:
    """Where there are tensor files, only they count: a log may be written beside them."""
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    files = list(itertools.islice(below, _MOST_FILES)) if os.path.isdir(path) else [path]
    times = [0.0]
    for file in [file for file in files if file.endswith(_TENSOR_SUFFIXES)] or files:
        with contextlib.suppress(OSError):
            times.append(os.stat(file).st_mtime)
    return max(times)
