"""Tells whose machine spoiled the gradients.

After an all-reduce, every rank has the same bad gradients. So each step notes what its own were
before that. Nothing is read unless the step turns out to be bad.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.worker.pytorch import patches, tensors, torch_private
from outlast.worker.pytorch.norms import Norm

_SAMPLE_ELEMENTS = 1024


class Evidence:
    def __init__(self) -> None:
        self._norm: Norm | None = None  # Of all that DDP was last given.
        self._samples: list[torch.Tensor] = []  # Of what FSDP2 was given.
        self._noted: list[torch.Tensor | float] = []
        self._hooks: list[Any] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            with (
                patches.ddp_init_wrapped(self._wrap_init),
                patches.fsdp_reductions_announced(self._sample),
            ):
                yield
        finally:
            while self._hooks:
                self._hooks.pop().remove()

    def forget(self) -> None:
        self._norm, self._samples, self._noted = None, [], []

    def note(self, number: torch.Tensor | float) -> None:
        """A number that this rank has computed by itself, such as its loss."""
        self._noted.append(number)

    def is_nonfinite(self) -> bool:
        """Where neither DDP nor FSDP2 has shown the gradients, the noted numbers must do."""
        if self._norm is not None:
            return not math.isfinite(self._norm.read())
        values = self._samples or map(torch.as_tensor, self._noted)
        return not all(map(tensors.is_finite, values))

    def explains(self, norm: float, world_size: int) -> bool:
        """Whether this rank's own gradients make up at least half of a mean that has this norm."""
        return self._norm is not None and self._norm.read() >= norm * max(world_size / 2, 1)

    def _wrap_init(self, real: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(real)
        def initialize(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            real(wrapper, *args, **kwargs)
            if not wrapper.gradient_as_bucket_view:  # Views are reduced in place, at any time.
                self._watch(wrapper)

        return initialize

    def _watch(self, wrapper: Any) -> None:
        parameters = torch_private.reduced_parameters(wrapper)

        # DDP reduces copies, and overwrites the gradients in a callback that it queues after this
        # one. So the norm is computed while the last bucket is still on its way.
        def measure() -> None:
            self._norm = Norm(grad for each in parameters if (grad := each.grad) is not None)

        def on_first_gradient(_: torch.Tensor) -> None:
            if wrapper.require_backward_grad_sync:
                torch_private.after_backward(measure)

        if parameters:
            self._hooks.append(parameters[-1].register_post_accumulate_grad_hook(on_first_gradient))

    def _sample(self, gradients: list[torch.Tensor]) -> None:
        """A rank's unsharded gradients are too large for a pass. Most faults spread to all."""
        if gradients:
            self._samples.append(tensors.local(gradients[0]).flatten()[:_SAMPLE_ELEMENTS].clone())
