"""The leader's changes to a run's checkpoints: stage, commit, delete, and recover from a crash.

The journal record is the commit point, and comes before any rename or removal. A crash in between
leaves work that the next leader completes. A deposed leader fails to append its record, and so
changes nothing.
"""

import itertools
import os
import re
from collections.abc import Container

from outlast.checkpoints import deletion, folders, layout
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Amended, Committed, Deleted, Reserved
from outlast.checkpoints.layout import ASIDE, CHECKPOINTS, STAGING
from outlast.checkpoints.manifest import MANIFEST, holds_attempt, write_manifest
from outlast.checkpoints.unlisted import UnlistedCheckpoints, find_unlisted, require_own_checkpoints
from outlast.core.checkpointing.catalog import Catalog
from outlast.protocol.entries import LAST_SNAPSHOT, CatalogEntry
from outlast.protocol.values import FileSum
from outlast.storage.factory import open_storage


class CheckpointStore:
    """Only the current leader may use it, and from one thread at a time."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._storage = journal.storage
        self._attempts = itertools.count(1)
        self._in_use: set[str] = set()  # Reserved in this term, and still being written.
        self.remarks: list[str] = []  # What ``recover`` found that a user should know.

    def recover(self) -> Catalog:
        """Completes what earlier leaders committed to, and removes what they only began."""
        journal, storage = self._journal, self._storage
        storage.can_rename(STAGING, CHECKPOINTS)  # Fails at a link that leads nowhere.
        deletion.remove_temporaries(journal)
        if journal.last_commit is not None and storage.supports_rename:
            self._publish(journal.last_commit)
        for deleted in journal.deleted.values():
            deletion.remove_checkpoint(journal, deleted, self._temporary)
        for rewind in journal.rewinds[-1:]:
            for folder in rewind.snapshots:
                self.discard(folder)
        unlisted = find_unlisted(journal)
        for other in unlisted.run_dirs:
            require_own_checkpoints(storage.location, other)
        self.remarks = unlisted.remarks(journal)
        for entry in unlisted.adopted:
            journal.append(Committed(entry, entry.folder, rejected=unlisted.outdated))
        spared = {*unlisted.unreadable, *(entry.folder for entry in unlisted.unused)}
        deletion.remove_uncommitted(journal, spared)
        return self.catalog()

    def catalog(self) -> Catalog:
        """Once it has recovered."""
        return catalog_of(self._journal, UnlistedCheckpoints())

    def stage(self, name: str) -> str:
        """Returns a folder to write a save into. No other attempt has used it, or will."""
        journal = self._journal
        journal.require_same_run()
        if self._storage.can_rename(STAGING, CHECKPOINTS):
            return f"{STAGING}/{journal.term}-{next(self._attempts)}-{name}"
        return self._reserve(name, journal.reserved)  # A node that was cut off may still write.

    def reserve(self, name: str) -> str:
        """An empty folder in ``checkpoints/``, with a number after the name if that is taken.

        An upload to object storage replaces what is there, so no name is used twice there: a node
        that was cut off may still be writing.
        """
        taken = self._in_use if self._storage.supports_rename else self._journal.reserved
        return self._reserve(name, taken)

    def _reserve(self, name: str, taken: Container[str]) -> str:
        journal, storage = self._journal, self._storage
        names = (f"{name}{f'.{n}' if n > 1 else ''}" for n in itertools.count(1))
        listed = journal.entries.keys() | journal.undone.keys()
        free = (each for each in names if not {each, f"../{each}"} & listed)
        candidates = (f"{CHECKPOINTS}/{each}" for each in free)
        folder = next(f for f in candidates if f not in taken and not storage.names(f))
        journal.append(Reserved(folder))
        self._in_use.add(folder)
        return folder

    def commit(
        self, staged: str, entry: CatalogEntry, files: dict[str, FileSum], rejected: list[str]
    ) -> None:
        """Returns once the checkpoint would survive a power loss."""
        storage = self._storage
        self._journal.require_same_run()
        for name, file in files.items():  # Proves that every node wrote to the folder that we see.
            if storage.size(f"{staged}/{name}") != file.size:
                raise OSError(f"{storage.locate(f'{staged}/{name}')} has the wrong size")
        leader, linked = self._journal.leader, os.path.islink(storage.locate(CHECKPOINTS))
        run_id, run_dir = leader.run_id if leader else "", storage.locate("") * linked
        run_dir = run_dir.encode(errors="replace").decode()
        write_manifest(storage, staged, entry, files, run_id=run_id, run_dir=run_dir)
        if staged.startswith(f"{LAST_SNAPSHOT}/"):  # It is no checkpoint, so no record lists it.
            for name in storage.names(LAST_SNAPSHOT):
                if f"{LAST_SNAPSHOT}/{name}" != staged:
                    self.discard(f"{LAST_SNAPSHOT}/{name}")
            return
        displaces = staged != entry.folder and storage.exists(entry.folder)
        record = Committed(entry, staged, displaces, rejected)
        self._journal.append(record)
        self._in_use.discard(staged)
        self._publish(record)

    def amend(self, entry: CatalogEntry) -> None:
        self._journal.append(Amended(entry))

    def discard(self, staged: str) -> None:
        """Removes an attempt, unless its commit was recorded or its folder is a script's own."""
        journal, last = self._journal, self._journal.last_commit
        ours = staged in self._in_use or staged.startswith((f"{STAGING}/", f"{LAST_SNAPSHOT}/"))
        if ours and (last is None or last.staged != staged) and not journal.superseded():
            journal.require_same_run()
            self._in_use.discard(staged)
            self._storage.remove(staged)

    def delete(self, entry: CatalogEntry) -> None:
        record = Deleted(entry.name, entry.attempt, entry.folder)
        self._journal.append(record)
        deletion.remove_checkpoint(self._journal, record, self._temporary)

    def _publish(self, record: Committed) -> None:
        """Moves a committed checkpoint to its final name. Repeating it does no harm."""
        storage, entry = self._storage, record.entry
        if record.staged == entry.folder or not storage.exists(record.staged):
            return
        if holds_attempt(
            storage, entry.folder, entry.attempt
        ):  # The rename was done, but a power loss has left the old name too.
            return
        if record.displaces and storage.exists(entry.folder):
            above = ASIDE if storage.can_rename(CHECKPOINTS, ASIDE) else CHECKPOINTS
            aside = f"{above}/{entry.name}.before-{entry.attempt}"
            # The leader that committed may be deposed and still running these two renames. It
            # always uses the plain name. If we have finished its work meanwhile, that name is
            # taken, so its first rename fails and cannot move the new checkpoint away. Only a
            # successor may choose another name.
            if not record.staged.startswith(f"{STAGING}/{self._journal.term}-") and storage.exists(
                aside
            ):
                aside += f".{self._journal.term}"
            storage.rename(entry.folder, aside)
        if storage.can_rename(STAGING, CHECKPOINTS):
            storage.rename(record.staged, entry.folder)
            return
        # checkpoints/ has become a link to another file system since this was staged.
        source, copy = open_storage(storage.locate(record.staged)), self._temporary(entry.folder)
        folders.upload(source, dict(source.files("")), storage, copy, lambda: None)
        storage.rename(copy, entry.folder)
        storage.remove(record.staged)

    def _temporary(self, near: str) -> str:
        """A name that a folder can be renamed to or from, and that the next leader clears."""
        term, number = self._journal.term, next(self._attempts)
        if self._storage.can_rename(near.rpartition("/")[0], STAGING):
            return f"{STAGING}/{term}-{number}-deleted"
        return layout.temporary(term, number)


def catalog_of(journal: Journal, unlisted: UnlistedCheckpoints | None = None) -> Catalog:
    """The catalog as the next leader would recover it."""
    unlisted = unlisted or find_unlisted(journal)
    outdated = {*unlisted.outdated, *(entry.name for entry in unlisted.adopted)}
    entries = [entry for entry in journal.entries.values() if entry.name not in outdated]
    entries += unlisted.adopted
    # A run that has gone back to its beginning may start there, whatever lies in its folder.
    unreadable = not entries and not journal.is_at_beginning and _has_unlisted(journal)
    undone, abandoned = journal.undone.values(), journal.abandoned
    return Catalog(entries, undone, abandoned, unreadable=unreadable, is_rewound=journal.is_rewound)


def _has_unlisted(journal: Journal) -> bool:
    return any(
        name == MANIFEST or re.fullmatch(r"shard-\d+-of-\d+\.safetensors", name)
        for folder in layout.checkpoint_folders(journal.storage)
        if journal.damage or folder not in journal.reserved
        for name in journal.storage.names(folder)
    )
