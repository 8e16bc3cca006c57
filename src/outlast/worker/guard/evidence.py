"""Tells whose machine spoiled the gradients.

After an all-reduce, every rank has the same bad gradients. So each step notes what its own were
before that. Nothing is read unless the step turns out to be bad.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outlast.worker.pytorch import norms, patches, tensors, torch_private
from outlast.worker.pytorch.norms import Norm

_SAMPLE_BYTES = 4096  # Of each gradient. A fault seldom spoils only a part of one.


class Evidence:
    def __init__(self, *, thorough: bool) -> None:
        """Unless ``thorough``, a CPU only takes samples, since a pass would slow its step."""
        self._thorough = thorough
        self._hooks: list[Any] = []
        self.forget()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            with (
                patches.ddp_init_wrapped(self._wrap_init),
                patches.fsdp_reductions_announced(self._on_unsharded),
            ):
                yield
        finally:
            while self._hooks:
                self._hooks.pop().remove()

    def forget(self) -> None:
        self._norm: Norm | None = None  # Of all that DDP was last given.
        self._starts: list[tuple[bytes, torch.dtype]] = []  # Or else samples of it.
        self._unsharded: list[torch.Tensor] = []  # Samples of what FSDP2 was given.
        self._noted: list[torch.Tensor | float] = []

    def note(self, number: torch.Tensor | float) -> None:
        """A number that this rank has computed by itself, such as its loss."""
        self._noted.append(number)

    def is_nonfinite(self) -> bool:
        """Where neither DDP nor FSDP2 has shown the gradients, the noted numbers must do."""
        if self._norm is not None:
            return not math.isfinite(self._norm.read())
        starts = [torch.frombuffer(bytearray(data), dtype=t) for data, t in self._starts if data]
        values = starts or self._unsharded or map(torch.as_tensor, self._noted)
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

        def on_first_gradient(_: torch.Tensor) -> None:
            if wrapper.require_backward_grad_sync and not norms.is_capturing():
                torch_private.after_backward(functools.partial(self._measure, parameters))

        if parameters:
            self._hooks.append(parameters[-1].register_post_accumulate_grad_hook(on_first_gradient))

    def _measure(self, parameters: list[torch.Tensor]) -> None:
        """DDP reduces copies, and overwrites the gradients in a callback that runs after this one.

        So they are read while the last bucket is still on its way.
        """
        gradients = [grad for each in parameters if (grad := each.grad) is not None]
        if self._thorough or not all(map(_is_in_host_memory, gradients)):
            self._norm = Norm(gradients)
        else:  # Slicing each tensor would take five times as long.
            self._starts = [
                (ctypes.string_at(each.data_ptr(), min(each.nbytes, _SAMPLE_BYTES)), each.dtype)
                for each in gradients
            ]

    def _on_unsharded(self, gradients: list[torch.Tensor]) -> None:
        """These are too large for a pass, on any device."""
        for gradient in map(tensors.local, () if norms.is_capturing() else gradients[:1]):
            self._unsharded.append(gradient.flatten()[: _SAMPLE_BYTES // gradient.itemsize].clone())


def _is_in_host_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
