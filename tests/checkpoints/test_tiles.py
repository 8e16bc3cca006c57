"""Whether boxes cover a tensor exactly once."""

import collections
import itertools
import random

import torch

from outlast.checkpoints.tiles import tiling_fault


def test_tiling_agrees_with_counting_every_element():
    rng, verdicts = random.Random(0), collections.Counter()
    for _ in range(2000):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        cuts = [sorted({0, size, rng.randint(0, size)}) for size in shape]
        spans = itertools.product(*map(itertools.pairwise, cuts))
        boxes = [(tuple(a for a, _ in s), tuple(b - a for a, b in s)) for s in spans]
        for at in rng.sample(range(len(boxes)), min(rng.randint(0, 2), len(boxes))):
            size = boxes[at][1]
            boxes[at] = tuple(rng.randint(0, e - n) for e, n in zip(shape, size, strict=True)), size
        counts = torch.zeros(shape)
        for origin, size in boxes:
            counts[tuple(slice(a, a + n) for a, n in zip(origin, size, strict=True))] += 1
        tiles = bool((counts == 1).all())
        assert (tiling_fault(shape, boxes) is None) == tiles, (shape, boxes)
        verdicts[tiles] += 1
    assert min(verdicts.values()) > 100


def test_a_hundred_thousand_columns_are_not_compared_in_pairs():
    boxes = [((0, n), (4, 1)) for n in range(100_000)]
    assert tiling_fault((4, 100_000), boxes) is None
    assert "overlap" in tiling_fault((4, 100_000), [*boxes[1:], boxes[-1]])
