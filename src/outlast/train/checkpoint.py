"""A folder of a script's own files, here or in object storage."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from outlast.checkpoints import folders
from outlast.checkpoints.storage import is_url, open_storage
from outlast.core.catalog import Entry
from outlast.core.metrics import thaw
from outlast.errors import UsageError
from outlast.worker.probe import heartbeat


class Checkpoint:
    def __init__(self, path: "str | os.PathLike[str]") -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"a Checkpoint takes the path or URL of a folder, not {path!r}")
        self.path = os.fspath(path)

    @classmethod
    def from_directory(cls, path: "str | os.PathLike[str]") -> "Checkpoint":
        return cls(os.path.abspath(path))

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """A local folder to read: the checkpoint itself, or a download that is removed after."""
        if not is_url(self.path):
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="outlast-checkpoint-") as folder:
            yield self.to_directory(folder)

    def to_directory(self, path: "str | os.PathLike[str] | None" = None) -> str:
        """Copies the files into ``path``, or a new temporary folder, and returns that.

        Those of a committed checkpoint are checked on the way: damage raises ``CheckpointError``.
        """
        source = open_storage(self.path)
        if not (os.path.isdir(self.path) or source.names("")):
            raise FileNotFoundError(errno.ENOENT, "There is no such checkpoint", self.path)
        folder = tempfile.mkdtemp(prefix="outlast-checkpoint-") if path is None else os.fspath(path)
        if resolved(folder) != resolved(self.path):
            os.makedirs(folder, exist_ok=True)
            folders.download(source, open_storage(folder), heartbeat)
        return folder

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and resolved(self.path) == resolved(other.path)

    def __hash__(self) -> int:
        return hash(resolved(self.path))

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r})"


class ReportedCheckpointStatus(Enum):
    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_FAILED = "VALIDATION_FAILED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"


@dataclass(frozen=True)
class ReportedCheckpoint:
    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus


def reported(run_dir: str, entry: Entry) -> ReportedCheckpoint:
    return ReportedCheckpoint(
        Checkpoint(f"{run_dir}/{entry.folder}"),
        thaw(entry.metrics),
        ReportedCheckpointStatus(entry.status.upper()),
    )


def resolved(location: str) -> str:
    """One spelling for each place: without links, ``..`` or a last slash."""
    if not is_url(location):
        return os.path.realpath(location)
    scheme, _, rest = location.partition("://")
    return f"{scheme}:/{os.path.normpath('/' + rest.lstrip('/'))}"
