"""A run's metrics and step times, as series of a bounded size."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from outlast.core.telemetry.metrics import scalars, storable
from outlast.history.run_history import RunHistory
from outlast.protocol.values import Metrics
from outlast.timeline.words import shown

MAX_METRICS = 200
MAIN_POINTS = 24_000  # For the first metric, and for step times. A week's log has fewer.
OTHER_POINTS = 60_000  # For the other metrics together.

Point = tuple[float, int, float]  # Time, step, value.


def metrics(story: RunHistory) -> tuple[list[dict[str, Any]], int]:
    """The series, the most telling first, and how many more there are."""
    found = _by_name((time, record.step, record.metrics) for time, record in story.curve)
    validated = _by_name((saved.time, saved.step, saved.metrics) for saved in story.saves)
    found |= {name: points for name, points in validated.items() if name not in found}
    score = story.start.score.metric if story.start and story.start.score else None
    names = sorted(found, key=lambda name: (name != "loss", "loss" not in name, name != score))
    taken, stops = names[:MAX_METRICS], _stops(story)
    share = min(OTHER_POINTS // max(len(taken) - 1, 1), MAIN_POINTS)
    limits = [share if index else MAIN_POINTS for index in range(len(taken))]
    drawn = [
        _series(name, found[name], limit, stops, story)
        for name, limit in zip(taken, limits, strict=True)
    ]
    return drawn, len(names) - len(taken)


def step_times(story: RunHistory) -> dict[str, Any]:
    return _series("step time", story.step_times, MAIN_POINTS, _stops(story), story)


def thin(values: Sequence[float], limit: int) -> list[int]:
    """The places of at most ``limit`` values: the ends, and each stretch's extremes.

    Those are its least and its greatest finite value, and the first of each kind of the others.
    """
    if len(values) <= limit:
        return list(range(len(values)))
    kinds = 2 + len({str(value) for value in values if not math.isfinite(value)})
    size = math.ceil(len(values) / ((limit - 2) // kinds))
    kept = {0, len(values) - 1}
    for start in range(0, len(values), size):
        stretch = range(start, min(start + size, len(values)))
        finite = [at for at in stretch if math.isfinite(values[at])]
        if finite:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        if len(finite) < len(stretch):
            odd = {str(values[at]): at for at in stretch[::-1] if not math.isfinite(values[at])}
            kept.update(odd.values())
    return sorted(kept)


def _by_name(records: Iterable[tuple[float, int, Metrics]]) -> dict[str, list[Point]]:
    found: dict[str, list[Point]] = {}
    for time, step, given in records:
        with contextlib.suppress(OverflowError, RecursionError):  # Only a damaged log has those.
            for name, value in scalars(given).items():
                point = time, step, float(value)
                found.setdefault(name, []).append(point)
    return found


def _stops(story: RunHistory) -> list[float]:
    return [time for time, activity in story.activities if activity is None]


def _series(
    name: str, points: list[Point], limit: int, stops: list[float], story: RunHistory
) -> dict[str, Any]:
    """A line breaks where the run stopped or went back. A step that was made again is undone."""
    pieces, piece, stop = [], 0, 0
    for index, (time, step, _) in enumerate(points):
        piece += index > 0 and step < points[index - 1][1]
        while stop < len(stops) and stops[stop] < time:
            piece, stop = piece + 1, stop + 1
        pieces.append(piece)
    undone, redone_from, least = set(), math.inf, math.inf
    for index in reversed(range(len(points))):
        if points[index][1] >= redone_from:
            undone.add(index)
        least = min(least, points[index][1])
        if index and pieces[index] != pieces[index - 1]:
            redone_from = least
    kept, began = thin([value for _, _, value in points], limit), story.began or 0
    return {
        "name": shown(name),
        "times": [round(points[at][0] - began, 3) for at in kept],
        "steps": [points[at][1] for at in kept],
        "values": [storable(float(f"{points[at][2]:.6g}")) for at in kept],
        "breaks": [n for n in range(1, len(kept)) if pieces[kept[n]] != pieces[kept[n - 1]]],
        "undone": [n for n, at in enumerate(kept) if at in undone],
    }
