"""Whether boxes cover a tensor exactly once, in time that is linear in their number."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence

Box = tuple[tuple[int, ...], tuple[int, ...]]  # Its origin and its shape.
_PRIME = 2**127 - 1
_random = random.Random()  # Our own: the caller's seeded stream is left alone.


def tiling_fault(shape: tuple[int, ...], boxes: Sequence[Box]) -> str | None:
    for origin, size in boxes:
        if not len(origin) == len(size) == len(shape):
            return "a chunk has the wrong number of dimensions"
        if 0 not in size and any(
            a + n > end for a, n, end in zip(origin, size, shape, strict=True)
        ):
            return f"the chunk at {list(origin)} reaches outside the shape {list(shape)}"
    covered, whole = sum(math.prod(size) for _, size in boxes), math.prod(shape)
    if covered != whole:
        return f"its chunks hold {covered} elements, and its shape {list(shape)} has {whole}"
    if len(boxes) > 1 and not _same_measure(shape, boxes):
        return "its chunks overlap, and leave a gap"
    return None


def _same_measure(shape: tuple[int, ...], boxes: Sequence[Box]) -> bool:
    """Compares the volumes again, with every axis stretched at random between its cuts.

    A tiling keeps the equality under any stretching. Anything else makes the difference a nonzero
    polynomial in the cuts, which a random point misses but for a chance below 2**-120.
    """
    axes: list[dict[int, int]] = [defaultdict(lambda: _random.getrandbits(127)) for _ in shape]

    def volume(origin: tuple[int, ...], size: tuple[int, ...]) -> int:
        product = 1
        for cuts, start, length in zip(axes, origin, size, strict=True):
            product = product * (cuts[start + length] - cuts[start]) % _PRIME
        return product

    return sum(volume(*box) for box in boxes) % _PRIME == volume((0,) * len(shape), shape)
