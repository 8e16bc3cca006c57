"""Whether the checkpoints that a run has logged are still in its folder. No data is read."""

import re
from collections.abc import Collection

from outlast.checkpoints.manifest import MANIFEST
from outlast.storage.base import Storage


def absent(storage: Storage, names: Collection[str]) -> set[str]:
    """A name is a path from ``checkpoints/``. Where storage cannot tell, none is absent."""
    try:
        return _absent(storage, names)
    except (OSError, ValueError):
        return set()


def _absent(storage: Storage, names: Collection[str]) -> set[str]:
    if storage.renames:
        return {name for name in names if not storage.exists(f"{_folder(name)}/{MANIFEST}")}
    # In object storage, one listing stands in for a request for each. A step that was saved
    # again has a number after its name there.
    parents = {_folder(name).rpartition("/")[0] for name in names}
    found = {f"{parent}/{each}".lstrip("/") for parent in parents for each in storage.names(parent)}
    found |= {re.sub(r"(/step-\d+)\.\d+$", r"\1", folder) for folder in found}
    return {name for name in names if _folder(name) not in found}


def _folder(name: str) -> str:
    return name.removeprefix("../") if name.startswith("../") else f"checkpoints/{name}"
