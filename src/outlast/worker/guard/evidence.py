"""Tells whose machine spoiled the gradients.

After an all-reduce, every rank has the same bad gradients. So each step notes what its own were
before that. Nothing is read unless the step turns out to be bad.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from outlast.worker.pytorch import norms, patches, tensors, torch_private
from outlast.worker.pytorch.norms import Norm

_SAMPLE_BYTES = 4096  # Of each gradient. A fault seldom spoils only a part of one.


_Reading = Norm | list[tuple[bytes, torch.dtype]]  # Of all the gradients, or samples of them.


@dataclass(slots=True)
class _Reduction:
    """What DDP was given on this rank, and what it made of all the ranks' gradients."""

    given: _Reading
    result: _Reading | None = None


class Evidence:
    def __init__(self, updates: Callable[[], int], *, thorough: bool) -> None:
        """``updates`` counts the optimizers' steps since the commit.

        Unless ``thorough``, a CPU only takes samples, since a pass would slow its step.
        """
        self._updates, self._thorough = updates, thorough
        self._reductions: list[_Reduction] = []
        self._reduces_again = True  # Before one update. If not, the results need no reading.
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
        if self._reductions:
            self._reduces_again = len(self._reductions) > 1
        self._reductions, self._at_update = [], self._updates()
        self._queued: set[int] = set()  # The wrappers that are to be read after this pass.
        self._unsharded: list[torch.Tensor] = []  # Samples of what FSDP2 was given.
        self._noted: list[torch.Tensor | float] = []

    def note(self, number: torch.Tensor | float) -> None:
        """A number that this rank has computed by itself, such as its loss."""
        self._noted.append(number)

    def is_nonfinite(self) -> bool:
        """Where neither DDP nor FSDP2 has shown the gradients, the noted numbers must do."""
        for reduction in self._reductions:
            if not _is_finite(reduction.given):
                return True
            if reduction.result is None or not _is_finite(reduction.result):
                break  # The next pass has added to what a peer may have spoiled.
        if self._reductions:
            return False
        values = self._unsharded or map(torch.as_tensor, self._noted)
        return not all(map(tensors.is_finite, values))

    def explains(self, norm: float, world_size: int) -> bool:
        """Whether this rank's own gradients make up at least half of a mean that has this norm.

        Having about the mean itself is no sign: that may come from an earlier all-reduce.
        """
        given = (each.given for each in self._reductions if isinstance(each.given, Norm))
        return any(each.read() >= norm * max(world_size / 2, 1.5) for each in given)

    def _wrap_init(self, real: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(real)
        def initialize(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            real(wrapper, *args, **kwargs)
            if not wrapper.gradient_as_bucket_view:  # Views are reduced in place, at any time.
                self._watch(wrapper)

        return initialize

    def _watch(self, wrapper: Any) -> None:
        parameters = torch_private.reduced_parameters(wrapper)

        def on_gradient(_: torch.Tensor) -> None:
            reduces = id(parameters) not in self._queued and wrapper.require_backward_grad_sync
            if reduces and not norms.is_capturing():
                self._forget_applied()
                self._queued.add(id(parameters))
                torch_private.after_backward(functools.partial(self._measure, parameters))

        leaves_some_out = wrapper.find_unused_parameters or wrapper.static_graph
        for parameter in parameters if leaves_some_out else parameters[-1:]:
            self._hooks.append(parameter.register_post_accumulate_grad_hook(on_gradient))

    def _forget_applied(self) -> None:
        """A loop may update many times between two commits."""
        if self._at_update != self._updates():
            self.forget()

    def _measure(self, parameters: list[torch.Tensor]) -> None:
        """DDP reduces copies, and overwrites the gradients in a callback that runs after this one.

        So they are read while the last bucket is still on its way.
        """
        self._queued.discard(id(parameters))
        self._reductions.append(reduction := _Reduction(self._read(parameters)))

        def read_result() -> None:
            reduction.result = self._read(parameters)

        if self._reduces_again:
            torch_private.after_backward(read_result)

    def _read(self, parameters: list[torch.Tensor]) -> _Reading:
        gradients = [grad for each in parameters if (grad := each.grad) is not None]
        if self._thorough or not all(map(_is_in_host_memory, gradients)):
            return Norm(gradients)
        return [  # Slicing each tensor would take five times as long.
            (ctypes.string_at(each.data_ptr(), min(each.nbytes, _SAMPLE_BYTES)), each.dtype)
            for each in gradients
        ]

    def _on_unsharded(self, gradients: list[torch.Tensor]) -> None:
        """These are too large for a pass, on any device."""
        self._forget_applied()
        for gradient in map(tensors.local, () if norms.is_capturing() else gradients[:1]):
            self._unsharded.append(gradient.flatten()[: _SAMPLE_BYTES // gradient.itemsize].clone())


def _is_finite(reading: _Reading) -> bool:
    if isinstance(reading, Norm):
        return math.isfinite(reading.read())
    samples = (torch.frombuffer(bytearray(data), dtype=dtype) for data, dtype in reading if data)
    return all(map(tensors.is_finite, samples))


def _is_in_host_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
