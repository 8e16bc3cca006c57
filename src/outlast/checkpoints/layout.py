"""The names in a run's folder."""

import re

from outlast.checkpoints.journal.log import JOURNAL
from outlast.protocol.entries import LAST_SNAPSHOT
from outlast.protocol.records import EVENTS
from outlast.storage.base import Storage

CHECKPOINTS = "checkpoints"
STAGING = "staging"
ASIDE = "aside"
# All that Outlast itself puts into a run's folder.
OWN_NAMES = {
    CHECKPOINTS,
    STAGING,
    ASIDE,
    LAST_SNAPSHOT,
    JOURNAL,
    EVENTS,
    "leases",
    "logs",
    "requests",
}


def checkpoint_folders(storage: Storage) -> list[str]:
    return [f"{CHECKPOINTS}/{name}" for name in storage.names(CHECKPOINTS)]


def may_hold_checkpoint(folder: str) -> bool:
    """Whether it lies directly in ``checkpoints/``, or beside that and is none of Outlast's."""
    parent, _, name = folder.rpartition("/")
    beside = "/" not in folder and name not in OWN_NAMES
    return name not in ("", ".", "..") and (parent == CHECKPOINTS or beside)


def temporary(term: int, number: int) -> str:
    """A temporary name in ``checkpoints/``, for when ``staging/`` is on another file system."""
    return f"{CHECKPOINTS}/.outlast-{term}-{number}"


def term_of_temporary(folder: str) -> int | None:
    """The term that made this temporary folder, or None if it is not one."""
    match = re.fullmatch(rf"{CHECKPOINTS}/\.outlast-(\d+)-\d+", folder)
    return int(match[1]) if match else None
