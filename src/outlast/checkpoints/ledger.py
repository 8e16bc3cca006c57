"""The leader's changes to a run's checkpoints: stage, commit, delete, and tidy up after a crash.

The journal record is the commit point, and comes before any rename or removal. A crash in between
leaves work that the next leader completes, and a deposed leader is stopped before it begins.
"""

import contextlib
import itertools

from outlast.checkpoints.journal import Committed, Deleted, Journal, Reserved
from outlast.checkpoints.manifest import CheckpointReader, write_manifest
from outlast.core.catalog import Catalog, Entry
from outlast.core.values import FileSum
from outlast.errors import CheckpointError

CHECKPOINTS = "checkpoints"
STAGING = "staging"
ASIDE = "aside"


class Ledger:
    """For the holder of the journal's latest term, from one thread at a time."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._storage = journal.storage
        self._attempts = itertools.count(1)

    def recover(self) -> Catalog:
        """Completes what earlier leaders committed to, and removes what they only began."""
        journal, storage = self._journal, self._storage
        if journal.last_commit is not None and storage.renames:
            self._publish(journal.last_commit)
        present = {f"{CHECKPOINTS}/{name}" for name in storage.names(CHECKPOINTS)}
        for folder in present:
            if folder in journal.deleted:
                self._remove(journal.deleted[folder])
            elif journal.reserved.get(folder) is False and not journal.damage:
                storage.remove(folder)
        for name in storage.names(STAGING):
            term = name.partition("-")[0]
            if term.isdigit() and int(term) < journal.term and not journal.damage:
                storage.remove(f"{STAGING}/{name}")
        for entry in strays(journal):
            journal.append(Committed(entry, entry.folder))
        return catalog_of(journal)

    def stage(self, name: str) -> str:
        """A folder that no other attempt has used, or will."""
        journal = self._journal
        if self._storage.renames:
            return f"{STAGING}/{journal.term}-{next(self._attempts)}-{name}"
        folders = (f"{CHECKPOINTS}/{name}{f'.{n}' if n > 1 else ''}" for n in itertools.count(1))
        folder = next(
            f for f in folders if f not in journal.reserved and not self._storage.names(f)
        )
        journal.append(Reserved(folder))
        return folder

    def commit(
        self, staged: str, entry: Entry, files: dict[str, FileSum], rejected: list[str]
    ) -> None:
        """Returns once the checkpoint would survive a power loss."""
        storage = self._storage
        for name, file in files.items():  # Proves that every node wrote to the folder that we see.
            if storage.size(f"{staged}/{name}") != file.size:
                raise OSError(f"{storage.locate(f'{staged}/{name}')} has the wrong size")
        write_manifest(storage, staged, entry, files)
        displaces = staged != entry.folder and storage.exists(entry.folder)
        record = Committed(entry, staged, displaces, rejected)
        self._journal.append(record)
        self._publish(record)

    def discard(self, staged: str) -> None:
        """Removes an attempt, unless its commit was recorded."""
        last = self._journal.last_commit
        if (last is None or last.staged != staged) and not self._journal.superseded():
            self._storage.remove(staged)

    def delete(self, entry: Entry) -> None:
        record = Deleted(entry.name, entry.attempt, entry.folder)
        self._journal.append(record)
        self._remove(record)

    def _publish(self, record: Committed) -> None:
        storage, entry = self._storage, record.entry
        if record.staged == entry.folder or not storage.exists(record.staged):
            return
        if self._holds(entry.folder, entry.attempt):  # Power failed before the old name was gone.
            return
        if record.displaces and storage.exists(entry.folder):
            aside = f"{ASIDE}/{entry.name}.before-{entry.attempt}"
            # The committer insists on this name: if a successor has used it, its own move fails.
            if not record.staged.startswith(f"{STAGING}/{self._journal.term}-") and storage.exists(
                aside
            ):
                aside += f".{self._journal.term}"
            storage.rename(entry.folder, aside)
        storage.rename(record.staged, entry.folder)

    def _remove(self, record: Deleted) -> None:
        storage = self._storage
        parent, _, name = record.folder.rpartition("/")
        if parent != CHECKPOINTS or name in ("", ".", ".."):
            return  # Whatever a record says, nothing else is ours to delete.
        if not storage.renames:
            storage.remove(record.folder)
            return
        # Names recur: the folder may be a later attempt's by now, and this one's moved aside.
        displaced = [f"{ASIDE}/{each}" for each in storage.names(ASIDE) if each.startswith(name)]
        for folder in [record.folder, *displaced]:
            if self._holds(folder, record.attempt):
                doomed = f"{STAGING}/{self._journal.term}-{next(self._attempts)}-deleted"
                storage.rename(folder, doomed)  # So that none is ever half there.
                storage.remove(doomed)

    def _holds(self, folder: str, attempt: str) -> bool:
        try:
            return CheckpointReader(self._storage, folder).manifest.attempt == attempt
        except CheckpointError:
            return False


def strays(journal: Journal) -> list[Entry]:
    """Checkpoints that were copied into a run which has none of its own, oldest first."""
    storage = journal.storage
    if journal.last_commit is not None or journal.damage or journal.reserved:
        return []
    entries = []
    for name in storage.names(CHECKPOINTS):
        with contextlib.suppress(CheckpointError):
            folder = f"{CHECKPOINTS}/{name}"
            entries.append(CheckpointReader(storage, folder).manifest.entry(folder))
    return sorted(entries, key=lambda entry: entry.step)


def catalog_of(journal: Journal) -> Catalog:
    entries = [*journal.entries.values(), *strays(journal)]
    return Catalog(entries, unreadable=not entries and _has_unlisted(journal))


def _has_unlisted(journal: Journal) -> bool:
    names = journal.storage.names(CHECKPOINTS)
    folders = (f"{CHECKPOINTS}/{name}" for name in names if name.startswith("step-"))
    return any(journal.damage or folder not in journal.reserved for folder in folders)
