"""Runs the job undisturbed, fits the faults to what it saw, and judges each."""

import contextlib
import functools
import itertools
import math
import random
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from outlast.drill import comparison, faults
from outlast.drill.command import DrillCommand
from outlast.drill.comparison import Finding, Noise, Pair
from outlast.drill.faults import FAULTS, Fault
from outlast.drill.hooks.tracing import TracePlan
from outlast.drill.points import Point, points_of
from outlast.drill.trial import Mishap, Trial
from outlast.errors import OutlastError, UsageError

MIN_STEPS = 4
_MIN_HANG_TIMEOUT_S = 3.0
_CHECKPOINTS = 8  # In a State run.


@dataclass(frozen=True)
class Baseline:
    """The undisturbed run."""

    kind: str  # state, report or plain
    steps: list[int]  # For a plain script, those of its checkpoints.
    saved_at: list[int]
    step_s: float
    slowest_s: float
    start_s: float
    tail_s: float  # From its last step to its exit.
    losses: list[float]
    points: list[Point]


@dataclass(frozen=True, kw_only=True)
class FaultResult:
    """``verdict`` is a ``Finding``'s, or else ``failed`` or ``skipped`` with the ``reason``."""

    fault: str
    verdict: str
    at_step: int | None = None
    rank: int | None = None
    recovery_s: float | None = None
    steps_redone: int | None = None
    first_step: int | None = None
    fields: list[str] = field(default_factory=list)
    distance: float | None = None
    reason: str | None = None

    @property
    def holds(self) -> bool:
        return self.verdict not in ("diverged", "failed")


