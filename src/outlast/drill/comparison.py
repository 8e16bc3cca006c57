"""Whether a disturbed run came out as the undisturbed one did. ``docs/drill.md`` has the rules."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Literal

from outlast.drill.hooks.fingerprints import Fingerprint
from outlast.drill.points import Point

OF_MOVEMENT = 0.02
OF_SIZE = 1e-6
OF_NUMBER = 1e-3
TIMES_NOISE = 4
WINDOW = 20  # Rounding errors grow without bound, and a wrong resume shows at once.

Pair = tuple[Point, Point]


@dataclass(frozen=True)
class Finding:
    verdict: Literal["bit-identical", "within tolerance", "diverged"]
    step: int | None = None  # The first that differs, or that diverges.
    fields: list[str] = field(default_factory=list)
    distance: float | None = None  # The largest, over the size of its field.


class Noise:
    """How two undisturbed runs differ."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.finding = _first_difference(pairs)
        self.inexact: set[str] = set()
        self.numbers: set[tuple[str, int]] = set()
        self._distances: dict[str, list[tuple[int, float]]] = {}
        for one, other in pairs:
            for name in _differing(one, other):
                a, b = one.fields[name], other.fields[name]
                if a.exact != b.exact or len(a.numbers) != len(b.numbers):
                    self.inexact.add(name)
                both = enumerate(zip(a.numbers, b.numbers, strict=False))
                erratic = (i for i, (x, y) in both if not _close(x, y, OF_NUMBER / TIMES_NOISE))
                self.numbers.update((name, index) for index in erratic)
                self._distances.setdefault(name, []).append((one.step, _distance(a, b)))

    def distance(self, name: str, step: int) -> float:
        """The largest until well after that step."""
        known = self._distances.get(name, [])
        return max((distance for at, distance in known if at <= 2 * step + WINDOW), default=0.0)


def pair(reference: list[Point], run: list[Point], *, whole: bool) -> list[Pair]:
    """A stop may add a checkpoint, and so shift the later ones' numbers."""
    by_step = {point.step: point for point in run}
    if not reference or not reference[0].name:
        return [(point, by_step[point.step]) for point in reference if point.step in by_step]
    alike = {point.identity: point for point in run}
    by_name = {point.name: point for point in run}
    shifted = len(run) != len(reference) and not any(p.name in by_name for p in reference)
    pairs = []
    for point in reference:
        other = alike.get(point.identity) or by_name.get(point.name)
        if point is reference[-1] and whole:
            other = run[-1] if run else None
        elif other is None and not (shifted and whole):
            other = by_step.get(point.step)
        pairs += [(point, other)] if other else []
    return pairs


def compare(pairs: list[Pair], since: int, noise: Noise) -> Finding:
    """``since`` is the first step that the fault can have touched."""
    first = _first_difference(pairs)
    if first.step is None:
        return first
    onset = next((i for i, (p, _) in enumerate(pairs) if p.step >= max(first.step, since)), 0)
    before = pairs[onset - 1][0].fields if onset else {}
    for index, (ours, theirs) in itertools.islice(enumerate(pairs), onset, None):
        beyond = [
            name
            for name in _differing(ours, theirs)
            if not _plain_parts_agree(name, ours.fields[name], theirs.fields[name], noise)
            or (index < onset + WINDOW and not _near(name, ours, theirs, before.get(name), noise))
        ]
        if beyond:
            return Finding("diverged", ours.step, _named(beyond), _largest(ours, theirs, beyond))
    return first


def _first_difference(pairs: list[Pair]) -> Finding:
    for ours, theirs in pairs:
        if names := _differing(ours, theirs):
            distance = max(_largest(a, b, _differing(a, b)) for a, b in pairs)
            return Finding("within tolerance", ours.step, _named(names), distance)
    return Finding("bit-identical")


def _differing(ours: Point, theirs: Point) -> list[str]:
    common = (name for name in ours.fields if name in ours.deciding and name in theirs.fields)
    return [name for name in common if ours.fields[name].digest != theirs.fields[name].digest]


def _plain_parts_agree(name: str, a: Fingerprint, b: Fingerprint, noise: Noise) -> bool:
    if name in noise.inexact:
        return True
    if a.exact != b.exact or len(a.numbers) != len(b.numbers):
        return False
    return all(
        (name, index) in noise.numbers or _close(x, y, OF_NUMBER)
        for index, (x, y) in enumerate(zip(a.numbers, b.numbers, strict=True))
    )


def _close(x: float, y: float, share: float) -> bool:
    return repr(x) == repr(y) or math.isclose(x, y, rel_tol=share)


def _near(name: str, ours: Point, theirs: Point, before: Fingerprint | None, noise: Noise) -> bool:
    a, b = ours.fields[name], theirs.fields[name]
    movement = _distance(a, before) if before else 0.0
    rounding = max(OF_MOVEMENT * movement, OF_SIZE * math.sqrt(a.squares))
    return _distance(a, b) <= max(rounding, TIMES_NOISE * noise.distance(name, ours.step))


def _distance(a: Fingerprint, b: Fingerprint) -> float:
    """A field with no tensor yet, such as a new optimizer, counts as zeros."""
    return math.hypot(*(x - y for x, y in itertools.zip_longest(a.sketch, b.sketch, fillvalue=0.0)))


def _largest(ours: Point, theirs: Point, names: list[str]) -> float:
    shares = [0.0]
    for a, b in ((ours.fields[name], theirs.fields[name]) for name in names):
        shares.append(_distance(a, b) / (math.sqrt(a.squares) or 1))
        if not a.sketch:
            numbers = zip(a.numbers, b.numbers, strict=False)
            shares += [abs(x - y) / max(abs(x), abs(y)) for x, y in numbers if x != y]
    return max(share for share in shares if math.isfinite(share))


def _named(names: list[str]) -> list[str]:
    """Where rank 0 differs, the other ranks are no news."""
    return [n for n in names if " on rank " not in n or n.rpartition(" on rank ")[0] not in names]
