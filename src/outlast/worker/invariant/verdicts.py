"""Decides from the checksums of audited micro-batches which worker has erred."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# An audit sees one micro-batch in a hundred, so a second error in it stands for very many.
FAULTY_FROM_ERRORS = 2


class Result(NamedTuple):
    rank: int
    micro_batch: int
    checksum: int


@dataclass(frozen=True, slots=True)
class Verdict:
    errors: dict[int, int]  # By rank: how many wrong results it gave in this step.
    faulty: list[int]  # Those whose fault lasts.
    undecided: list[int]  # The ranks that disagree, if nothing shows who is right.


def disputed(results: Iterable[Result]) -> list[int]:
    """The micro-batches with more than one checksum."""
    seen = Counter(index for index, _ in {(each.micro_batch, each.checksum) for each in results})
    return sorted(index for index, count in seen.items() if count > 1)


def judge(results: Sequence[Result], earlier_errors: Sequence[int]) -> Verdict:
    """``results`` are of all attempts at one step, and ``earlier_errors`` are by rank."""
    errors, undecided = Counter[int](), set[int]()
    for index in disputed(results):
        ours = [each for each in results if each.micro_batch == index]
        if (truth := _truth(ours)) is None:
            undecided.update(each.rank for each in ours)
        else:
            errors.update(each.rank for each in ours if each.checksum != truth)
    faulty = [r for r in sorted(errors) if errors[r] + earlier_errors[r] >= FAULTY_FROM_ERRORS]
    if len(faulty) == len(earlier_errors) > 1:  # What fails everywhere is no machine's fault.
        return Verdict({}, [], faulty)
    return Verdict(dict(errors), faulty, [] if faulty else sorted(undecided))


def _truth(results: list[Result]) -> int | None:
    """What most workers got. Without a third, the worker that repeats itself is right."""
    ranks = defaultdict[int, list[int]](list)
    for each in results:
        ranks[each.checksum].append(each.rank)
    support = {checksum: (len(set(got)), len(got)) for checksum, got in ranks.items()}
    best, second = sorted(support, key=support.__getitem__, reverse=True)[:2]
    return best if support[best] > support[second] else None
