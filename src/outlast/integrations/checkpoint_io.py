"""Waits for a Lightning ``CheckpointIO``, which may return before it has written its file."""

import contextlib
import os
import time
import zipfile
from collections.abc import Callable
from typing import Any

from outlast.checkpoints import folders
from outlast.errors import UsageError
from outlast.storage.factory import open_storage
from outlast.worker.heartbeat import heartbeat

PATIENCE_S = 60.0


def wait_until_written(strategy: Any, path: str, load: Callable[[], object]) -> None:
    """Call it on rank 0 after a save. ``load`` reads ``path`` as a resume would."""
    _finish_queued_saves(io := strategy._checkpoint_io)
    saves_by_itself = not strategy.save_checkpoint.__qualname__.startswith("Strategy.")
    # It is sharded, so one rank cannot load it alone.
    if saves_by_itself and os.path.isdir(path):
        return
    writer = type(strategy if io is None else io).__name__
    seen, since, tried, problem = None, time.monotonic(), False, "it does not exist"
    while not is_complete_archive(path):
        if (sizes := _sizes(os.path.dirname(path))) != seen:
            seen, since, tried = sizes, time.monotonic(), False
            heartbeat()
        elif os.path.exists(path) and not tried:
            try:
                load()
                return
            except Exception as error:
                tried, problem = True, f"loading it raises {error!r:.300}"
        elif time.monotonic() - since > PATIENCE_S:
            raise UsageError(
                f"{writer} has not written a whole {path}: {problem}, and nothing has"
                f" been written for {PATIENCE_S:g} s. With LightningCallback, a CheckpointIO must"
                " write to the path that it is given."
            )
        time.sleep(0.05)


def _finish_queued_saves(io: Any) -> None:
    """Waits for an ``AsyncCheckpointIO``, and raises its error now instead of at the next save."""
    while io is not None:
        if any(kind.__name__ == "AsyncCheckpointIO" for kind in type(io).__mro__):
            if io._executor is not None:
                io._executor.submit(int).result()
            if io._error is not None:
                raise io._error
        io = getattr(io, "checkpoint_io", None)


def is_complete_archive(path: str) -> bool:
    """Whether ``torch.save`` has finished: it writes the zip file's directory last."""
    with (
        contextlib.suppress(OSError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        return any(name.endswith("/data.pkl") for name in file.namelist())
    return False


def _sizes(folder: str) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError):  # A temporary file was renamed meanwhile.
        return folders.listing(open_storage(folder), "")
    return {}
