"""The verdict on a job that has ended: is there a new checkpoint, and does it verify?"""

import contextlib
import os
import time
from dataclasses import replace

from outlast.errors import CheckpointError, UsageError
from outlast.stopping.options import StopOptions, StopOutcome, StopResult, result
from outlast.stopping.process_tree import name_all
from outlast.storage.base import is_url
from outlast.system.processes import Process
from outlast.verification.api import Saved
from outlast.verification.inventory import Inventory
from outlast.verification.verdict import Verification

_GLANCE_EVERY_S = 5.0


class Proof:
    """For a script that saves by itself. Made just before the signal."""

    def __init__(self, folder: str | None, order: StopOptions) -> None:
        self._order = order
        self._before: Inventory | None = None
        self._glanced_at, self._glance = time.monotonic(), ""
        if folder is None or order.no_checkpoint:
            return
        try:
            self._before = Inventory.take(folder)
        except CheckpointError as error:
            raise UsageError(f"--checkpoint-dir: {error}. The job was left alone.") from None
        newest = self._before.newest
        absent = "does not exist yet" if _is_absent(folder) else "has no checkpoint yet"
        order.say(f"the newest checkpoint is {_name(newest)}" if newest else f"{folder} {absent}")

    def glance(self, *, now: bool = False) -> str:
        """For the line that shows progress."""
        due = now or time.monotonic() - self._glanced_at > _GLANCE_EVERY_S
        if self._before is not None and due:
            with contextlib.suppress(CheckpointError):
                new = Inventory.take(self._before.folder).new_since(self._before)
                self._glance = f"; {_name(new)} has appeared" if new else "; no new checkpoint yet"
            self._glanced_at = time.monotonic()
        return self._glance

    def conclude(self) -> StopResult:
        before = self._before
        if self._order.no_checkpoint:
            return result(StopOutcome.STOPPED, "stopped; no checkpoint was expected")
        if before is None:
            text = "stopped, but nothing was proven: no checkpoint folder is known"
            return result(StopOutcome.STOPPED, f"{text} (--checkpoint-dir names it)")
        after = Inventory.take(before.folder)
        if new := after.new_since(before):
            return judge(self._order.verify(lambda progress: after.verify(new, progress)))
        text = f"it exited with no new checkpoint in {before.folder}"
        if after.newest is not None:
            text += f"; the newest is still {_name(after.newest)}"
        elif _is_absent(before.folder):
            text += ", which does not exist on this machine"
        return result(StopOutcome.NO_NEW_CHECKPOINT, text)


def judge(verdict: Verification) -> StopResult:
    name = _name(Saved(verdict.step, verdict.path))
    if verdict.good:
        return result(StopOutcome.STOPPED, f"stopped, and the checkpoint {name} verifies", verdict)
    text = f"it exited, but the checkpoint {name} is damaged: {verdict.problems[0]}"
    return result(StopOutcome.DAMAGED, text, verdict)


def after_kill(found: StopResult, order: StopOptions) -> StopResult:
    """A job that had to be killed has timed out, unless what was asked for is there."""
    text = f"killed after {order.kill_after_s:g} s"
    if found.outcome == StopOutcome.NO_NEW_CHECKPOINT.name.lower():
        found = result(StopOutcome.TIMED_OUT, f"{text}; {found.message}")
    elif found and found.checkpoint is None and not order.no_checkpoint:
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
        message=f"{found.message}\n  These processes {why}: {name_all(survivors)}",
        survivors=tuple(process.inner_pid() for process in survivors),
    )


def _name(saved: Saved) -> str:
    return saved.path + ("" if saved.step is None else f" (step {saved.step})")


def _is_absent(folder: str) -> bool:
    return not is_url(folder) and not os.path.exists(folder)
