"""Measures a rank's own gradients before the all-reduce, to tell later whose were bad."""

import itertools

import torch

from outlast.worker.pytorch.norms import Norm

_CHEAP_ELEMENTS = 2**18
_SENTINELS = 4


class Probe:
    """A GPU measures all of them at next to no cost. On a CPU that takes over 1% of a short step.

    So there a large model's first few vectors stand for the rest, until the run has had a bad step.
    The backward pass reaches them last, and so brings them whatever has gone wrong on its way. They
    miss only a fault in the gradient of a single weight.
    """

    def __init__(self, *, is_thorough: bool) -> None:
        self.is_thorough = is_thorough
        self._is_large: bool | None = None

    def measure(self, gradients: list[torch.Tensor]) -> Norm:
        if self._is_large is None:
            self._is_large = (
                sum(each.numel() for each in gradients if each.is_cpu) > _CHEAP_ELEMENTS
            )
        if self.is_thorough or not self._is_large:
            return Norm(gradients)
        vectors = [*itertools.islice((each for each in gradients if each.ndim == 1), _SENTINELS)]
        return Norm(vectors or gradients[:1])
