"""Looks into a plain script's ``--checkpoint-dir`` for the core, off the event loop."""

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

_TELL_EVERY_S = 10.0
_FILE_CLOCK_LAG_S = 0.01  # Files are stamped by a clock that moves in ticks.


class _Abandoned(Exception):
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
        self._executor = SerialExecutor("outlast-survey")
        self._surveys: asyncio.Queue[VerifyScriptCheckpoints] = asyncio.Queue()
        self._closed = False
        self._stop_noted = False
        self._read = "", 0, 0  # The path being verified, its bytes read, and their total.
        # These belong to the errands' thread.
        self._latest = Inventory(self._folder, (), 0)
        self._at_first_launch: Inventory | None = None
        self._before_stop: tuple[Inventory, Inventory, float] | None = None

    def ask(self, survey: VerifyScriptCheckpoints) -> None:
        self._surveys.put_nowait(survey)
        self._stop_noted &= survey.occasion != "launch"

    def note_stop(self) -> None:
        """What is saved from now on is the stop's."""
        if not self._stop_noted:
            self._stop_noted, asked_at = True, time.time()
            self._executor.run(lambda: self._remember(asked_at))

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        settings = self._settings
        every_s = 30.0 if is_url(self._folder) else 5.0
        every_s = min(every_s, (settings.hang_timeout_s or settings.hang_report_s) / 4)
        looking = self._executor.run(self._look)
        try:
            while True:
                try:
                    async with asyncio.timeout(every_s):
                        survey = await self._surveys.get()
                except TimeoutError:
                    if looking.done():  # Storage that hangs gets no second call.
                        looking = self._executor.run(self._look)
                        looking.add_done_callback(self._on_look)
                else:
                    self._handle(await self._answer(survey))
        finally:
            self._closed = True
            await self._executor.finish(0)

    def _on_look(self, look: "asyncio.Future[bool]") -> None:
        if not look.cancelled() and look.result():
            self._handle(ScriptSaved())

    async def _answer(self, survey: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified:
        work = self._choose if survey.occasion == "launch" else self._prove
        answer = self._executor.run(lambda: work(survey))
        limit_s, still_s, seen = self._settings.join_timeout_s, 0.0, self._read
        while not (await asyncio.wait([answer], timeout=min(_TELL_EVERY_S, limit_s)))[0]:
            still_s, seen = still_s + _TELL_EVERY_S if seen == self._read else 0, self._read
            if still_s >= limit_s:
                return ScriptCheckpointsVerified(
                    survey, problem=f"{self._folder} gave no data for {limit_s:g} s"
                )
            path, done, total = seen
            self._say(f"verifying {path or self._folder}: {done / (total or 1):.0%}")
        try:
            return answer.result()
        except OutlastError as error:
            return ScriptCheckpointsVerified(survey, problem=f"--checkpoint-dir: {error}")

    # The rest blocks.

    def _progress(self, path: str, done: int, total: int) -> None:
        if self._closed:
            raise _Abandoned
        self._read = path, done, total

    def _look(self) -> bool:
        """Returns whether there is something new."""
        before = self._latest
        with contextlib.suppress(OutlastError):
            self._latest = Inventory.take(self._folder)
        return self._latest.new_since(before) is not None

    def _remember(self, asked_at: float) -> None:
        earlier = self._latest
        self._look()
        self._before_stop = earlier, self._latest, asked_at

    def _choose(self, survey: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified:
        self._look()
        self._at_first_launch = self._at_first_launch or self._latest
        if not self._settings.passes_checkpoint:
            return ScriptCheckpointsVerified(survey)
        workers, warnings = Workers(survey.min_workers, survey.workers), list[str]()
        path, reasons = newest_good(self._folder, self._progress, workers, warnings.append)
        if path is not None or not reasons:
            return ScriptCheckpointsVerified(survey, path, tuple(reasons), warnings=tuple(warnings))
        problem = (
            f"{self._folder} has checkpoints, but none that is good, and the script will not be"
            " started over silently. Restore one from a backup, or move them away to start over."
        )
        return ScriptCheckpointsVerified(survey, None, tuple(reasons), problem)

    def _prove(self, survey: VerifyScriptCheckpoints) -> ScriptCheckpointsVerified:
        earlier, at_stop, asked_at = self._before_stop or (self._latest, self._latest, 0)
        now = Inventory.take(self._folder)
        new = now.new_since(at_stop)
        if new is None and now.written_at >= asked_at - _FILE_CLOCK_LAG_S:
            new = now.new_since(earlier)  # The workers were quicker than our look.
        if new is None:
            newest = f"; the newest is still {now.newest.path}" if now.newest else ""
            problem = f"no new checkpoint is in {self._folder}{newest}"
            return ScriptCheckpointsVerified(
                survey, problem=problem, fruitless=self._is_as_at_first(now)
            )
        verdict = now.verify(new, self._progress)
        if verdict.good:
            return ScriptCheckpointsVerified(survey, verdict.path)
        problem = f"the new checkpoint is damaged: {verdict.problems[0]}"
        return ScriptCheckpointsVerified(
            survey, problem=problem, fruitless=self._is_as_at_first(at_stop)
        )

    def _is_as_at_first(self, inventory: Inventory) -> bool:
        first = self._at_first_launch
        return first is not None and inventory.new_since(first) is None
