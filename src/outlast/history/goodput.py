"""Splits a run's wall time by what it was spent on. ``docs/status.md`` gives the rules."""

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


class _Stretch(msgspec.Struct):
    """Time that has made these steps, and counts as useful unless they are made again."""

    first: int  # The step before them.
    last: int
    seconds: float


class Goodput:
    """Time only ever moves from one part to another, so the parts add up to the whole."""

    def __init__(self) -> None:
        self.parts: dict[Part, float] = dict.fromkeys(PARTS, 0.0)
        self.steps_redone = 0
        self.step_s: float | None = None  # Lately.
        self.pace_s: float | None = None  # The same, with the waits for checkpoints.
        self._waited_s = 0.0  # Since the step last moved.
        self._at: float | None = None
        self._part: Part = "startup"
        self._step: int | None = None
        self._stretches: list[_Stretch] = []
        self._open_s = 0.0  # Useful time since the step last moved.
        self._owed_s = 0.0  # Checkpoint waits that were reported late.
        self._before: dict[Part, float] = {}  # What the way to this spell of training took.

    @property
    def wall_s(self) -> float:
        return sum(self.parts.values())

    def begin(self, time: float, *, takeover: bool) -> None:
        """A coordinator starts. The time since the last one counts only if the job lived on."""
        self._interrupt(0 if self._step is None else self._open_s)
        self._part = "recovery" if takeover else "startup"
        if takeover:
            self.extend(time)
        self._at = time

    def end(self, time: float) -> None:
        self.extend(time)
        self._at, self._part, self._open_s = None, "startup", 0.0

    def extend(self, time: float) -> None:
        """Up to ``time``, the run went on as it was last seen."""
        if self._at is None or time <= self._at:
            return
        seconds, self._at = time - self._at, time
        self.parts[self._part] += seconds
        if self._part == "useful":
            self._open_s += seconds
        elif self._part in ("startup", "recovery"):
            self._before = {self._part: self._before.get(self._part, 0.0) + seconds}

    def sample(self, time: float, sample: Sampled) -> None:
        self._at = time if self._at is None else self._at
        self.extend(time)
        training = sample.activity == "training"
        if self._part == "useful":
            self._trained(sample)
            if sample.activity in ("recovery", "waiting_for_nodes"):
                self._interrupt(sample.stalled_s)
            elif sample.activity == "startup" and not self._stretches and sample.step is not None:
                self._move("useful", "startup", self._open_s)  # It had passed for a plain script.
        elif training:
            self._resume(sample.step, stepped=sample.stepped)
        self._part = "useful" if sample.activity == "training" else sample.activity

    def _trained(self, sample: Sampled) -> None:
        if sample.saving_s > 0 or self._owed_s:
            self._owed_s += max(sample.saving_s, 0)
            waited_s = min(self._owed_s, self._open_s)
            self._owed_s -= waited_s
            self._open_s -= waited_s
            self._waited_s += waited_s
            self._move("useful", "checkpoint", waited_s)
        if sample.step is None or self._step is None or sample.step <= self._step:
            self._step = sample.step if self._step is None else self._step
            return
        stalled_s = min(sample.stalled_s, self._open_s) if sample.stalled_s > 0 else 0.0
        seconds, steps = self._open_s - stalled_s, sample.step - self._step
        self._stretches.append(_Stretch(self._step, sample.step, seconds))
        self._step, self._open_s = sample.step, stalled_s
        whole_s, self._waited_s = seconds + self._waited_s, 0.0
        self.pace_s = whole_s / steps or self.pace_s
        if seconds > 0:
            self.step_s = seconds / steps
            if self._before:
                self._credit_first_step()

    def _credit_first_step(self) -> None:
        """It was over before the run counted as training, and is taken to last as the next do."""
        for part, seconds in self._before.items():
            self._move(part, "useful", min(seconds, self.step_s or 0))
        self._before = {}

    def _interrupt(self, stalled_s: float) -> None:
        """The step under way is lost. Any longer standstill was the failure going unnoticed."""
        stalled_s = min(max(stalled_s, 0), self._open_s)
        lost_s = stalled_s if self.step_s is None else min(stalled_s, self.step_s)
        self._move("useful", "redone", lost_s)
        self._move("useful", "recovery", stalled_s - lost_s)
        self._open_s, self._before = 0.0, {}

    def _resume(self, step: int | None, *, stepped: bool) -> None:
        self._open_s = 0.0
        self._before = self._before if stepped else {}
        reached, self._step = self._step, step
        if step is None:
            return
        kept = step - stepped
        self.steps_redone += max((reached or 0) - kept, 0)
        while self._stretches and (last := self._stretches[-1]).last > kept:
            share = min((last.last - kept) / (last.last - last.first), 1)
            self._move("useful", "redone", last.seconds * share)
            last.seconds, last.last = last.seconds * (1 - share), kept
            if share == 1:
                self._stretches.pop()

    def _move(self, source: Part, target: Part, seconds: float) -> None:
        seconds = min(seconds, self.parts[source])
        self.parts[source] -= seconds
        self.parts[target] += seconds
