"""Lets each rank ask any others, without telling all of them and without connecting to them.

A question travels in hops of 1, 2, 4... ranks, so a rank talks to only twice the logarithm of their
number. Equal questions that meet on the way go on as one. The answers take the same way back.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from outlast.worker.snapshot.peer_transfer import Exchange

Q = TypeVar("Q")
A = TypeVar("A")
_Addressed = tuple[int, bytes]
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode


def ask(
    exchange: Exchange,
    questions: Sequence[tuple[int, Q]],
    answer: Callable[[list[tuple[Q, list[int]]]], Sequence[A]],
    kinds: tuple[Any, Any],
) -> list[A]:
    """All ranks call it, even with no question. Each question comes after the rank that it is for.

    ``answer`` is called once, with the questions for this rank and the ranks that ask each.
    ``kinds`` are the types of a question and of an answer.
    """
    rank, size = exchange.rank, exchange.world_size
    ours = [(to, _encode(question)) for to, question in questions]
    askers = {each: [rank] for each in ours}
    hops: list[tuple[int, list[_Addressed], list[_Addressed]]] = []
    for distance in (2**bit for bit in range((size - 1).bit_length())):
        sent = [each for each in askers if (each[0] - rank) % size & distance]
        data = exchange.shift(_encode([(each, askers.pop(each)) for each in sent]), distance)
        received = _decode(data, type=list[tuple[_Addressed, list[int]]])
        for each, ranks in received:
            askers.setdefault(each, []).extend(ranks)
        hops.append((distance, sent, [each for each, _ in received]))
    asked = [(_decode(each[1], type=kinds[0]), ranks) for each, ranks in askers.items()]
    answers = dict(zip(askers, map(_encode, answer(asked)), strict=True))
    for distance, sent, passed_on in reversed(hops):
        data = exchange.shift(_encode([answers[each] for each in passed_on]), -distance)
        answers.update(zip(sent, _decode(data, type=list[bytes]), strict=True))
    return [_decode(answers[each], type=kinds[1]) for each in ours]
