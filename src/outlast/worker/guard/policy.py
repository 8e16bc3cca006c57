"""What a bad step leads to, given the run's earlier decisions. It decides, and does nothing.

Steps are the run's, and count from 1. A method that starts with ``on_`` and returns one decision
only proposes it, since other ranks may have found something else. ``decisions.merge`` makes one
decision of the ranks' proposals, which every rank must then ``learn``.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from msgspec.structs import replace

from outlast.protocol.decisions import Cause, Decision
from outlast.worker.guard.options import Guard

MAX_IN_A_ROW = 10
MAX_REDOS = 3  # Of a step that is fine whenever it is redone, and then goes bad again.
SPLIT_STEPS = 100  # Until the full micro-batch is tried again. It doubles each time that fails.
_MAX_DOUBLINGS = 6
_UNFINISHED = "the loop does not go through all micro-batches before it updates"
LOST_PLACE = "the loop does not keep its place in the data"


class Policy:
    def __init__(self, guard: Guard, decisions: Iterable[Decision] = ()) -> None:
        self.guard = guard
        self._known: set[object] = set()
        self._redone: dict[tuple[int, Cause], Decision] = {}  # Whose outcome is still open.
        self._redos: Counter[tuple[int, Cause]] = Counter()
        self._skipped: dict[int, Decision] = {}
        self._skipped_updates: dict[tuple[int, int], Decision] = {}
        self._passed_over: list[Decision] = []  # The ranges of --skip-steps.
        self._splits: list[Decision] = []
        self._unsplit: Decision | None = None  # The loop has turned out not to allow a split.
        self._omitted: list[Decision] = []
        self.cleared: list[int] = []  # The steps that a machine was held to have spoiled.
        self.loses_place = False  # A step that is made again gets another batch.
        self._streak = 0  # The steps that were skipped since the last update.
        for decision in decisions:
            self.learn(decision)

    def learn(self, decision: Decision) -> None:
        if decision.key in self._known:
            return
        self._known.add(decision.key)
        subject = _subject(decision.step, decision.cause)
        if decision.action == "redo":
            self._redone[subject] = decision
            self._redos[subject] += 1
            return
        self._redone.pop(subject, None)
        if decision.cause == "weights":  # The search for the step that spoils them is over.
            self._redone = {key: each for key, each in self._redone.items() if key[1] != "weights"}
        if decision.cause == "operator":
            self._passed_over.append(decision)
        elif decision.action == "skip":
            self._skipped[decision.step] = decision
            self._skipped_updates[decision.step, decision.update] = decision
        elif decision.action == "split" and decision.splits:
            self._splits.append(decision)
        elif decision.action == "split" and decision.reason:
            self._unsplit = decision
        elif decision.action == "omit":
            self._omitted.append(decision)
        elif decision.action == "cleared" and decision.cause not in ("memory", "unloadable"):
            self.cleared.append(decision.step)
            self.loses_place |= bool(decision.reason)
        elif decision.action == "stop":  # The script may have been mended since.
            self.loses_place = False

    # How a step is to be made.

    def skip(self, step: int) -> Decision | None:
        """The decision by which this step changes no weight, if there is one."""
        for decision in self._passed_over:
            if decision.step <= step <= decision.last_step:
                return decision
        return self._skipped.get(step)

    def skips_update(self, step: int, update: int) -> bool:
        """A loop that commits once an epoch must not lose all its updates to one bad batch."""
        skip = self.skip(step)
        whole = skip is not None and skip.cause in ("operator", "weights")
        return whole or (step, update) in self._skipped_updates

    def splits(self, step: int) -> int:
        """How often each micro-batch of this step is halved."""
        if not self._splits or (self._unsplit is not None and step >= self._unsplit.step):
            return 0
        return max((d.splits for d in self._splits if d.step <= step <= d.last_step), default=0)

    def omitted(self, step: int, field: str = "") -> frozenset[int]:
        """The samples of that ``Data`` field that are known by this step not to load."""
        ours = (d for d in self._omitted if d.step <= step and d.field == field)
        return frozenset(sample for decision in ours for sample in decision.samples)

    def suspects_weights(self, step: int) -> bool:
        """Whether to examine the weights after this step, to find the step that spoils them."""
        recent = map(self._skipped.get, (step - 1, step, step + 1))
        return any(cause == "weights" for _, cause in self._redone) or any(
            decision is not None and decision.cause == "weights" for decision in recent
        )

    # What a finding leads to. ``found`` are further fields of the decision, such as ``detail``.

    def on_gradients(
        self, step: int, cause: Literal["nonfinite", "spike"], *, redo: bool = True, **found: Any
    ) -> Decision:
        """Returns a redo, a skip or a stop. Without ``redo``, the step cannot be made again."""
        decision = Decision(step, "redo", cause, **found)
        first = self._redone.get(_subject(step, cause))
        first = first if first and first.update == decision.update else None
        streak = first.streak if first else self._next_streak(step, decision.update)
        decision = replace(decision, streak=streak)
        if redo and first is None and (again := self._redo(decision)):
            return again
        return self._skip(decision)

    def on_weights(self, step: int, *, made_here: bool, **found: Any) -> Decision:
        """The weights are not finite after this step. Unless it stops, the run has to go back.

        ``made_here`` says that they were seen to be finite before this step.
        """
        decision = Decision(step, "redo", "weights", streak=self._next_streak(step), **found)
        if self.skip(step) is not None and made_here:
            return self._stop(decision, "that happens even if its update is skipped")
        if made_here and self.suspects_weights(step):
            return self._skip(decision)
        return self._redo(decision) or self._stop(decision, "going back does not help")

    def on_out_of_memory(
        self, step: int, micro_batch_size: int, *, fixed_by: str = "", **found: Any
    ) -> Decision:
        """Returns a split. At one sample, or if ``fixed_by`` forbids it: a redo, then a stop."""
        decision = Decision(step, "split", "memory", **found)
        reason = fixed_by and f"{fixed_by} forbids a smaller micro-batch"
        reason = self._unsplit.reason if self._unsplit else reason
        if reason or micro_batch_size <= 1:
            again = None if (step, "memory") in self._redone else self._redo(decision)
            return again or self._stop(decision, reason or "a single sample does not fit")
        failures = sum(each.splits == 1 and each.step < step for each in self._splits)
        splits = self.splits(step) + 1
        doublings = min(max(failures - (splits > 1), 0), _MAX_DOUBLINGS)
        return replace(decision, splits=splits, steps=SPLIT_STEPS * 2**doublings)

    def on_unfit_loop(self, step: int, reason: str = _UNFINISHED) -> Decision:
        """A step was split, and the loop would not get the right gradient from the pieces."""
        return Decision(step, "split", "memory", attempt=1, reason=reason)

    def on_unloadable(
        self, step: int, samples: tuple[int, ...], *, redo: bool, needed: str = "", **found: Any
    ) -> Decision:
        """Returns an omit or a stop, or with ``redo`` first that.

        ``needed`` says why these samples cannot be left out, if they cannot.
        """
        decision = Decision(step, "omit", "unloadable", samples=samples, **found)
        if redo and (step, "unloadable") not in self._redone and (again := self._redo(decision)):
            return again
        if needed:
            return self._stop(decision, needed)
        known = {(each.field, sample) for each in self._omitted for sample in each.samples}
        wanted, limit = len(known | {(decision.field, s) for s in samples}), self.guard.skip_samples
        if wanted <= limit:
            return decision
        return self._stop(decision, f"leaving it out takes Guard(skip_samples={wanted}) or more")

    def clears(self, step: int) -> list[Decision]:
        """The redos that have gone well once this step has."""
        return [d for d in self._redone.values() if d.step <= step and self.skip(d.step) is None]

    def on_step_end(self, step: int, *, updated: bool, lost_place: bool = False) -> list[Decision]:
        """Every step that went well or was skipped ends here. ``updated``: an optimizer stepped.

        With ``lost_place``, a redo has had another batch. Returns what follows from all that. It is
        the same on all ranks, and has been learned already.
        """
        skip = self.skip(step)
        if skip is None and updated:
            self._streak = 0
        elif skip is not None and skip.cause != "operator":
            self._streak = skip.streak
        if not (self._redone or self._splits):
            return []
        news = list(map(_cleared, self.clears(step)))
        if lost_place:
            news = [replace(each, ranks=(), reason=LOST_PLACE) for each in news]
        if self.splits(step) and not self.splits(step + 1):
            news.append(Decision(step + 1, "split", "memory"))
        for decision in news:
            self.learn(decision)
        return news

    def _next_streak(self, step: int, update: int = 0) -> int:
        if update:
            before = self._skipped_updates.get((step, update - 1))
            return before.streak + 1 if before else 1
        before = self._skipped.get(step - 1)
        return max(self._streak, before.streak if before else 0) + 1

    def _redo(self, decision: Decision) -> Decision | None:
        attempt = self._redos[_subject(decision.step, decision.cause)]
        return replace(decision, action="redo", attempt=attempt) if attempt < MAX_REDOS else None

    def _skip(self, decision: Decision) -> Decision:
        if decision.cause != "spike" and self.guard.nonfinite == "stop":
            return self._stop(decision, 'the guard has nonfinite="stop"')
        if decision.streak >= MAX_IN_A_ROW:
            return self._stop(decision, f"that makes {decision.streak} bad steps in a row")
        return replace(decision, action="skip")

    def _stop(self, decision: Decision, reason: str) -> Decision:
        attempt = self._redos[_subject(decision.step, decision.cause)]
        return replace(decision, action="stop", reason=reason, attempt=attempt)


def _cleared(redo: Decision) -> Decision:
    """It is held against the ranks' machines, which a passing lack of memory or data is not."""
    ranks = () if redo.cause in ("memory", "unloadable") else redo.ranks
    return Decision(redo.step, "cleared", redo.cause, ranks=ranks, attempt=redo.attempt)


def _subject(step: int, cause: Cause) -> tuple[int, Cause]:
    """A redo for a spike and one for gradients that are not finite count as the same."""
    return step, "nonfinite" if cause == "spike" else cause