class DrillRunner:
    def __init__(
        self,
        subject: DrillCommand,
        scratch: str,
        *,
        steps: int | None,
        seed: int,
        keep: bool,
        say: Callable[[str], None],
    ) -> None:
        """It runs the job once, undisturbed."""
        self._subject, self._scratch, self._seed, self._keep = subject, scratch, seed, keep
        self._last_step, self._patience_s, self._say = steps, math.inf, say
        self.noise: Noise | None = None  # Measured once a fault has made a difference.
        self.calm = calm = self._run_calm()
        self._last_step = steps and calm.steps[-1]
        self._patience_s = 60 + 10 * (calm.start_s + calm.slowest_s + calm.tail_s)

    def why_not(self, name: str) -> str | None:
        subject, calm = self._subject, self.calm
        if name == "shrink" and (calm.kind == "plain" or not subject.shrinks):
            plain = calm.kind == "plain"
            return "a plain script cannot shrink" if plain else "--min-workers allows no fewer"
        if (
            name == "freeze"
            and calm.kind == "plain"
            and (subject.workers < 2 or not subject.probed)
        ):
            return "a hang shows only among several Python workers"
        if not self._gates(FAULTS[name]):
            return f"it needs {FAULTS[name].checkpoints} checkpoints before its last steps"
        return None

    def try_fault(self, name: str) -> FaultResult:
        if reason := self.why_not(name):
            return FaultResult(fault=name, verdict="skipped", reason=reason)
        fault, chance = FAULTS[name], random.Random(f"{self._seed} {name}")
        gate = chance.choice(self._gates(fault)), chance.randrange(self._subject.workers)
        one_rank = fault.shows_as in ("worker_failed", "hung")
        outcome = functools.partial(
            FaultResult, fault=name, at_step=gate[0], rank=gate[1] if one_rank else None
        )
        try:
            with self._trial(name, self._flags(name), gate) as trial:
                saves = fault.checkpoints if name in ("crash", "damage") else 0
                if self.calm.kind == "report":  # So that a seed always resumes from the same one.
                    saves = sum(step <= gate[0] for step in self.calm.saved_at)
                struck_at = faults.spring(fault, trial, gate, saves, chance)
                struck_at = max(struck_at, trial.launched_at)
                trial.finish()
                self._check_fired(name, trial)
                recovery_s, since = self._comeback(trial, struck_at, gate[0])
                pairs = self._pairs(points_of(trial))
            finding = self._judge(name, pairs, since)
        except Mishap as mishap:
            return outcome(verdict="failed", reason=str(mishap))
        redone = max(gate[0] - since + 1, 0) + (fault.interrupts and self.calm.kind != "plain")
        return outcome(
            verdict=finding.verdict,
            recovery_s=recovery_s,
            steps_redone=redone,
            first_step=finding.step,
            fields=finding.fields,
            distance=finding.distance,
        )

    def _run_calm(self) -> Baseline:
        try:
            with self._trial("undisturbed", {}) as trial:
                trial.finish()
                ended_at, points = time.time(), points_of(trial)
        except Mishap as mishap:
            raise OutlastError(f"the job fails with no fault: {mishap}") from None
        kind = trial.rows[0].kind if trial.rows else "plain"
        times = {row.step: row.time for row in trial.rows if row.rank == 0}
        times = times or {save.step: save.time for save in trial.saves}
        if kind == "plain" and self._subject.checkpoint_dir is None:
            raise UsageError(
                "the script made no commit and no report. For a plain script, name the folder that"
                " it saves in with --checkpoint-dir."
            )
        if len(times) < MIN_STEPS or not points:
            what = {"state": "steps", "report": "reports", "plain": "checkpoints"}[kind]
            saved = "" if points else ", and left no checkpoint that verifies"
            raise UsageError(f"a drill needs {MIN_STEPS} {what}; the job made {len(times)}{saved}")
        steps, ordered = sorted(times), sorted(times.items())
        gaps = [(b[1] - a[1], b[0] - a[0]) for a, b in itertools.pairwise(ordered)]
        every = max(len(steps) // _CHECKPOINTS, 1)
        saved_at = {
            "state": [step + 1 for step in steps if step % every == 0],  # Copied a step later.
            "report": [point.step for point in points],
            "plain": steps,
        }[kind]
        losses = [record.metrics.get("loss") for _, record in trial.story.curve]
        return Baseline(
            kind,
            steps,
            saved_at,
            statistics.median(seconds / count for seconds, count in gaps),
            max(seconds for seconds, _ in gaps),
            ordered[0][1] - trial.launched_at,
            ended_at - ordered[-1][1],
            [loss for loss in losses if isinstance(loss, int | float)],
            points,
        )

    def _gates(self, fault: Fault) -> list[int]:
        """The steps after which it may strike: from the middle of the run, if those will do."""
        steps, saved_at = self.calm.steps, self.calm.saved_at
        earliest = (
            saved_at[fault.checkpoints - 1] if len(saved_at) >= fault.checkpoints else math.inf
        )
        possible = [step for step in steps[: -1 if fault.interrupts else -2] if step >= earliest]
        middle = steps[len(steps) // 4 : len(steps) * 3 // 5]
        return [step for step in middle if step >= earliest] or possible[:1]

    def _flags(self, name: str) -> dict[str, object]:
        calm, flags = self.calm, dict[str, object]()
        flags["--max-restarts"] = 0 if name == "shrink" else 3
        # Otherwise the survivors would go on alone while a replacement starts.
        flags["--min-workers"] = self._subject.workers - (name == "shrink")
        if calm.kind == "state":
            flags["--checkpoint-every"] = max(len(calm.steps) // _CHECKPOINTS, 1)
            flags["--keep"] = 2
        if name == "freeze":  # Under @elastic, a worker that is starting cannot hang.
            starting_s = 0 if calm.kind == "state" else calm.start_s
            timeout_s = max(_MIN_HANG_TIMEOUT_S, 5 * calm.slowest_s, 2 * (starting_s + calm.tail_s))
            flags["--hang-timeout"] = f"{timeout_s:.1f}"
        return flags

    @contextlib.contextmanager
    def _trial(
        self, name: str, flags: dict[str, object], gate: tuple[int, int] | None = None
    ) -> Iterator[Trial]:
        folder, last_step = f"{self._scratch}/{name}", self._last_step
        if last_step and name == "stop" and self.calm.kind == "report":
            last_step += 1  # The stop may add a report.
        trial = Trial(
            self._subject, folder, flags, TracePlan(folder, last_step, gate), self._patience_s
        )

        def tell(silent_s: float) -> None:
            seen = trial.rows[-1:] or trial.saves[-1:]
            none = "no commit, report or checkpoint in --checkpoint-dir"
            where = f"step {seen[0].step}, {silent_s:.0f} s ago" if seen else f"{none} so far"
            self._say(f"({name}: {where})")

        trial.on_silence = tell
        try:
            trial.launch()
            yield trial
        finally:
            trial.kill()
            if not self._keep:
                shutil.rmtree(folder, ignore_errors=True)

    def _check_fired(self, name: str, trial: Trial) -> None:
        events = {incident.event for incident in trial.story.incidents}
        if FAULTS[name].shows_as not in events:
            raise Mishap("it was over before the fault took effect; give it more steps")
        if self.calm.kind == "report" and "resumed" not in events:
            raise Mishap("it started over: the script does not call get_checkpoint()")
        if name == "damage" and trial.rows and "checkpoint_rejected" not in events:
            raise Mishap("the damage went unnoticed")

    def _comeback(self, trial: Trial, struck_at: float, gate: int) -> tuple[float | None, int]:
        """How long it took to train again, and the first step that it then made."""
        if trial.rows:
            old = {row.pid for row in trial.rows if row.time < struck_at}
            later = [row for row in trial.rows if row.time > struck_at]
            first = next(
                (r for r in later if r.pid not in old or r.size != trial.rows[0].size), None
            )
            if first is None:
                raise Mishap("it made no step after the fault")
            # A reporting script that starts over goes on counting from the checkpoint's step.
            excess, resumed = trial.rows[-1].step - self.calm.steps[-1], first.step - 1
            if self.calm.kind == "report" and self._last_step is None and excess >= max(resumed, 2):
                raise Mishap(f"it started over: it made {excess} reports more than undisturbed")
            return first.time - struck_at, min(first.step, gate + 1)
        began = (at for at, activity in trial.story.activities if activity == "training")
        back_at = next((at for at in began if at > struck_at), None)
        chosen = trial.story.resume_choice
        if trial.first_save_written_at > struck_at and trial.saves[0].step < gate:
            raise Mishap("it started over")
        steps = {save.path: save.step for save in trial.saves}
        resumed = steps.get(chosen.checkpoint or "", gate) if chosen else gate
        return back_at - struck_at if back_at else None, min(resumed, gate) + 1

    def _pairs(self, points: list[Point]) -> list[Pair]:
        reference = self.calm.points
        pairs = comparison.pair(reference, points, whole=self._last_step is None)
        if not pairs or pairs[-1][0] is not reference[-1]:
            raise Mishap(f"it ended without step {reference[-1].step}")
        if self.calm.kind == "state" and points[-1].step > reference[-1].step:
            raise Mishap(f"it made {points[-1].step} steps, and not {reference[-1].step}")
        return pairs

    def _judge(self, name: str, pairs: list[Pair], since: int) -> Finding:
        finding = comparison.compare(pairs, since, Noise([]))
        if finding.step is None:
            return finding
        if name == "shrink":
            noise = self._noise("smaller", {"--nproc-per-node": self._subject.workers - 1})
        else:
            noise = self.noise = self.noise or self._noise("undisturbed-again", {})
        return comparison.compare(pairs, since, noise)

    def _noise(self, name: str, flags: dict[str, object]) -> Noise:
        with self._trial(name, flags) as trial:
            trial.finish()
            whole = self._last_step is None
            return Noise(comparison.pair(self.calm.points, points_of(trial), whole=whole))
