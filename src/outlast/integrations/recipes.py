"""Records the settings that a training began with, and checks them on a resume.

Each checkpoint has them in a file of its own. A setting that only one side has is not compared, so
that a framework's next release may add some. The settings also tell a script's trainings apart.
"""

import json
import os
import re
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from outlast.errors import UsageError
from outlast.integrations.run import RunClient
from outlast.integrations.saving.handover import RECIPE as FILE
from outlast.integrations.trainings import SAME_ORDER

_MAX_LISTED = 8
# What a script derives from the number of workers.
_SCALES_WITH_WORKERS = re.compile(r"batch|accumul|devices|gpus|nodes|world_size|scheduler")


class Role(Enum):
    STRUCTURAL = auto()  # The saved state is valid only with this value, so a change is refused.
    RESTORED = auto()  # Loading a checkpoint overwrites the script's value.
    APPLIED = auto()  # The script's value counts.
    HYPERPARAMETER = auto()  # Likewise, unless it only went into something that is restored.
    LENGTH = auto()  # Raising it is the usual way to train on, so there is no warning.


_CONSEQUENCES = {
    Role.RESTORED: "The checkpoint's values are used, and not the script's",
    Role.APPLIED: "The script's values are used from here on",
    Role.HYPERPARAMETER: "The script's values are used, but not by a restored optimizer",
}


class Setting(NamedTuple):
    value: Any  # As it comes back from JSON.
    role: Role


SettingsByName = dict[str, Setting]
# For this process's earlier trainings, by the checkpoint that each resumed: how that one began.
_resumed_with_changes: dict[str, dict[str, Any]] = {}


class TrainingRecipe:
    """Rank 0's settings count. All ranks make the same calls, and raise the same errors."""

    def __init__(self, run: RunClient) -> None:
        self._run = run
        self._current: SettingsByName = {}
        self._began: dict[str, Any] = {}
        self._last: dict[str, Any] = {}  # The script's, in the launch that saved the checkpoint.
        self._resized = False
        self._checkpoint = ""
        self._place = run.place

    def resume(self, folder: str, checkpoint: str) -> None:
        """``folder`` is a local copy of ``checkpoint``, which may be too old to have a recipe."""
        path = Path(folder, FILE)
        self.resume_text(
            path.read_text() if self._run.rank == 0 and path.exists() else "", checkpoint
        )

    def resume_text(self, text: str, checkpoint: str) -> None:
        """Takes what ``text`` gave. ``checkpoint`` names the snapshot that has carried it."""
        self._checkpoint = checkpoint
        if self._run.rank == 0 and text:
            recorded = json.loads(text)
            self._began, self._last = recorded["began"], recorded["last"]
            self._resized = recorded["workers"] != self._run.world_size

    def add(self, settings: SettingsByName) -> None:
        """Adds settings, and refuses a change that would make the checkpoint invalid."""
        self._current |= settings
        self._refuse(
            self._changed(self._began, [Role.STRUCTURAL]),
            f"{self._checkpoint} was saved for another model or optimizer than this script's",
            f"Change that back to resume, or choose another --run-dir.{self._on_order}",
        )

    @property
    def length_changed(self) -> bool:
        return self._run.broadcast(bool(self._changed(self._last, [Role.LENGTH])))

    def check_changes(self, *, finished: bool, overshot: bool) -> None:
        """Warns of changed settings, or refuses them if nothing is left to train.

        Call it after the last ``add``. A run has ``overshot`` if it is past the script's last step.
        """
        self._require_own_place()
        if finished:
            self._refuse(
                self._changed_by_script([*_CONSEQUENCES, *[Role.LENGTH] * overshot]),
                f"{self._place.title} has nothing left to train, so its weights would pass for the"
                " result of settings that they were not trained with",
                f"They are in {self._checkpoint}. To train anew, choose another --run-dir."
                + self._on_order,
            )
            return
        if self._place.is_left_behind:
            raise UsageError(
                f"{self._place.title} cannot train on from {self._checkpoint}, because a later"
                " training has begun from its result. Give it the length that it had, or choose"
                f" another --run-dir.{self._on_order}"
            )
        if self._place.is_ambiguous:
            self._refuse(
                self._changed_by_script(_CONSEQUENCES),
                f"{self._checkpoint} may be of another of the script's trainings",
                f"Change that back to resume, or choose another --run-dir.{self._on_order}",
            )
        for role, consequence in _CONSEQUENCES.items():
            if changed := self._changed(self._began, [role]):
                self._run.warn(f"since this run began, {self._list(changed)}. {consequence}.")

    def write(self, folder: str) -> None:
        if self._run.rank == 0:
            os.makedirs(folder, exist_ok=True)
            Path(folder, FILE).write_text(self._encode())

    def text(self) -> str:
        """For a snapshot, which any rank may come to take."""
        return self._run.broadcast(self._encode() if self._run.rank == 0 else "")

    def _encode(self) -> str:
        now = {name: setting.value for name, setting in self._current.items()}
        recorded = {"workers": self._run.world_size, "began": now | self._began, "last": now}
        return json.dumps(recorded, indent=1, sort_keys=True)

    @property
    def _on_order(self) -> str:
        return f" {SAME_ORDER}" if self._place.is_one_of_several else ""

    def _require_own_place(self) -> None:
        """Refuses a new training that has the settings with which an earlier one began.

        That earlier one has then resumed this one's checkpoint. While it was the run's only
        training, that could not be told from a change of its settings.
        """
        taken = [
            checkpoint
            for checkpoint, began in _resumed_with_changes.items()
            if not self._checkpoint and not self._changed(began, [Role.STRUCTURAL, *_CONSEQUENCES])
        ]
        if taken := self._run.broadcast(taken):
            raise UsageError(
                f"{self._place.title} has the settings with which the training of {taken[0]} began,"
                f" and an earlier one has resumed from there with others. {SAME_ORDER} Choose"
                " another --run-dir."
            )
        if self._changed(self._began, _CONSEQUENCES):
            _resumed_with_changes[self._checkpoint] = self._began

    def _changed_by_script(self, roles: Iterable[Role]) -> dict[str, Any]:
        """Since the checkpoint, and not because the number of workers has changed."""
        return {
            name: before
            for name, before in self._changed(self._last, roles).items()
            if not (self._resized and _SCALES_WITH_WORKERS.search(name))
        }

    def _changed(self, before: dict[str, Any], roles: Iterable[Role]) -> dict[str, Any]:
        return {
            name: before[name]
            for name, (value, role) in self._current.items()
            if role in roles and before.get(name, value) != value
        }

    def _refuse(self, changed: dict[str, Any], problem: str, advice: str) -> None:
        if listed := self._run.broadcast(self._list(changed)):
            raise UsageError(f"{problem}: {listed}. {advice}")

    def _list(self, changed: dict[str, Any]) -> str:
        parts = [
            f"{name} has changed from {_brief(before)} to {_brief(self._current[name].value)}"
            for name, before in changed.items()
        ]
        more = [f"and {len(parts) - _MAX_LISTED} more"] if len(parts) > _MAX_LISTED else []
        return "; ".join(parts[:_MAX_LISTED] + more)


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
