"""Strikes and quarantines in the run folder. Every function that takes storage blocks.

Only a leader may append to the journal. So ``outlast readmit`` leaves a file in ``requests/``.
The coordinator turns it into a record: at once if the run is live, and otherwise at its next start.
The file names one entry of the quarantine, so it cannot end a later quarantine of the same node.
"""

import time

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Quarantined, Readmitted, Struck
from outlast.coordinator.mailbox import REQUESTS, withdraw
from outlast.core.health.strikes import Dated
from outlast.protocol.health import HealthChange, QuarantineEntry, Strike
from outlast.storage.base import Storage

_PREFIX = "readmit-"


def ask_readmission(storage: Storage, entry_id: str) -> None:
    storage.create(f"{REQUESTS}/{_PREFIX}{entry_id}", b"")


def readmissions_among(names: list[str]) -> list[str]:
    """The ids of the entries that these files in ``requests/`` ask to end."""
    return [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]


def asked_readmissions(storage: Storage) -> list[str]:
    return readmissions_among(storage.names(REQUESTS))


def record(journal: Journal, change: HealthChange) -> None:
    if isinstance(change, Strike):
        journal.append(Struck(change, time.time()))
    elif isinstance(change, QuarantineEntry):
        journal.append(Quarantined(change))
    else:
        journal.append(Readmitted(change))
        withdraw(journal.storage, f"{REQUESTS}/{_PREFIX}{change.id}")


def strikes(journal: Journal, now: float) -> list[Dated]:
    """With their times on the clock that shows ``now``."""
    wall = time.time()
    return [(now - max(wall - each.time, 0), each.strike) for each in journal.strikes]
