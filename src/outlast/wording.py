"""Counts, ranks, sizes and durations as the user reads them."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """For example ``ranks 0, 2, 4-9``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = [f"{r[0]}-{r[-1]}" if len(r) > 3 else ", ".join(map(str, r)) for r in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(names)}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def either(choices: Iterable[object]) -> str:
    """For example ``1, 2 or 4``."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if minutes < 60:
        return f"{minutes} m {int(seconds % 60):02} s"
    return f"{hours} h {minutes % 60:02} m" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def size(size_bytes: float) -> str:
    unit = "bytes"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if size_bytes >= 1024:
            size_bytes, unit = size_bytes / 1024, larger
    return f"{size_bytes:.{0 if unit == 'bytes' else 1}f} {unit}"
