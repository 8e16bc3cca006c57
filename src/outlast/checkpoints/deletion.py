"""When and how checkpoints are deleted.

A committed checkpoint is deleted only when the retention policy, ``core.checkpointing.retention``,
no longer keeps it, or when a new one takes its name. ``CheckpointStore.delete`` records that in the
journal, and then calls ``remove_checkpoint``. If the leader dies in between, the next leader does.

A save that fails is removed by ``CheckpointStore.discard``. One that a crash cut short is removed
by the next leader, with the other two functions here.
"""

from collections.abc import Callable, Container

from outlast.checkpoints import layout
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Deleted
from outlast.checkpoints.layout import ASIDE, STAGING
from outlast.checkpoints.manifest import MANIFEST, holds_attempt


def remove_checkpoint(journal: Journal, record: Deleted, temporary: Callable[[str], str]) -> None:
    """Carries out a recorded deletion. ``temporary`` gives a name that a folder can be moved to."""
    storage = journal.storage
    if not layout.may_hold_checkpoint(record.folder):
        return  # A damaged or forged record must not make us delete anything else.
    if not storage.supports_rename:
        # An interrupted removal may have deleted the manifest already.
        ours = journal.reserved.get(record.folder)
        no_manifest = not storage.exists(f"{record.folder}/{MANIFEST}")
        if holds_attempt(storage, record.folder, record.attempt) or (no_manifest and ours):
            storage.remove(record.folder)
        return
    # A later save of the same step may have taken the name, and moved this checkpoint to aside/.
    name = record.folder.rpartition("/")[2]
    displaced = [f"{ASIDE}/{each}" for each in storage.names(ASIDE) if each.startswith(name)]
    for folder in [record.folder, *displaced]:
        if holds_attempt(storage, folder, record.attempt):
            # Move it first, so that a crash leaves no half-deleted folder under a real name.
            trash = temporary(folder)
            storage.rename(folder, trash)
            storage.remove(trash)


def remove_temporaries(journal: Journal) -> None:
    """Removes the temporary folders that earlier leaders left in ``checkpoints/``."""
    for folder in layout.checkpoint_folders(journal.storage):
        if (layout.term_of_temporary(folder) or journal.term) < journal.term:
            journal.storage.remove(folder)


def remove_uncommitted(journal: Journal, spared: Container[str]) -> None:
    """Removes the saves that earlier leaders began and never committed."""
    storage = journal.storage
    if journal.damage:
        return  # A lost record may have committed any of them.
    for folder in layout.checkpoint_folders(storage):
        if journal.reserved.get(folder) is False and folder not in spared:
            storage.remove(folder)
    for name in storage.names(STAGING):
        term = name.partition("-")[0]
        if term.isdigit() and int(term) < journal.term:
            storage.remove(f"{STAGING}/{name}")
