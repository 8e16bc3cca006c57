"""Checkpoints that lie in a run's folder, and that its journal does not list.

A copy of a live run lacks the last records, and records can be damaged. A manifest is written only
once all the files are, so a folder that has one is a checkpoint whatever the journal says.
"""

import contextlib
import os
from dataclasses import dataclass, field

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.layout import (
    CHECKPOINTS,
    checkpoint_folders,
    may_hold_checkpoint,
    term_of_temporary,
)
from outlast.checkpoints.manifest import MANIFEST, CheckpointReader, Manifest
from outlast.errors import CheckpointError, Unreadable, UsageError
from outlast.protocol.entries import CatalogEntry, folder_name


@dataclass
class UnlistedCheckpoints:
    adopted: list[CatalogEntry] = field(
        default_factory=list
    )  # Newer than all that the journal lists, so they count as the run's. Oldest first.
    outdated: list[str] = field(default_factory=list)  # Listed, and deleted by a lost record.
    unused: list[CatalogEntry] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)  # By folder: why.
    # The run folders that saved them here through a link.
    run_dirs: set[str] = field(default_factory=set)

    def remarks(self, journal: Journal, *, after_step: int = -1) -> list[str]:
        """Warnings for the user. Unused checkpoints are named only if they are past that step."""
        remarks = [f"{why}, and the journal does not list it" for why in self.unreadable.values()]
        if self.adopted and _has_had_checkpoints(journal):
            remarks.append(
                f"the journal in {journal.storage.location} has no record of"
                f" {_names(self.adopted)}. Newer than all that it lists, they count as the run's"
            )
        if unused := [entry for entry in self.unused if entry.step > after_step]:
            remarks.append(
                f"the journal in {journal.storage.location} does not list {_names(unused)}: older"
                " than one that it does, renamed, another run's, or once found damaged. To train"
                " from one, give its path to --resume-from"
            )
        return remarks


def find_unlisted(journal: Journal) -> UnlistedCheckpoints:
    """Reads only the manifests of folders that are not listed, and usually there are none."""
    storage, unlisted = journal.storage, UnlistedCheckpoints()
    listed = {entry.folder for entry in [*journal.entries.values(), *journal.undone.values()]}
    inside = checkpoint_folders(storage)
    found: list[tuple[CatalogEntry, Manifest, bool]] = []
    for folder in sorted({*inside, *storage.names("")} - listed):
        if not may_hold_checkpoint(folder) or term_of_temporary(folder) is not None:
            continue
        try:
            manifest = CheckpointReader(storage, folder).manifest
        except CheckpointError as error:
            if isinstance(error, Unreadable) and folder in inside:
                unlisted.unreadable[folder] = str(error)
            continue
        # A State's step that is saved again may have a number after its name.
        name = folder_name(folder)
        own_name = manifest.name in (name, name.rpartition(".")[0] * (manifest.kind == "state"))
        deleted = journal.deleted.get(folder)
        if (own_name or folder in inside) and not (deleted and deleted.attempt == manifest.attempt):
            found.append((manifest.entry(folder), manifest, own_name))
    if not found:
        return unlisted
    present = {
        name: entry
        for name, entry in journal.entries.items()
        if storage.exists(f"{journal.folder_of(entry)}/{MANIFEST}")
    }
    # One that is older than an undone checkpoint may well be of the undone history too.
    rivals = [*present.values(), *journal.undone.values()]
    newest = max((entry.step for entry in rivals if entry.finite), default=-1)
    seeding = not _has_had_checkpoints(journal)  # Then a user has put them there, by any name.
    lineage = {"", journal.run_id}
    for entry in list(present.values())[-1:]:  # This run may have been seeded from another.
        with contextlib.suppress(CheckpointError):
            lineage.add(CheckpointReader(storage, journal.folder_of(entry)).manifest.run_id)
    unlisted.run_dirs = {manifest.run_dir for _, manifest, _ in found if manifest.run_dir}
    for entry, manifest, own_name in sorted(found, key=lambda each: each[0].step):
        ours = own_name and (manifest.run_id in lineage or not journal.run_id)
        eligible = (ours or seeding) and (entry.folder, entry.attempt) not in journal.written_off
        new = entry.step > newest and entry.name not in present
        (unlisted.adopted if eligible and new else unlisted.unused).append(entry)
    if unlisted.adopted:
        unlisted.outdated = [
            name
            for name, entry in journal.entries.items()
            if not storage.names(journal.folder_of(entry))
        ]
    return unlisted


def require_own_checkpoints(run_dir: str, other: str) -> None:
    """Refuses a run whose ``checkpoints/`` is, through a link, also that other run's."""
    try:
        shared = os.path.samefile(f"{run_dir}/{CHECKPOINTS}", f"{other}/{CHECKPOINTS}")
        shared = shared and not os.path.samefile(run_dir, other)
    except OSError:
        return
    if shared:
        raise UsageError(
            f"{run_dir}/{CHECKPOINTS} is also the {CHECKPOINTS}/ of the run in {other}, so each"
            " would delete the other's. Give each a folder of its own."
        )


def _has_had_checkpoints(journal: Journal) -> bool:
    return journal.last_commit is not None or bool(journal.damage or journal.reserved)


def _names(entries: list[CatalogEntry]) -> str:
    names = ", ".join(entry.folder for entry in entries[-5:])
    return f"{names} and {len(entries) - 5} older" if len(entries) > 5 else names
