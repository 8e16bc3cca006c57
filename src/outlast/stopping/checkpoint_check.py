"""Checks that a stopped job has left a new checkpoint, and that it verifies."""

import contextlib
import os
import time
from dataclasses import replace

from outlast.errors import CheckpointError, UsageError
from outlast.stopping.options import StopOptions, StopOutcome, StopResult, result
from outlast.stopping.process_tree import describe_all
from outlast.storage.base import is_url
from outlast.system.processes import Process
from outlast.verification.api import Saved
from outlast.verification.inventory import Inventory
from outlast.verification.verdict import Verification

_LIST_EVERY_S = 5.0


class CheckpointCheck:
    """For a script that saves by itself. Create it before the signal, to list what is old."""

    def __init__(self, folder: str | None, options: StopOptions) -> None:
        self._options = options
        self._before: Inventory | None = None
        self._listed_at, self._note = time.monotonic(), ""
        if folder is None or options.no_checkpoint:
            return
        try:
            self._before = Inventory.take(folder)
        except CheckpointError as error:
            raise UsageError(f"--checkpoint-dir: {error}. The job was left alone.") from None
        newest = self._before.newest
        absent = "does not exist yet" if _is_absent(folder) else "has no checkpoint yet"
        options.say(f"the newest checkpoint is {_name(newest)}" if newest else f"{folder} {absent}")

    def progress_note(self, *, now: bool = False) -> str:
        """Says whether a new checkpoint has appeared, for the progress line."""
        due = now or time.monotonic() - self._listed_at > _LIST_EVERY_S
        if self._before is not None and due:
            with contextlib.suppress(CheckpointError):
                new = Inventory.take(self._before.folder).new_since(self._before)
                self._note = f"; {_name(new)} has appeared" if new else "; no new checkpoint yet"
            self._listed_at = time.monotonic()
        return self._note

    def conclude(self) -> StopResult:
        before = self._before
        if self._options.no_checkpoint:
            return result(StopOutcome.STOPPED, "stopped; no checkpoint was expected")
        if before is None:
            text = "stopped, but nothing was proven: no checkpoint folder is known"
            return result(StopOutcome.STOPPED, f"{text} (--checkpoint-dir names it)")
        after = Inventory.take(before.folder)
        if new := after.new_since(before):
            return result_of(self._options.verify(lambda progress: after.verify(new, progress)))
        text = f"it exited with no new checkpoint in {before.folder}"
        if after.newest is not None:
            text += f"; the newest is still {_name(after.newest)}"
        elif _is_absent(before.folder):
            text += ", which does not exist on this machine"
        return result(StopOutcome.NO_NEW_CHECKPOINT, text)


def result_of(verdict: Verification) -> StopResult:
    name = _name(Saved(verdict.step, verdict.path))
    if verdict.good:
        return result(StopOutcome.STOPPED, f"stopped, and the checkpoint {name} verifies", verdict)
    text = f"it exited, but the checkpoint {name} is damaged: {verdict.problems[0]}"
    return result(StopOutcome.DAMAGED, text, verdict)


def after_kill(found: StopResult, options: StopOptions) -> StopResult:
    """A job that had to be killed counts as timed out, unless it left what was asked for."""
    text = f"killed after {options.kill_after_s:g} s"
    if found.outcome == StopOutcome.NO_NEW_CHECKPOINT.name.lower():
        found = result(StopOutcome.TIMED_OUT, f"{text}; {found.message}")
    elif found and found.checkpoint is None and not options.no_checkpoint:
        found = result(StopOutcome.TIMED_OUT, f"{text}, and no checkpoint was proven")
    else:
        found = replace(found, message=f"{text}; {found.message}")
    return replace(found, killed=True)


def with_survivors(found: StopResult, survivors: list[Process], why: str) -> StopResult:
    if not survivors:
        return found
    return replace(
        found,
        exit_code=int(StopOutcome.SURVIVORS),
        outcome=StopOutcome.SURVIVORS.name.lower(),
        message=f"{found.message}\n  These processes {why}: {describe_all(survivors)}",
        survivors=tuple(process.inner_pid() for process in survivors),
    )


def _name(saved: Saved) -> str:
    return saved.path + ("" if saved.step is None else f" (step {saved.step})")


def _is_absent(folder: str) -> bool:
    return not is_url(folder) and not os.path.exists(folder)
