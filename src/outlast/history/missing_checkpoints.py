"""Finds the checkpoints that the event log lists and the run folder lacks. No data is read."""

import re
from collections.abc import Collection

from outlast.checkpoints.manifest import MANIFEST
from outlast.storage.base import Storage


def find(storage: Storage, names: Collection[str]) -> set[str]:
    """Names are relative to ``checkpoints/``. If storage cannot be read, none is returned."""
    try:
        return _find(storage, names)
    except (OSError, ValueError):
        return set()


def _find(storage: Storage, names: Collection[str]) -> set[str]:
    if storage.is_local:
        return {name for name in names if not storage.exists(f"{_folder(name)}/{MANIFEST}")}
    # In object storage, list the folder once instead of asking for each checkpoint. There, a step
    # that was saved twice has a number appended to its name.
    parents = {_folder(name).rpartition("/")[0] for name in names}
    found = {f"{parent}/{each}".lstrip("/") for parent in parents for each in storage.names(parent)}
    found |= {re.sub(r"(/step-\d+)\.\d+$", r"\1", folder) for folder in found}
    return {name for name in names if _folder(name) not in found}


def _folder(name: str) -> str:
    return name.removeprefix("../") if name.startswith("../") else f"checkpoints/{name}"
