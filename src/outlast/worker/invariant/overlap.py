"""Starts the reduction during a rank's last backward pass, on the guess that it is the last.

The script may yet run another backward pass in that micro-batch, or edit a gradient. Then the guess
was wrong, and all ranks reduce once more.
"""

import torch

from outlast.worker.invariant.layout import Layout
from outlast.worker.invariant.parameters import Gradient, Parameters
from outlast.worker.invariant.reduction import Reduction
from outlast.worker.pytorch import torch_private


class Overlap:
    def __init__(
        self,
        reduction: Reduction,
        layout: Layout,
        parameters: Parameters,
        expected: list[int],
        early: Gradient,
    ) -> None:
        """``early`` is the term that it fills. ``expected`` is like ``Parameters.arrivals``."""
        self._reduction, self._chunks, self._parameters = reduction, layout.chunks, parameters
        self._expected, self._early = expected, early
        self._seen: dict[int, tuple[torch.Tensor, int]] = {}
        self._aliased: set[int] = set()
        self._ready = 0
        self._device = parameters.tensors[0].device
        self._stream = self._current_stream()

    def on_gradient(self, number: int) -> None:
        """It runs inside the backward pass."""
        parameters, early = self._parameters, self._early
        gradient = parameters.tensors[number].grad
        if gradient is None or parameters.arrivals[number] != max(self._expected[number], 1):
            return
        early[number] = parameters.flat(number, gradient)
        self._seen[number] = gradient, torch_private.version(gradient)
        if self._current_stream() != self._stream:
            self._reduction.follow_stream()
        # The last chunk has no backward pass left to hide behind.
        ready, last = self._ready, len(self._chunks) - 1
        while ready < last and all(p.number in early for p in reversed(self._chunks[ready].pieces)):
            ready += 1
        if ready > self._ready:
            self._ready = ready
            self._reduction.release(ready)

    def on_alias(self, tensor: torch.Tensor) -> None:
        """A write through ``.data`` leaves no other trace."""
        self._aliased.add(id(tensor))

    def guessed_wrong(self) -> bool:
        """Call it when the micro-batch has ended, before its gradient is taken."""
        sent = {piece.number for chunk in self._chunks[: self._ready] for piece in chunk.pieces}
        return any(
            self._parameters.tensors[number].grad is not gradient
            or torch_private.version(gradient) != version
            or id(gradient) in self._aliased
            for number, (gradient, version) in self._seen.items()
            if number in sent
        )

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
