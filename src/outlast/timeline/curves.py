"""A run's metrics and step times, as series of a bounded size."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from outlast.history.run_history import RunHistory
from outlast.protocol.metrics import scalars, storable
from outlast.protocol.values import Metrics
from outlast.timeline.text import sanitize

MAX_METRICS = 200
MAIN_POINTS = 24_000  # For the first metric, and for step times. A week's log has fewer.
OTHER_POINTS = 60_000  # For the other metrics together.

_Sample = tuple[float, int, float]  # Time, step, value.


def metrics(history: RunHistory) -> tuple[list[dict[str, Any]], int]:
    """Returns the series, with the loss and the score first, and how many were left out."""
    found = _by_name((time, record.step, record.metrics) for time, record in history.curve)
    validated = _by_name((saved.time, saved.step, saved.metrics) for saved in history.saves)
    found |= {name: points for name, points in validated.items() if name not in found}
    score = history.start.score.metric if history.start and history.start.score else None
    names = sorted(found, key=lambda name: (name != "loss", "loss" not in name, name != score))
    taken, stops = names[:MAX_METRICS], _stops(history)
    share = min(OTHER_POINTS // max(len(taken) - 1, 1), MAIN_POINTS)
    limits = [share if index else MAIN_POINTS for index in range(len(taken))]
    drawn = [
        _series(name, found[name], limit, stops, history)
        for name, limit in zip(taken, limits, strict=True)
    ]
    return drawn, len(names) - len(taken)


def step_times(history: RunHistory) -> dict[str, Any]:
    return _series("step time", history.step_times, MAIN_POINTS, _stops(history), history)


def downsample(values: Sequence[float], limit: int) -> list[int]:
    """The indices of at most ``limit`` values, chosen so that no spike is lost.

    It keeps the first and the last value. Of each bucket, it keeps the minimum, the maximum, and
    the first NaN, inf and -inf.
    """
    if len(values) <= limit:
        return list(range(len(values)))
    kinds = 2 + len({str(value) for value in values if not math.isfinite(value)})
    size = math.ceil(len(values) / ((limit - 2) // kinds))
    kept = {0, len(values) - 1}
    for start in range(0, len(values), size):
        bucket = range(start, min(start + size, len(values)))
        finite = [at for at in bucket if math.isfinite(values[at])]
        if finite:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        if len(finite) < len(bucket):
            nonfinite = {
                str(values[at]): at for at in bucket[::-1] if not math.isfinite(values[at])
            }
            kept.update(nonfinite.values())
    return sorted(kept)


def _by_name(records: Iterable[tuple[float, int, Metrics]]) -> dict[str, list[_Sample]]:
    found: dict[str, list[_Sample]] = {}
    for time, step, given in records:
        with contextlib.suppress(OverflowError, RecursionError):  # Only a damaged log has those.
            for name, value in scalars(given).items():
                point = time, step, float(value)
                found.setdefault(name, []).append(point)
    return found


def _stops(history: RunHistory) -> list[float]:
    return [time for time, activity in history.activities if activity is None]


def _series(
    name: str, points: list[_Sample], limit: int, stops: list[float], history: RunHistory
) -> dict[str, Any]:
    """A line breaks where the run stopped or rolled back. ``undone`` lists the steps it redid."""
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
    kept, began = downsample([value for _, _, value in points], limit), history.began or 0
    return {
        "name": sanitize(name),
        "times": [round(points[at][0] - began, 3) for at in kept],
        "steps": [points[at][1] for at in kept],
        "values": [storable(float(f"{points[at][2]:.6g}")) for at in kept],
        "breaks": [n for n in range(1, len(kept)) if pieces[kept[n]] != pieces[kept[n - 1]]],
        "undone": [n for n, at in enumerate(kept) if at in undone],
    }
