"""Measures the room that is left on the disk of a run's checkpoints."""

import asyncio
import contextlib
import functools
import os
import shutil
from collections.abc import Callable

from outlast.checkpoints.manifest import CheckpointReader
from outlast.core.actions import DiskMeasured
from outlast.core.job import Job
from outlast.errors import CheckpointError
from outlast.protocol.entries import CatalogEntry
from outlast.storage.base import Storage
from outlast.system.executor import SerialExecutor

_EVERY_S = 1.0


async def watch(
    storage: Storage, job: Job, executor: SerialExecutor, handle: Callable[[DiskMeasured], None]
) -> None:
    """Runs until it is cancelled.

    A save takes room that retention gives back after it. So the disk is measured between saves, and
    on the ``executor`` that deletes checkpoints, after it has done so.
    """
    latest = job.catalog.latest(nonfinite=True)
    size_bytes: int | None = None
    while True:
        await asyncio.sleep(_EVERY_S)
        before, latest = latest, job.catalog.latest(nonfinite=True)
        just_saved = (latest and latest.attempt) != (before and before.attempt)
        if job.is_saving and not just_saved:
            continue
        if size_bytes is None or just_saved:
            size_bytes = await executor.run(functools.partial(_size_bytes, storage, latest))
        try:
            left_bytes, total_bytes, is_memory = await executor.run(lambda: _measure(storage))
        except OSError:
            continue  # Storage may be away for a while.
        if total_bytes:  # A mounted bucket may claim to have no size.
            handle(DiskMeasured(left_bytes, total_bytes, size_bytes, just_saved, is_memory))


def _size_bytes(storage: Storage, entry: CatalogEntry | None) -> int:
    with contextlib.suppress(OSError, CheckpointError):
        files = CheckpointReader(storage, entry.folder).manifest.files if entry else {}
        return sum(file.size for file in files.values())
    return 0


def _measure(storage: Storage) -> tuple[int, int, bool]:
    path = storage.locate("checkpoints")  # It may be a link to another disk.
    path = path if os.path.isdir(path) else storage.locate("")
    usage = shutil.disk_usage(path)
    return usage.free, usage.total, _is_tmpfs(os.stat(path).st_dev)


@functools.cache
def _is_tmpfs(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        return any(line.split()[2] == number and " - tmpfs " in line for line in mounts)
