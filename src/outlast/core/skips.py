"""Works out what ``--skip-steps`` changes in a run that may remember earlier values of it."""

from collections.abc import Iterable
from dataclasses import dataclass

from outlast.protocol.decisions import Decision
from outlast.protocol.values import SkipSteps

Range = tuple[int, int]  # Its first and last step.


@dataclass(frozen=True, slots=True)
class SkipChanges:
    withdrawn: list[Decision]
    added: list[Decision]
    too_late: int | None  # The first new step that the run has made already.


def changes(asked: SkipSteps, decisions: Iterable[Decision], made: int) -> SkipChanges:
    """``made`` is the step that the run goes on from. Nothing up to there can change."""
    remembered = [each for each in decisions if each.cause == "operator"]
    withdrawn = [
        each
        for each in remembered
        if asked.forget and _without([(max(each.step, made + 1), each.last_step)], asked.ranges)
    ]
    past = [(each.step, made) for each in withdrawn if each.step <= made]
    standing = [(each.step, each.last_step) for each in remembered if each not in withdrawn]
    new = _without(asked.ranges, [*standing, *past])
    added = [Decision(a, "skip", "operator", steps=b - a + 1) for a, b in [*past, *new]]
    return SkipChanges(withdrawn, added, new[0][0] if new and new[0][0] <= made else None)


def _without(ranges: Iterable[Range], holes: Iterable[Range]) -> list[Range]:
    """The steps of ``ranges`` that are in no hole, in order and each once."""
    holes, left, reached = sorted(holes), [], 0
    for start, last in sorted(ranges):
        first = max(start, reached + 1)
        for hole_first, hole_last in holes:
            if hole_first <= last and hole_last >= first:
                left += [(first, hole_first - 1)] * (first < hole_first)
                first = hole_last + 1
        left += [(first, last)] * (first <= last)
        reached = max(reached, last)
    return left
