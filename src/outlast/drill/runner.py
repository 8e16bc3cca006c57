"""Runs the baseline, then one trial for each fault, and compares the two."""

import contextlib
import dataclasses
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
from outlast.drill.comparison import Comparison, Noise, Pair
from outlast.drill.faults import FAULTS, Fault
from outlast.drill.hooks.tracing import GUARDED, STRUCK, Strike, TracePlan
from outlast.drill.points import Point, points_of
from outlast.drill.trial import Trial, TrialError
from outlast.errors import OutlastError, UsageError
from outlast.protocol.records import Recovered

MIN_STEPS = 4
_MIN_HANG_TIMEOUT_S = 3.0
_CHECKPOINTS = 8  # How many a job with a State is told to save.
_LEFT_ALONE = "the guard leaves NaN to a GradScaler or to the script"


@dataclass(frozen=True)
class Baseline:
    """What the run with no fault did. The faults' steps and timeouts are derived from it."""

    kind: str  # state, report or plain
    steps: list[int]  # For a plain script, those of its checkpoints.
    saved_at: list[int]
    step_s: float
    slowest_s: float
    start_s: float
    tail_s: float  # From its last step to its exit.
    losses: list[float]
    points: list[Point]
    invariant: bool
    guarded: bool


@dataclass(frozen=True, kw_only=True)
class FaultResult:
    """``verdict`` is a ``Comparison``'s, or else ``failed`` or ``skipped``, with a ``reason``."""

    fault: str
    verdict: str
    at_step: int | None = None
    rank: int | None = None
    recovery_s: float | None = None
    steps_redone: int | None = None
    source: str | None = None  # Where the workers got their state from.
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
        job: DrillCommand,
        scratch: str,
        *,
        steps: int | None,
        seed: int,
        keep: bool,
        say: Callable[[str], None],
    ) -> None:
        """Runs the baseline, and blocks until it has ended."""
        self._job, self._scratch, self._seed, self._keep = job, scratch, seed, keep
        self._last_step, self._stall_timeout_s, self._say = steps, math.inf, say
        self.noise: Noise | None = None  # Measured only when a trial differs from the baseline.
        self.baseline = baseline = self._run_baseline()
        self._last_step = steps and baseline.steps[-1]
        self._stall_timeout_s = 60 + 10 * (baseline.start_s + baseline.slowest_s + baseline.tail_s)

    def skip_reason(self, name: str) -> str | None:
        job, baseline = self._job, self.baseline
        if name == "shrink" and (baseline.kind == "plain" or not job.can_shrink):
            plain = baseline.kind == "plain"
            return "a plain script cannot shrink" if plain else "--min-workers allows no fewer"
        if (
            name == "freeze"
            and baseline.kind == "plain"
            and (job.workers < 2 or not job.detects_hangs)
        ):
            return "a hang shows only among several Python workers"
        if name == "node" and (job.workers < 2 or job.launcher != "torchrun"):
            return "it needs several workers, and torchrun's flags"
        if FAULTS[name].strike and not baseline.guarded:
            return "it needs a backward pass in a step that a guard can redo"
        if not self._gates(FAULTS[name]):
            return f"it needs {FAULTS[name].checkpoints} checkpoints before its last steps"
        return None

    def try_fault(self, name: str) -> FaultResult:
        if reason := self.skip_reason(name):
            return FaultResult(fault=name, verdict="skipped", reason=reason)
        fault, rng = FAULTS[name], random.Random(f"{self._seed} {name}")
        gate = rng.choice(self._gates(fault)), rng.randrange(self._job.workers)
        result = functools.partial(
            FaultResult,
            fault=name,
            at_step=gate[0],
            rank=gate[1] if fault.strikes_one_rank else None,
        )
        sizes = self._two_nodes() if name == "node" else None
        try:
            with self._trial(name, self._flags(name), gate, sizes, fault.strike) as trial:
                saves = fault.checkpoints if name in ("crash", "damage") else 0
                # Wait for all earlier checkpoints, so that a seed always resumes from the same one.
                if self.baseline.kind == "report":
                    saves = sum(step <= gate[0] for step in self.baseline.saved_at)
                injected_at = faults.inject_at_gate(fault, trial, gate, saves, rng)
                injected_at = max(injected_at, trial.launched_at)
                trial.finish()
                if name == "nan" and trial.is_marked(STRUCK) and not _has_decided(trial):
                    return result(verdict="skipped", reason=_LEFT_ALONE)
                self._check_fired(name, trial)
                recovery_s, since = self._measure_recovery(
                    trial, injected_at, gate[0], replaced=fault.strike is None
                )
                points, records = points_of(trial), [i.record for i in trial.history.incidents]
                # The script's mesh may have made some of the survivors stand by.
                workers = trial.rows[-1].size if trial.rows else self._job.workers
            compared = self._compare(name, points, since, workers)
        except TrialError as error:
            return result(verdict="failed", reason=str(error))
        redone = max(gate[0] - since + 1, 0) + (fault.interrupts and self.baseline.kind != "plain")
        return result(
            verdict=compared.verdict,
            recovery_s=recovery_s,
            steps_redone=redone,
            source=next((each.source for each in records if isinstance(each, Recovered)), None),
            first_step=compared.step,
            fields=compared.fields,
            distance=compared.distance,
        )

    def _run_baseline(self) -> Baseline:
        try:
            with self._trial("undisturbed", {}) as trial:
                trial.finish()
                ended_at, points = time.time(), points_of(trial)
                guarded = trial.is_marked(GUARDED)
        except TrialError as error:
            raise OutlastError(f"the job fails with no fault: {error}") from None
        kind = trial.rows[0].kind if trial.rows else "plain"
        times = {row.step: row.time for row in trial.rows if row.rank == 0}
        times = times or {save.step: save.time for save in trial.saves}
        if kind == "plain" and self._job.checkpoint_dir is None:
            raise UsageError(
                "the script made no commit and no report. For a plain script, name the folder that"
                " it saves in with --checkpoint-dir."
            )
        if len(times) < MIN_STEPS or not points:
            what = {"state": "steps", "report": "reports", "plain": "checkpoints"}[kind]
            saved = "" if points else ", and left no checkpoint that verifies"
            if "--attach" in self._job.flags:
                what, saved = "checkpoints", f"{saved}. Give it --checkpoint-every with a few steps"
            raise UsageError(f"a drill needs {MIN_STEPS} {what}; the job made {len(times)}{saved}")
        steps, ordered = sorted(times), sorted(times.items())
        gaps = [(b[1] - a[1], b[0] - a[0]) for a, b in itertools.pairwise(ordered)]
        every = max(len(steps) // _CHECKPOINTS, 1)
        saved_at = {
            "state": [step + 1 for step in steps if step % every == 0],  # Staged a step later.
            "report": [point.step for point in points],
            "plain": steps,
        }[kind]
        losses = [record.metrics.get("loss") for _, record in trial.history.curve]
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
            any(row.invariant for row in trial.rows),
            guarded,
        )

    def _gates(self, fault: Fault) -> list[int]:
        """The steps after which the fault may be injected: in mid-run, if possible."""
        steps, saved_at = self.baseline.steps, self.baseline.saved_at
        earliest = (
            saved_at[fault.checkpoints - 1] if len(saved_at) >= fault.checkpoints else math.inf
        )
        possible = [step for step in steps[: -1 if fault.interrupts else -2] if step >= earliest]
        middle = steps[len(steps) // 4 : len(steps) * 3 // 5]
        return [step for step in middle if step >= earliest] or possible[:1]

    def _two_nodes(self) -> list[int]:
        half = self._job.workers // 2
        return [self._job.workers - half, half]

    def _flags(self, name: str) -> dict[str, object]:
        baseline, flags = self.baseline, dict[str, object]()
        flags["--max-restarts"] = 0 if name == "shrink" else 3
        # Otherwise the survivors would go on alone while a replacement starts.
        flags["--min-workers"] = 1 if name == "shrink" else self._job.workers
        if baseline.kind == "state":
            flags["--checkpoint-every"] = max(len(baseline.steps) // _CHECKPOINTS, 1)
            flags["--keep"] = 2
        if name == "freeze":  # Under @elastic, a worker that is starting cannot hang.
            starting_s = 0 if baseline.kind == "state" else baseline.start_s
            timeout_s = max(
                _MIN_HANG_TIMEOUT_S, 5 * baseline.slowest_s, 2 * (starting_s + baseline.tail_s)
            )
            flags["--hang-timeout"] = f"{timeout_s:.1f}"
        return flags

    @contextlib.contextmanager
    def _trial(
        self,
        name: str,
        flags: dict[str, object],
        gate: tuple[int, int] | None = None,
        sizes: list[int] | None = None,
        strike: Strike | None = None,
    ) -> Iterator[Trial]:
        folder, last_step = f"{self._scratch}/{name}", self._last_step
        if last_step and name == "stop" and self.baseline.kind == "report":
            last_step += 1  # The stop may add a report.
        trial = Trial(
            self._job,
            folder,
            flags,
            TracePlan(folder, last_step, gate, strike),
            self._stall_timeout_s,
            sizes,
        )

        def report_progress(silent_s: float) -> None:
            seen = trial.rows[-1:] or trial.saves[-1:]
            none = "no commit, report or checkpoint in --checkpoint-dir"
            where = f"step {seen[0].step}, {silent_s:.0f} s ago" if seen else f"{none} so far"
            self._say(f"({name}: {where})")

        trial.on_long_wait = report_progress
        try:
            trial.launch()
            yield trial
        finally:
            trial.kill()
            if not self._keep:
                shutil.rmtree(folder, ignore_errors=True)

    def _check_fired(self, name: str, trial: Trial) -> None:
        events = {incident.event for incident in trial.history.incidents}
        if events.isdisjoint(FAULTS[name].events):
            raise TrialError("it was over before the fault took effect; give it more steps")
        must_resume = FAULTS[name].strike is None or "worker_failed" in events
        if self.baseline.kind == "report" and must_resume and "resumed" not in events:
            raise TrialError("it started over: the script does not call get_checkpoint()")
        if name == "damage" and trial.rows and "checkpoint_rejected" not in events:
            raise TrialError("the damage went unnoticed")

    def _measure_recovery(
        self, trial: Trial, injected_at: float, gate: int, *, replaced: bool
    ) -> tuple[float | None, int]:
        """Returns the time until it trained again, and the first step that it then made."""
        if trial.rows:
            old = {row.pid for row in trial.rows if row.time < injected_at and replaced}
            later = [row for row in trial.rows if row.time > injected_at]
            first = next(
                (r for r in later if r.pid not in old or r.size != trial.rows[0].size), None
            )
            if first is None:
                raise TrialError("it made no step after the fault")
            # A reporting script that starts over goes on counting from the checkpoint's step.
            excess, resumed = trial.rows[-1].step - self.baseline.steps[-1], first.step - 1
            if (
                self.baseline.kind == "report"
                and self._last_step is None
                and excess >= max(resumed, 2)
            ):
                raise TrialError(f"it started over: it made {excess} reports more than undisturbed")
            return first.time - injected_at, min(first.step, gate + 1)
        began = (at for at, activity in trial.history.activities if activity == "training")
        back_at = next((at for at in began if at > injected_at), None)
        chosen = trial.history.resume_choice
        if trial.first_save_written_at > injected_at and trial.saves[0].step < gate:
            raise TrialError("it started over")
        steps = {save.path: save.step for save in trial.saves}
        resumed = steps.get(chosen.checkpoint or "", gate) if chosen else gate
        return back_at - injected_at if back_at else None, min(resumed, gate) + 1

    def _pairs(self, points: list[Point]) -> list[Pair]:
        reference = self.baseline.points
        pairs = self._match(points)
        if not pairs or pairs[-1][0] is not reference[-1]:
            raise TrialError(f"it ended without step {reference[-1].step}")
        if self.baseline.kind == "state" and points[-1].step > reference[-1].step:
            raise TrialError(f"it made {points[-1].step} steps, and not {reference[-1].step}")
        return pairs

    def _compare(self, name: str, points: list[Point], since: int, workers: int) -> Comparison:
        """``workers`` are those that the trial ended with."""
        pairs = self._pairs(points)
        compared = comparison.first_difference(pairs)
        if compared.step is None:
            return compared
        if self.baseline.invariant:  # Neither a resize nor an unseeded script is an excuse.
            self.noise = self.noise or self._measure_noise()
            return dataclasses.replace(compared, verdict="diverged")
        if name == "shrink":
            smaller = self._run_undisturbed("smaller", [workers])
            return comparison.compare(pairs, since, Noise(self._match(smaller)))
        if name == "memory":  # Smaller micro-batches round differently, and draw other dropout.
            with self._trial("split", self._flags(name), (0, 0), strike="memory") as trial:
                trial.finish()
                return comparison.compare(pairs, since, Noise(self._match(points_of(trial))))
        if name == "node":  # The script may lay its mesh out by the nodes.
            pairs = self._match(points, self._run_undisturbed("two-nodes", self._two_nodes()))
            if (compared := comparison.first_difference(pairs)).step is None:
                return compared
        self.noise = self.noise or self._measure_noise()
        if self.noise.comparison.step is None and self._expects_same_bits():
            return dataclasses.replace(compared, verdict="diverged")
        return comparison.compare(pairs, since, self.noise)

    def _measure_noise(self) -> Noise:
        return Noise(self._match(self._run_undisturbed("undisturbed-again")))

    def _expects_same_bits(self) -> bool:
        """Of a deterministic script, after a fault that leaves it as many workers.

        DDP orders its sums anew after a process's first step, unless Outlast restores that order.
        Two numbers have the same sum in either order.
        """
        job = self._job
        return self.baseline.kind == "state" or "--attach" in job.flags or job.workers < 3

    def _run_undisturbed(self, name: str, sizes: list[int] | None = None) -> list[Point]:
        with self._trial(name, {}, sizes=sizes) as trial:
            trial.finish()
            return points_of(trial)

    def _match(self, points: list[Point], reference: list[Point] | None = None) -> list[Pair]:
        reference = reference or self.baseline.points
        return comparison.pair(reference, points, complete=self._last_step is None)


def _has_decided(trial: Trial) -> bool:
    return any(incident.kind == "decision" for incident in trial.history.incidents)
