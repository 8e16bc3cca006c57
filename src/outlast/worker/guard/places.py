"""Tells whether a step that is made again has got another batch than before.

A loop without ``Data`` may begin its epoch anew whenever the function is called. A redo then proves
nothing, and the loop would come back to the bad batch for ever.
"""

import contextlib
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash

from outlast.worker.pytorch import patches, tensors, torch_private

_LAPS = 10


class Places:
    """It lasts for all of a worker's generations, and reads a batch only in a bad step."""

    def __init__(self) -> None:
        self._batch: Any = None  # The last that a ``DataLoader`` has handed out in this step.
        self._thread = threading.get_ident()
        self._step, self._given_up = 0, b""
        self._seen: set[bytes] = set()  # While that step is made again.

    def following(self) -> contextlib.AbstractContextManager[None]:
        return patches.batches_announced(self._on_batch)

    def mark(self, step: int) -> None:
        """This step is about to be given up."""
        self._step, self._given_up, self._seen = step, _digest(self._batch), set()
        self._batch = None

    def look(self, step: int) -> None:
        """Call it wherever a step can be given up."""
        if step == self._step and self._given_up and (digest := _digest(self._batch)):
            self._seen.add(digest)

    def end_step(self, step: int) -> bool:
        """Returns whether this step had been given up with another batch."""
        self.look(step)
        self._batch = None
        return step == self._step and bool(self._seen) and self._given_up not in self._seen

    def _on_batch(self, batch: Any) -> None:
        if threading.get_ident() == self._thread:  # Another may be any number of batches ahead.
            self._batch = batch


def goes_in_circles(steps: Sequence[int]) -> bool:
    """For a loop without a loader. Machines do not err at even intervals, as these steps have."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(steps[-_LAPS:])]
    return len(steps) >= _LAPS and len(set(gaps)) == 1


def _digest(batch: Any) -> bytes:
    """Of its tensors. It is empty if there is none to be found."""
    leaves = torch_private.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return b"".join(
        xxhash.xxh3_64_digest(tensors.as_memory(each.detach().cpu()))
        for each in leaves
        if type(each) is torch.Tensor and each.layout == torch.strided and not each.is_nested
    )
