"""The files in a checkpoint that its format does not cover.

Each is checked, or listed as unchecked.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator

from outlast.verification.checks import naming
from outlast.verification.checks.inspection import Inspection
from outlast.verification.formats import dcp, deepspeed, loose
from outlast.verification.readers.files import Damage, Place, reading

_MOST_FILES = 100_000


def check(inspection: Inspection) -> None:
    """Checks those that hold tensors, each by its own file format."""
    names = _files(inspection)
    by_folder = defaultdict(list)
    for name in names:
        unfinished = any(map(naming.is_temporary, name.split("/")))
        if name not in inspection.opened and not unfinished and not name.endswith("/"):
            by_folder[name[: name.rfind("/") + 1]].append(name)
    known = {name[: name.rfind("/") + 1] for name in inspection.opened}
    for folder, inside in by_folder.items():
        place = inspection.place / folder.rstrip("/")
        if folder not in known and dcp.matches(place):
            values = dcp.check(inspection, folder)
            inspection.roots += [{folder[:-1]: values}, values]
        elif folder not in known and deepspeed.matches(place):
            deepspeed.check_files(inspection, folder)
        left = [name for name in inside if name not in inspection.opened]
        if tensors := [name for name in left if can_check(inspection.place, name)]:
            loose.add_roots(inspection, loose.check(inspection, tensors))
    inspection.unchecked += [name for name in names if name not in inspection.opened]


def can_check(place: Place, name: str) -> bool:
    """No rule asks for this file, so a link to elsewhere is no damage."""
    try:
        return loose.holds_tensors(place, name) and place.open(name) is not None
    except Damage:
        return False


def list_only(inspection: Inspection) -> None:
    inspection.unchecked += [name for name in _files(inspection) if name not in inspection.opened]


def _files(inspection: Inspection) -> list[str]:
    names = sorted(itertools.islice(_walk(inspection.place), _MOST_FILES + 1))
    if len(names) > _MOST_FILES:
        inspection.skipped(f"files past the first {_MOST_FILES:,}")
    return names


def _walk(place: Place) -> Iterator[str]:
    """A folder that is hidden, a link or unreadable is not entered, and ends in a slash."""
    if not place.local:
        try:
            with reading(place.location):
                yield from (name for name, _ in place.storage.files(place.path) if name)
        except Damage:
            pass
        return
    closed: list[OSError] = []
    for folder, inner, files in os.walk(place.location, onerror=closed.append):
        prefix = f"{folder}/".removeprefix(place.location).lstrip("/")
        left = [name for name in inner if name[0] == "." or os.path.islink(f"{folder}/{name}")]
        inner[:] = set(inner) - set(left)
        yield from (prefix + name for name in [*files, *(f"{name}/" for name in left)])
    yield from (f"{os.path.relpath(error.filename, place.location)}/" for error in closed)
