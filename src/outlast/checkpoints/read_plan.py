"""Plans a read by all ranks: of the bytes that several want, who reads which for the others.

One rank learns what is wanted of a part, and tells each rank with whom it shares which bytes. Ranks
that share bytes then make the same plan for them, so none needs to be told.
"""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from outlast.protocol.values import FileSum

ROUND_BYTES = 512 * 2**20
_RUN_BYTES = 4 * 2**20
Ranks = tuple[tuple[int, int, int], ...]  # As ranges, which keep the replicas of a shard short.


class Span(NamedTuple):
    part: int
    start: int
    end: int


class Run(NamedTuple):
    """Neighbouring segments, which one of the ranks that want them reads in one request."""

    segments: list[Span]
    reader: int
    ranks: frozenset[int]  # With the reader.


Shared = list[tuple[Ranks, list[Span]]]


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same bytes in the fewest spans, in order."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and result[-1].part == span.part and result[-1].end >= span.start:
            result[-1] = result[-1]._replace(end=max(result[-1].end, span.end))
        elif span.end > span.start:
            result.append(span)
    return result


def share(wishes: Sequence[tuple[Sequence[Span], Sequence[int]]]) -> list[Shared]:
    """For each wish, those of its bytes that several ranks want.

    A wish is the ``joined`` spans of one part, and the ranks that want just those of it.
    """
    # A wish's spans do not touch, so at each of their ends it either begins or ceases to count.
    changes: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, (spans, _) in enumerate(wishes):
        for part, start, end in spans:
            changes[part, start].append(number)
            changes[part, end].append(number)
    by_wishes: dict[frozenset[int], list[Span]] = defaultdict(list)
    active: frozenset[int] = frozenset()
    for (part, start), (_, end) in itertools.pairwise(sorted(changes)):
        if active := active.symmetric_difference(changes[part, start]):
            by_wishes[active].append(Span(part, start, end))
    result: list[Shared] = [[] for _ in wishes]
    for numbers, common in by_wishes.items():
        if len(ranks := sorted(rank for number in numbers for rank in wishes[number][1])) > 1:
            entry = _as_ranges(ranks), common
            for number in numbers:
                result[number].append(entry)
    return result


def sums_for(spans: Sequence[Span], file: FileSum, edges: Sequence[int]) -> FileSum:
    """The file's checksums for these ``joined`` spans. Each gap is a segment that nothing matches.

    ``edges`` are the offsets at which the file's segments begin, and its size.
    """
    segments: list[tuple[int, str]] = []
    done = 0
    for _, start, end in spans:
        first = max(bisect.bisect_right(edges, start) - 1, done)
        last = min(bisect.bisect_left(edges, end), len(file.segments))
        segments += [(edges[first] - edges[done], ""), *file.segments[first:last]]
        done = last
    segments.append((file.size - edges[done], ""))
    return FileSum(file.size, [segment for segment in segments if segment[0]])


def rounds_for(shared: Shared, round_bytes: int = ROUND_BYTES) -> int:
    """How many rounds one rank needs, so as to handle about that many bytes in each."""
    return -(-sum(span.end - span.start for _, spans in shared for span in spans) // round_bytes)


def plan(shared: Shared, edges: Mapping[int, Sequence[int]], rounds: int) -> list[list[Run]]:
    """The runs of one rank, by round. All ranks give the same number of ``rounds``."""
    by_ranks: dict[Ranks, list[Span]] = defaultdict(list)
    for ranges, spans in shared:
        by_ranks[ranges] += spans
    result: list[list[Run]] = [[] for _ in range(rounds)]
    for ranges, spans in sorted(by_ranks.items()):
        spans.sort()
        ranks = [rank for each in ranges for rank in range(*each)]
        # Where there is little to read, it is not always the lowest rank that reads it.
        readers = [(0, (at - spans[0].part) % len(ranks), rank) for at, rank in enumerate(ranks)]
        heapq.heapify(readers)
        members, total, done = frozenset(ranks), sum(each.end - each.start for each in spans), 0
        for segments in _runs(spans, edges):
            (read, turn, reader), size = readers[0], segments[-1].end - segments[0].start
            heapq.heapreplace(readers, (read + size, turn, reader))
            result[done * rounds // total].append(Run(segments, reader, members))
            done += size
    return result


def _as_ranges(ranks: list[int]) -> Ranks:
    ranges: list[tuple[int, int, int]] = []
    for rank in ranks:
        start, stop, step = ranges[-1] if ranges else (0, 0, 0)
        if stop - start == 1 or (ranges and rank == stop - 1 + step):
            ranges[-1] = start, rank + 1, rank - stop + 1
        else:
            ranges.append((rank, rank + 1, 1))
    return tuple(ranges)


def _runs(spans: list[Span], edges: Mapping[int, Sequence[int]]) -> Iterator[list[Span]]:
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
