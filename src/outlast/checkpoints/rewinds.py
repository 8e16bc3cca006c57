"""``--resume-from``: finds the checkpoint that it names, and takes the run back there, once.

One journal record makes the whole change. The checkpoints that it undoes stay in their folders, so
an operator can return to them until newer ones have taken their places.
"""

import contextlib
import os
import re

import msgspec

from outlast.checkpoints import folders, lookup
from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Rewound
from outlast.checkpoints.manifest import MANIFEST, CheckpointReader, read_manifest
from outlast.checkpoints.store import CheckpointStore
from outlast.errors import CheckpointError, UsageError
from outlast.protocol.entries import LAST_SNAPSHOT, CatalogEntry, ResumeRequest, Rewind, folder_name
from outlast.storage.base import is_url
from outlast.storage.factory import open_storage

_MAX_LISTED = 20


class Target(msgspec.Struct, frozen=True):
    """Where a run is to go back to."""

    request: ResumeRequest
    step: int
    line: list[CatalogEntry]  # It and the checkpoints before it, if they are this run's.
    foreign: CheckpointReader | None = None


def is_done(journal: Journal, text: str) -> bool:
    """Whether an earlier launch has gone back there, however it spelled the place."""
    request = _request(journal, text)
    return any(
        earlier.repeat == request.repeat
        and any(ours and ours == theirs for ours, theirs in _spellings(request, earlier))
        for earlier in journal.resume_requests
    )


def once_more(journal: Journal, text: str) -> str:
    """The value that goes back to the same place again."""
    repeat = max(request.repeat for request in journal.resume_requests) + 1
    return f"{_request(journal, text).place}#{repeat}"


def find(journal: Journal, text: str, *, nonfinite: bool) -> Target:
    """Changes nothing. Raises ``UsageError`` if the run could not go on from there."""
    request = _request(journal, text)
    try:
        if entry := _own(journal, request.place):
            reader = CheckpointReader(journal.storage, journal.folder_of(entry))
            target = Target(request, entry.step, journal.line_to(entry))
        elif request.place.isdecimal():
            if int(request.place):
                raise CheckpointError(f"the run has no checkpoint of that step. {_offer(journal)}")
            return Target(request, 0, [])
        else:
            reader = _foreign(journal, request.place)
            target = Target(request, reader.manifest.step, [], reader)
        folders.check_sizes(reader)
        if not (reader.manifest.finite or nonfinite):
            raise CheckpointError("its weights are not finite. --resume-nonfinite takes it anyway")
    except CheckpointError as error:
        raise UsageError(f"--resume-from {text}: {error}") from None
    return target


def go_back(journal: Journal, store: CheckpointStore, target: Target) -> Rewind:
    kept, imported = [entry.name for entry in target.line], None
    if target.foreign is not None:
        imported = _copy_in(journal, store, target.foreign)
        kept = [imported.name]
    snapshots = [f"{LAST_SNAPSHOT}/{name}" for name in journal.storage.names(LAST_SNAPSHOT)]
    rewind = Rewind(target.step, kept, imported, target.request, snapshots=snapshots)
    journal.append(Rewound(rewind))
    for folder in snapshots:
        store.discard(folder)
    return rewind


def stored_snapshot_step(journal: Journal) -> int:
    """How far a framework's ``last-snapshot/`` has got, or 0."""
    steps = [0]
    for name in journal.storage.names(LAST_SNAPSHOT):
        with contextlib.suppress(CheckpointError):  # The callback passes over such a one too.
            steps.append(CheckpointReader(journal.storage, f"{LAST_SNAPSHOT}/{name}").manifest.step)
    return max(steps)


def _request(journal: Journal, text: str) -> ResumeRequest:
    marked = re.fullmatch(r"(.+)#([0-9]{1,9})", text, re.DOTALL)
    place, repeat = (marked[1], int(marked[2])) if marked else (text, 1)
    place = place.rstrip("/") or "/"
    entry = _own(journal, place)
    path = "" if place.isdecimal() else _absolute(place)
    return ResumeRequest(place, repeat, path, entry.attempt if entry else "")


def _spellings(one: ResumeRequest, other: ResumeRequest) -> list[tuple[str, str]]:
    return [(one.place, other.place), (one.path, other.path), (one.attempt, other.attempt)]


def _absolute(place: str) -> str:
    return place if is_url(place) else os.path.realpath(place)


def _own(journal: Journal, place: str) -> CatalogEntry | None:
    """By its step, name or folder. Of two with one step, it is the one that counts now."""
    entries = [*reversed(journal.entries.values()), *reversed(journal.undone.values())]
    if place.isdecimal():
        return next((entry for entry in entries if entry.step == int(place)), None)
    path, locate = _absolute(place), journal.storage.locate
    by_path = (entry for entry in entries if _absolute(locate(entry.folder)) == path)
    return next(by_path, None) or journal.entries.get(place) or journal.undone.get(place)


def _offer(journal: Journal) -> str:
    steps = sorted({e.step for e in [*journal.entries.values(), *journal.undone.values()]})
    if not steps:
        return "It has none at all: is --run-dir the right one?"
    listed = "..., " * (len(steps) > _MAX_LISTED) + ", ".join(map(str, steps[-_MAX_LISTED:]))
    return f"It has those of {listed}, and 0 is its beginning"


def _foreign(journal: Journal, place: str) -> CheckpointReader:
    if _absolute(place) == _absolute(journal.storage.location):
        raise CheckpointError(f"that is the run's own folder, so name a step. {_offer(journal)}")
    reader = lookup.read_latest(place, lambda found: found)
    if reader.manifest.training:
        raise CheckpointError(
            "it is of one of that script's later trainings, which need the results of the earlier"
            " ones. Copy the whole run folder, and go back in the copy"
        )
    return reader


def _copy_in(journal: Journal, store: CheckpointStore, reader: CheckpointReader) -> CatalogEntry:
    """The run then needs the other no more. The manifest comes last, and names that other run."""
    source, storage = open_storage(reader.locate("").rstrip("/")), journal.storage
    folder = store.reserve(reader.manifest.name.rpartition("/")[2])
    try:
        folders.copy_verified(reader, storage, folder)
        storage.replace(f"{folder}/{MANIFEST}", read_manifest(source, ""))
    except CheckpointError as error:
        store.discard(folder)
        raise UsageError(f"--resume-from: {error}") from None
    return msgspec.structs.replace(reader.manifest.entry(folder), name=folder_name(folder))
