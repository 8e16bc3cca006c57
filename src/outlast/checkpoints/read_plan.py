"""Plans a read by all ranks: of the bytes that several want, who reads which for the others.

Every rank makes the same plan from the same wishes, so none needs to be told.
"""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

ROUND_BYTES = 512 * 2**20
_RUN_BYTES = 4 * 2**20
Ranks = tuple[int, ...]


class Span(NamedTuple):
    part: int
    start: int
    end: int


class Run(NamedTuple):
    """Neighbouring segments, which one of the ranks that want them reads in one request."""

    segments: list[Span]
    reader: int
    receivers: Ranks


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same bytes in the fewest spans, in order."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and result[-1].part == span.part and result[-1].end >= span.start:
            result[-1] = result[-1]._replace(end=max(result[-1].end, span.end))
        elif span.end > span.start:
            result.append(span)
    return result


def plan(
    wishes: Sequence[Sequence[Span]],
    edges: Sequence[Sequence[int]],
    round_bytes: int = ROUND_BYTES,
) -> list[list[Run]]:
    """The runs, in rounds in which no rank handles more than ``round_bytes``, or than one run.

    ``wishes`` has each rank's ``joined`` spans, and ``edges`` has the offsets at which each part's
    segments begin and end. What only one rank wants is in no run.
    """
    rounds: list[list[Run]] = []
    handled: list[list[int]] = []  # By round and rank.
    read = [0] * len(wishes)
    for ranks, spans in _shared(wishes).items():
        number = 0
        readers = [(read[rank], rank) for rank in ranks]
        heapq.heapify(readers)
        others: dict[int, Ranks] = {}
        for batch, batch_bytes in _batches(_runs(spans, edges), round_bytes // 2):
            while number < len(rounds) and any(
                handled[number][rank] + batch_bytes > round_bytes for rank in ranks
            ):
                number += 1
            if number == len(rounds):
                rounds.append([])
                handled.append([0] * len(wishes))
            for rank in ranks:
                handled[number][rank] += batch_bytes
            for segments in batch:
                reader = readers[0][1]
                read[reader] += _size(segments)
                heapq.heapreplace(readers, (read[reader], reader))
                if reader not in others:
                    others[reader] = tuple(rank for rank in ranks if rank != reader)
                rounds[number].append(Run(segments, reader, others[reader]))
    return rounds


def _shared(wishes: Sequence[Sequence[Span]]) -> dict[Ranks, list[Span]]:
    """The spans that several ranks want, by those ranks."""
    wanting: dict[Span, list[int]] = defaultdict(list)
    for rank, spans in enumerate(wishes):
        for span in spans:
            wanting[span].append(rank)
    # A rank's spans do not touch, so at each of their ends it either begins or ceases to want.
    changes: dict[tuple[int, int], list[int]] = defaultdict(list)
    for (part, start, end), ranks in wanting.items():
        changes[part, start] += ranks
        changes[part, end] += ranks
    shared: dict[Ranks, list[Span]] = defaultdict(list)
    active: set[int] = set()
    for (part, start), (_, end) in itertools.pairwise(sorted(changes)):
        active.symmetric_difference_update(changes[part, start])
        if len(active) > 1:
            shared[tuple(sorted(active))].append(Span(part, start, end))
    return shared


def _runs(spans: list[Span], edges: Sequence[Sequence[int]]) -> Iterator[list[Span]]:
    for part, start, end in spans:
        cuts = edges[part]
        inner = cuts[bisect.bisect_right(cuts, start) : bisect.bisect_left(cuts, end)]
        run: list[Span] = []
        for first, last in itertools.pairwise([start, *inner, end]):
            if run and last - run[0].start > _RUN_BYTES:
                yield run
                run = []
            run.append(Span(part, first, last))
        yield run


def _batches(runs: Iterator[list[Span]], most: int) -> Iterator[tuple[list[list[Span]], int]]:
    batch: list[list[Span]] = []
    total = 0
    for run in runs:
        if batch and total + _size(run) > most:
            yield batch, total
            batch, total = [], 0
        batch.append(run)
        total += _size(run)
    yield batch, total


def _size(segments: list[Span]) -> int:
    return segments[-1].end - segments[0].start
