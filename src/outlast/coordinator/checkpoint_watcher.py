"""Watches and verifies a plain script's ``--checkpoint-dir``, off the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from outlast.core.actions import (
    Event,
    ScriptCheckpointsVerified,
    ScriptSaved,
    VerifyScriptCheckpoints,
)
from outlast.errors import OutlastError
from outlast.protocol.values import Settings
from outlast.storage.base import is_url
from outlast.system.executor import SerialExecutor
from outlast.verification.api import newest_good
from outlast.verification.checks.inspection import Workers
from outlast.verification.inventory import Inventory

_PROGRESS_EVERY_S = 10.0
_FILE_CLOCK_LAG_S = 0.01  # File times come from a coarse clock, which lags.


class _Cancelled(Exception):
    """Ends a verification that nobody waits for any more."""


class CheckpointWatcher:
    def __init__(
        self, settings: Settings, handle: Callable[[Event], None], say: Callable[[str], None]
    ) -> None:
        assert settings.checkpoint_dir is not None
        self._folder = settings.checkpoint_dir
        self._settings = settings
        self._handle = handle
        self._say = say
        self._executor = SerialExecutor("outlast-watcher")
        self._requests: asyncio.Queue[VerifyScriptCheckpoints] = asyncio.Queue()
        self._closed = False
        self._stop_noted = False
        self._read = "", 0, 0  # The path being verified, its bytes read, and their total.
        # Only the executor's thread uses these.
        self._latest = Inventory(self._folder, (), 0)
        self._at_first_launch: Inventory | None = None
        self._before_stop: tuple[Inventory, Inventory, float] | None = None

    def ask(self, request: VerifyScriptCheckpoints) -> None:
        self._requests.put_nowait(request)
        self._stop_noted &= request.occasion != "launch"

    def note_stop(self) -> None:
        """Marks the time of a stop, so that later saves count as its checkpoint."""
        if not self._stop_noted:
            self._stop_noted, asked_at = True, time.time()
            self._executor.run(lambda: self._record_stop(asked_at))

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        settings = self._settings
        every_s = 30.0 if is_url(self._folder) else 5.0
        every_s = min(every_s, (settings.hang_timeout_s or settings.hang_report_s) / 4)
        polling = self._executor.run(self._poll)
        try:
            while True:
                try:
                    async with asyncio.timeout(every_s):
                        request = await self._requests.get()
                except TimeoutError:
                    if polling.done():  # Storage that hangs gets no second call.
                        polling = self._executor.run(self._poll)
                        polling.add_done_callback(self._on_poll)
                else:
                    self._handle(await self._answer(request))
        finally:
            self._closed = True
            await self._executor.finish(0)

    def _on_poll(self, poll: "asyncio.Future[bool]") -> None:
        if not poll.cancelled() and poll.result():
            self._handle(ScriptSaved())

    async def _answer(self, request: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified:
        work = self._choose_for_launch if request.occasion == "launch" else self._verify_after_stop
        answer = self._executor.run(lambda: work(request))
        limit_s, stalled_s, seen = self._settings.join_timeout_s, 0.0, self._read
        while not (await asyncio.wait([answer], timeout=min(_PROGRESS_EVERY_S, limit_s)))[0]:
            stalled_s, seen = stalled_s + _PROGRESS_EVERY_S if seen == self._read else 0, self._read
            if stalled_s >= limit_s:
                return ScriptCheckpointsVerified(
                    request, problem=f"{self._folder} gave no data for {limit_s:g} s"
                )
            path, done, total = seen
            self._say(f"verifying {path or self._folder}: {done / (total or 1):.0%}")
        try:
            return answer.result()
        except OutlastError as error:
            return ScriptCheckpointsVerified(request, problem=f"--checkpoint-dir: {error}")

    # The methods below block, and run on the executor's thread.

    def _progress(self, path: str, done: int, total: int) -> None:
        if self._closed:
            raise _Cancelled
        self._read = path, done, total

    def _poll(self) -> bool:
        """Returns whether there is something new."""
        before = self._latest
        with contextlib.suppress(OutlastError):
            self._latest = Inventory.take(self._folder)
        return self._latest.new_since(before) is not None

    def _record_stop(self, asked_at: float) -> None:
        earlier = self._latest
        self._poll()
        self._before_stop = earlier, self._latest, asked_at

    def _choose_for_launch(self, request: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified:
        self._poll()
        self._at_first_launch = self._at_first_launch or self._latest
        if not self._settings.passes_checkpoint:
            return ScriptCheckpointsVerified(request)
        workers, warnings = Workers(request.min_workers, request.workers), list[str]()
        path, reasons = newest_good(self._folder, self._progress, workers, warnings.append)
        if path is not None or not reasons:
            return ScriptCheckpointsVerified(
                request, path, tuple(reasons), warnings=tuple(warnings)
            )
        problem = (
            f"{self._folder} has checkpoints, but none that is good, and the script will not be"
            " started over silently. Restore one from a backup, or move them away to start over."
        )
        return ScriptCheckpointsVerified(request, None, tuple(reasons), problem)

    def _verify_after_stop(self, request: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified:
        earlier, at_stop, asked_at = self._before_stop or (self._latest, self._latest, 0)
        now = Inventory.take(self._folder)
        new = now.new_since(at_stop)
        if new is None and now.written_at >= asked_at - _FILE_CLOCK_LAG_S:
            # The workers get their signal while `_record_stop` is still queued, so it may already
            # have seen their checkpoint. Compare with the poll before it.
            new = now.new_since(earlier)
        if new is None:
            newest = f"; the newest is still {now.newest.path}" if now.newest else ""
            problem = f"no new checkpoint is in {self._folder}{newest}"
            return ScriptCheckpointsVerified(
                request, problem=problem, nothing_saved=self._unchanged_since_launch(now)
            )
        verdict = now.verify(new, self._progress)
        if verdict.good:
            return ScriptCheckpointsVerified(request, verdict.path)
        problem = f"the new checkpoint is damaged: {verdict.problems[0]}"
        return ScriptCheckpointsVerified(
            request, problem=problem, nothing_saved=self._unchanged_since_launch(at_stop)
        )

    def _unchanged_since_launch(self, inventory: Inventory) -> bool:
        first = self._at_first_launch
        return first is not None and inventory.new_since(first) is None
