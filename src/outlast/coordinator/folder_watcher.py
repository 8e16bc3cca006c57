"""Notices that a live run's folder has been moved, deleted or replaced."""

import asyncio
from collections.abc import Callable

from outlast.checkpoints.journal.log import Journal, RunFolderGone
from outlast.coordinator.mailbox import poll_interval_s
from outlast.system.executor import SerialExecutor


class Moved(RunFolderGone):
    """The agents' own writes follow the folder. Workers know only its old path."""


def require_in_place(journal: Journal) -> None:
    """Blocks. Raises ``RunFolderGone``, or another ``OSError`` if storage cannot tell."""
    journal.require_same_run()
    storage = journal.storage
    if (now := storage.locate("")) != storage.location:
        raise Moved(f"the run folder {storage.location} has been moved to {now}")


async def watch(journal: Journal, on_gone: Callable[[RunFolderGone], None]) -> None:
    """Calls ``on_gone`` at each poll while the folder is gone. Runs until it is cancelled."""
    executor = SerialExecutor("outlast-folder")
    try:
        while True:
            await asyncio.sleep(poll_interval_s(journal.storage))
            try:
                await executor.run(lambda: require_in_place(journal))
            except RunFolderGone as gone:
                on_gone(gone)
            except OSError:
                pass  # Storage may be away for a while.
    finally:
        await executor.finish(0)


def exit_text(gone: RunFolderGone, reason: str, latest: str | None) -> str:
    """Corrects the core's ``reason`` for the exit, which promises a resume from the old path."""
    text = str(gone)
    if not isinstance(gone, Moved):
        text += ", so the job has ended and saved nothing more"
    elif latest is not None:
        text += f". With that as --run-dir, it resumes from {latest}."
    return text if str(gone) in reason else f"{reason}\n  But {text}"
