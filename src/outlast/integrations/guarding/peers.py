"""Frees the ranks that wait in DDP's all-reduce for one whose pass has failed."""

from collections.abc import Callable
from typing import Any

import torch

from outlast.worker.pytorch import torch_private

_LAYOUT_BROADCASTS = 2  # With these, DDP agrees on its new buckets in its second step.


def count_collectives() -> int:
    """How many this rank has entered, in all groups."""
    return sum(torch_private.collectives().values())


def before_reduction(loss: torch.Tensor, wrappers: list[Any], call: Callable[[], None]) -> None:
    """Makes that call when this rank's own gradients are whole, if DDP leaves them so long.

    DDP copies the mean into the gradients in a callback that is queued after this one.
    """
    if loss.requires_grad and not any(each.gradient_as_bucket_view for each in wrappers):
        loss.register_hook(lambda _: torch_private.after_backward(call))


class Reduction:
    """Counts a step's collectives, to know whether all of them are DDP's own.

    Only those can be made up for. If the peers wait in one of the script's, such as a gather of
    metrics, an all-reduce would be matched with it, and either hang or garble both.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._at_start = self._after_broadcasts = 0  # DDP begins a step by sending the buffers.
        self._before_reduction: int | None = None
        self.reductions: int | None = None  # Of the last step, if it had no other collective.

    def begin(self) -> None:
        self._at_start = count_collectives()
        self._after_broadcasts = self._at_start + torch_private.ddp_broadcasts(self._wrapper)
        self._before_reduction = None
        self._was_laid_out = torch_private.has_rebuilt_buckets(self._wrapper)

    def before_reducing(self) -> None:
        if self._before_reduction is None:
            self._before_reduction = count_collectives()

    def end(self) -> None:
        if torch_private.has_rebuilt_buckets(self._wrapper) and not self._was_laid_out:
            self._after_broadcasts += _LAYOUT_BROADCASTS
        is_plain = self._before_reduction == self._after_broadcasts
        self.reductions = count_collectives() - self._after_broadcasts if is_plain else None

    def make_up(self) -> bool:
        """Takes part with zeros in the rest of this step's collectives, if it knows them."""
        count = count_collectives()
        is_known = count in (self._at_start, self._after_broadcasts)
        is_known |= self._before_reduction == self._after_broadcasts
        if self.reductions is None or not is_known:
            return False
        return torch_private.finish_reduction(
            self._wrapper, count - self._after_broadcasts, self.reductions
        )
