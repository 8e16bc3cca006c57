"""The leader's changes to a run's checkpoints: stage, commit, delete, and tidy up after a crash.

The journal record is the commit point, and comes before any rename or removal. A crash in between
leaves work that the next leader completes, and a deposed leader is stopped before it begins.
"""

import contextlib
import itertools
import re

from outlast.checkpoints.journal import JOURNAL, Amended, Committed, Deleted, Journal, Reserved
from outlast.checkpoints.manifest import MANIFEST, CheckpointReader, write_manifest
from outlast.core.catalog import Catalog, Entry
from outlast.core.records import EVENTS
from outlast.core.values import FileSum
from outlast.errors import CheckpointError

CHECKPOINTS = "checkpoints"
STAGING = "staging"
ASIDE = "aside"
# All that Outlast itself puts into a run's folder.
OWN_NAMES = {CHECKPOINTS, STAGING, ASIDE, JOURNAL, EVENTS, "leases", "logs", "requests"}


class Ledger:
    """For the holder of the journal's latest term, from one thread at a time."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._storage = journal.storage
        self._attempts = itertools.count(1)
        self._in_use: set[str] = set()  # Reserved in this term, and still being written.

    def recover(self) -> Catalog:
        """Completes what earlier leaders committed to, and removes what they only began."""
        journal, storage = self._journal, self._storage
        if journal.last_commit is not None and storage.renames:
            self._publish(journal.last_commit)
        for deleted in journal.deleted.values():
            self._remove(deleted)
        for folder in (f"{CHECKPOINTS}/{name}" for name in storage.names(CHECKPOINTS)):
            if journal.reserved.get(folder) is False and not journal.damage:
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
        return self.reserve(name)

    def reserve(self, name: str) -> str:
        """An empty folder in ``checkpoints/``, with a number after the name if that is taken.

        An upload to object storage replaces what is there, so no name is used twice there: a node
        that was cut off may still be writing.
        """
        journal, storage = self._journal, self._storage
        taken = self._in_use if storage.renames else journal.reserved
        names = (f"{name}{f'.{n}' if n > 1 else ''}" for n in itertools.count(1))
        free = (each for each in names if not {each, f"../{each}"} & journal.entries.keys())
        folders = (f"{CHECKPOINTS}/{each}" for each in free)
        folder = next(f for f in folders if f not in taken and not storage.names(f))
        journal.append(Reserved(folder))
        self._in_use.add(folder)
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
        self._in_use.discard(staged)
        self._publish(record)

    def amend(self, entry: Entry) -> None:
        self._journal.append(Amended(entry))

    def discard(self, staged: str) -> None:
        """Removes an attempt, unless its commit was recorded or its folder is a script's own."""
        journal, last = self._journal, self._journal.last_commit
        ours = staged in self._in_use or staged.startswith(f"{STAGING}/")
        if ours and (last is None or last.staged != staged) and not journal.superseded():
            self._in_use.discard(staged)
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
        name = record.folder.rpartition("/")[2]
        if not may_hold_checkpoint(record.folder):
            return  # Whatever a record says, nothing else is ours to delete.
        if not storage.renames:
            # A removal that was cut short may have taken the manifest already.
            ours = self._journal.reserved.get(record.folder)
            bare = not storage.exists(f"{record.folder}/{MANIFEST}")
            if self._holds(record.folder, record.attempt) or (bare and ours):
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


def may_hold_checkpoint(folder: str) -> bool:
    """Whether it lies directly in ``checkpoints/``, or beside that and is none of Outlast's."""
    parent, _, name = folder.rpartition("/")
    beside = "/" not in folder and name not in OWN_NAMES
    return name not in ("", ".", "..") and (parent == CHECKPOINTS or beside)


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
    folders = (f"{CHECKPOINTS}/{name}" for name in journal.storage.names(CHECKPOINTS))
    return any(
        name == MANIFEST or re.fullmatch(r"shard-\d+-of-\d+\.safetensors", name)
        for folder in folders
        if journal.damage or folder not in journal.reserved
        for name in journal.storage.names(folder)
    )
