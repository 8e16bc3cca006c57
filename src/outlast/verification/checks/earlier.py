"""Finds missing files by comparing with earlier checkpoints, for formats that list no files."""

import re

from outlast.verification.checks import naming
from outlast.verification.checks.inspection import Inspection
from outlast.verification.readers.files import Place

# Without a rank 0, the number in `lora_rank8.pt` need be no worker's.
_BY_RANK = re.compile(r"(.*rank[-_]?(?=0)|.*rng_state_|random_states_)(?:0|[1-9]\d*)(\D*)")
_MOST_RANKS = 1000


def before(place: Place) -> list[Place]:
    """The two last folders that are named like this one, with a lower number. Oldest first."""
    if (own := naming.order_of(place.name)) is None:
        return []
    parent, pattern = place.parent, naming.pattern(place.name)
    alike = (name for name in parent.names if naming.pattern(name) == pattern)
    lower = sorted((at, name) for name in alike if (at := naming.order_of(name)) and at < own)
    return [parent / name for _, name in lower[-2:]]


def require_ranks(inspection: Inspection, earlier: list[Place]) -> None:
    """Files that are numbered by rank have no gap, and go as far as in the checkpoint before.

    Only a job that has no more workers than that may take one with fewer ranks.
    """
    names, last = inspection.place.names, earlier[-1].names if earlier else []
    workers = inspection.workers
    for start, end in {match.groups() for match in map(_BY_RANK.fullmatch, names + last) if match}:
        ranks, usual = ranks_in(names, start, end), ranks_in(last, start, end)
        count = max(ranks, default=-1) + 1
        for rank in sorted(set(range(min(count, _MOST_RANKS))) - ranks):
            inspection.problem(f"{start}{rank}{end}", "is missing")
        if ranks and not (workers and workers.exactly and workers.exactly <= count):
            for rank in sorted(rank for rank in usual if rank >= count)[:_MOST_RANKS]:
                inspection.problem(f"{start}{rank}{end}", lacking(earlier))


def ranks_in(names: list[str], start: str, end: str) -> set[int]:
    pattern = re.compile(rf"{re.escape(start)}(0|[1-9]\d{{0,6}}){re.escape(end)}", re.ASCII)
    return {int(match[1]) for match in map(pattern.fullmatch, names) if match}


def lacking(earlier: list[Place]) -> str:
    return f"is missing, though {earlier[-1].name} has it"
