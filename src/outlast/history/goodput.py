"""Splits a run's wall time by what it was spent on. ``docs/monitoring.md`` gives the rules."""

from typing import Literal

import msgspec

from outlast.protocol.records import Sampled

Part = Literal[
    "useful", "redone", "startup", "recovery", "checkpoint", "waiting_for_nodes", "shutdown"
]
PARTS: dict[Part, str] = {
    "useful": "useful steps",
    "redone": "redone steps",
    "startup": "start-up",
    "recovery": "recovery",
    "checkpoint": "checkpoint waits",
    "waiting_for_nodes": "waiting for nodes",
    "shutdown": "shutdown",
}


class _StepRange(msgspec.Struct):
    """The time that a range of steps took. It counts as useful unless they are redone."""

    first: int  # The step before them.
    last: int
    seconds: float


class Goodput:
    """Time is only ever moved from one part to another, so the parts add up to the wall time."""

    def __init__(self) -> None:
        self.parts: dict[Part, float] = dict.fromkeys(PARTS, 0.0)
        self.steps_redone = 0
        self.step_s: float | None = None  # Seconds for a recent step.
        self.pace_s: float | None = None  # The same, with the waits for checkpoints.
        self._waited_s = 0.0  # Checkpoint waits since the last step.
        self._at: float | None = None
        self._part: Part = "startup"
        self._step: int | None = None
        self._ranges: list[_StepRange] = []
        self._pending_s = 0.0  # Useful time since the last step.
        self._late_waits_s = 0.0  # Checkpoint waits that were reported late.
        # The start-up or recovery time just before training resumed.
        self._lead_in: dict[Part, float] = {}

    @property
    def wall_s(self) -> float:
        return sum(self.parts.values())

    def begin(self, time: float, *, takeover: bool) -> None:
        """A coordinator starts. The time since the previous one counts only in a takeover."""
        self._interrupt(0 if self._step is None else self._pending_s)
        self._part = "recovery" if takeover else "startup"
        if takeover:
            self.extend(time)
        self._at = time

    def end(self, time: float) -> None:
        self.extend(time)
        self._at, self._part, self._pending_s = None, "startup", 0.0

    def extend(self, time: float) -> None:
        """Adds the time up to ``time`` to the current part."""
        if self._at is None or time <= self._at:
            return
        seconds, self._at = time - self._at, time
        self.parts[self._part] += seconds
        if self._part == "useful":
            self._pending_s += seconds
        elif self._part in ("startup", "recovery"):
            self._lead_in = {self._part: self._lead_in.get(self._part, 0.0) + seconds}

    def sample(self, time: float, sample: Sampled) -> None:
        self._at = time if self._at is None else self._at
        self.extend(time)
        training = sample.activity == "training"
        if self._part == "useful":
            self._on_training(sample)
            if sample.activity in ("recovery", "waiting_for_nodes"):
                self._interrupt(sample.stalled_s)
            elif sample.activity == "startup" and not self._ranges and sample.step is not None:
                # It counted as a plain script that trains, but it was still starting.
                self._move("useful", "startup", self._pending_s)
        elif training:
            self._resume(sample.step, stepped=sample.stepped)
        self._part = "useful" if sample.activity == "training" else sample.activity

    def _on_training(self, sample: Sampled) -> None:
        if sample.saving_s > 0 or self._late_waits_s:
            self._late_waits_s += max(sample.saving_s, 0)
            waited_s = min(self._late_waits_s, self._pending_s)
            self._late_waits_s -= waited_s
            self._pending_s -= waited_s
            self._waited_s += waited_s
            self._move("useful", "checkpoint", waited_s)
        if sample.step is None or self._step is None or sample.step <= self._step:
            self._step = sample.step if self._step is None else self._step
            return
        stalled_s = min(sample.stalled_s, self._pending_s) if sample.stalled_s > 0 else 0.0
        seconds, steps = self._pending_s - stalled_s, sample.step - self._step
        self._ranges.append(_StepRange(self._step, sample.step, seconds))
        self._step, self._pending_s = sample.step, stalled_s
        whole_s, self._waited_s = seconds + self._waited_s, 0.0
        self.pace_s = whole_s / steps or self.pace_s
        if seconds > 0:
            self.step_s = seconds / steps
            if self._lead_in:
                self._credit_first_step()

    def _credit_first_step(self) -> None:
        """Moves one step's time from start-up or recovery to useful.

        A run counts as training only once its first step is over. That step is assumed to have
        taken as long as the following ones.
        """
        for part, seconds in self._lead_in.items():
            self._move(part, "useful", min(seconds, self.step_s or 0))
        self._lead_in = {}

    def _interrupt(self, stalled_s: float) -> None:
        """Counts the step in progress as redone, and the rest of the stall as recovery."""
        stalled_s = min(max(stalled_s, 0), self._pending_s)
        lost_s = stalled_s if self.step_s is None else min(stalled_s, self.step_s)
        self._move("useful", "redone", lost_s)
        self._move("useful", "recovery", stalled_s - lost_s)
        self._pending_s, self._lead_in = 0.0, {}

    def _resume(self, step: int | None, *, stepped: bool) -> None:
        self._pending_s = 0.0
        self._lead_in = self._lead_in if stepped else {}
        reached, self._step = self._step, step
        if step is None:
            return
        kept = step - stepped
        self.steps_redone += max((reached or 0) - kept, 0)
        while self._ranges and (last := self._ranges[-1]).last > kept:
            share = min((last.last - kept) / (last.last - last.first), 1)
            self._move("useful", "redone", last.seconds * share)
            last.seconds, last.last = last.seconds * (1 - share), kept
            if share == 1:
                self._ranges.pop()

    def _move(self, source: Part, target: Part, seconds: float) -> None:
        seconds = min(seconds, self.parts[source])
        self.parts[source] -= seconds
        self.parts[target] += seconds
