"""Compares a run that had a fault with the baseline. ``docs/reliability.md`` has the rules."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Literal

from outlast.drill.hooks.fingerprints import Fingerprint
from outlast.drill.points import Point

# Tensors may differ by the largest of these three.
UPDATE_TOLERANCE = 0.02  # Of the baseline's change since before the fault.
NORM_TOLERANCE = 1e-6  # Of their norm.
NOISE_FACTOR = 4  # Times the distance between two runs with no fault.
NUMBER_TOLERANCE = 1e-3  # Relative, for plain numbers.
# Tensors are compared for only this many steps. Rounding errors grow without bound, whereas a wrong
# resume shows at once.
WINDOW_STEPS = 20

Pair = tuple[Point, Point]


@dataclass(frozen=True)
class Comparison:
    verdict: Literal["bit-identical", "within tolerance", "diverged"]
    step: int | None = None  # The first that differs, or that diverges.
    fields: list[str] = field(default_factory=list)
    distance: float | None = None  # The largest, relative to its field's norm.


class Noise:
    """How two runs with no fault differ, because the script is not deterministic."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.comparison = first_difference(pairs)
        self.inexact: set[str] = set()
        self.numbers: set[tuple[str, int]] = set()
        self._distances: dict[str, list[tuple[int, float]]] = {}
        for one, other in pairs:
            for name in _differing(one, other):
                a, b = one.fields[name], other.fields[name]
                if a.exact != b.exact or len(a.numbers) != len(b.numbers):
                    self.inexact.add(name)
                both = enumerate(zip(a.numbers, b.numbers, strict=False))
                erratic = (
                    i for i, (x, y) in both if not _close(x, y, NUMBER_TOLERANCE / NOISE_FACTOR)
                )
                self.numbers.update((name, index) for index in erratic)
                self._distances.setdefault(name, []).append((one.step, _distance(a, b)))

    def distance(self, name: str, step: int) -> float:
        """A field's largest distance, from the start until well after ``step``."""
        known = self._distances.get(name, [])
        return max(
            (distance for at, distance in known if at <= 2 * step + WINDOW_STEPS), default=0.0
        )


def pair(reference: list[Point], run: list[Point], *, complete: bool) -> list[Pair]:
    """Matches the points of two runs. ``complete`` says that both ran to their end.

    Checkpoints are matched by content or by name first, because a stop may add one and so shift the
    numbers of the later ones.
    """
    by_step = {point.step: point for point in run}
    if not reference or not reference[0].name:
        return [(point, by_step[point.step]) for point in reference if point.step in by_step]
    by_digests = {point.digests: point for point in run}
    by_name = {point.name: point for point in run}
    shifted = len(run) != len(reference) and not any(p.name in by_name for p in reference)
    pairs = []
    for point in reference:
        other = by_digests.get(point.digests) or by_name.get(point.name)
        if point is reference[-1] and complete:
            other = run[-1] if run else None
        elif other is None and not (shifted and complete):
            other = by_step.get(point.step)
        pairs += [(point, other)] if other else []
    return pairs


def compare(pairs: list[Pair], since: int, noise: Noise) -> Comparison:
    """``since`` is the first step that the fault can have affected."""
    first = first_difference(pairs)
    if first.step is None:
        return first
    onset = next((i for i, (p, _) in enumerate(pairs) if p.step >= max(first.step, since)), 0)
    before = pairs[onset - 1][0].fields if onset else {}
    for index, (baseline, faulted) in itertools.islice(enumerate(pairs), onset, None):
        beyond = [
            name
            for name in _differing(baseline, faulted)
            if not _plain_parts_agree(name, baseline.fields[name], faulted.fields[name], noise)
            or (
                index < onset + WINDOW_STEPS
                and not _tensors_agree(name, baseline, faulted, before.get(name), noise)
            )
        ]
        if beyond:
            return Comparison(
                "diverged",
                baseline.step,
                _without_repeats(beyond),
                _relative_distance(baseline, faulted, beyond),
            )
    return first


def first_difference(pairs: list[Pair]) -> Comparison:
    for baseline, faulted in pairs:
        if names := _differing(baseline, faulted):
            distance = max(_relative_distance(a, b, _differing(a, b)) for a, b in pairs)
            return Comparison("within tolerance", baseline.step, _without_repeats(names), distance)
    return Comparison("bit-identical")


def _differing(baseline: Point, faulted: Point) -> list[str]:
    common = (
        name for name in baseline.fields if name in baseline.compared and name in faulted.fields
    )
    return [name for name in common if baseline.fields[name].digest != faulted.fields[name].digest]


def _plain_parts_agree(name: str, a: Fingerprint, b: Fingerprint, noise: Noise) -> bool:
    if name in noise.inexact:
        return True
    if a.exact != b.exact or len(a.numbers) != len(b.numbers):
        return False
    return all(
        (name, index) in noise.numbers or _close(x, y, NUMBER_TOLERANCE)
        for index, (x, y) in enumerate(zip(a.numbers, b.numbers, strict=True))
    )


def _close(x: float, y: float, tolerance: float) -> bool:
    return repr(x) == repr(y) or math.isclose(x, y, rel_tol=tolerance)


def _tensors_agree(
    name: str, baseline: Point, faulted: Point, before: Fingerprint | None, noise: Noise
) -> bool:
    a, b = baseline.fields[name], faulted.fields[name]
    movement = _distance(a, before) if before else 0.0
    rounding = max(UPDATE_TOLERANCE * movement, NORM_TOLERANCE * math.sqrt(a.squares))
    return _distance(a, b) <= max(rounding, NOISE_FACTOR * noise.distance(name, baseline.step))


def _distance(a: Fingerprint, b: Fingerprint) -> float:
    """A field with no tensor yet, such as a new optimizer, counts as zeros."""
    return math.hypot(*(x - y for x, y in itertools.zip_longest(a.sketch, b.sketch, fillvalue=0.0)))


def _relative_distance(baseline: Point, faulted: Point, names: list[str]) -> float:
    distances = [0.0]
    for a, b in ((baseline.fields[name], faulted.fields[name]) for name in names):
        distances.append(_distance(a, b) / (math.sqrt(a.squares) or 1))
        if not a.sketch:
            numbers = zip(a.numbers, b.numbers, strict=False)
            distances += [abs(x - y) / max(abs(x), abs(y)) for x, y in numbers if x != y]
    return max(filter(math.isfinite, distances))


def _without_repeats(names: list[str]) -> list[str]:
    """Leaves out the other ranks' copies of a field that already differs on rank 0."""
    return [n for n in names if " on rank " not in n or n.rpartition(" on rank ")[0] not in names]
