"""Tracks gradients that a later step adds to, which a commit must keep.

Most loops drop their gradients, and then no commit copies them. Whether a loop adds to them shows
only in the next step, so it is learned, separately for gradients that the optimizer has used and
those that it has not. Until it is known, every commit keeps unused ones, and a commit that is saved
also keeps used ones.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from outlast.worker.pytorch import tensors, torch_private

_USED, _UNUSED, _ZEROED, _PENDING = "adds to used", "adds to unused", "zeroes", "has unused"


class Gradients:
    """The gradients of the parameters that one field trains."""

    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self.parameters = parameters
        self.habits: dict[str, bool] = {}  # Whether the loop adds to each kind.
        self.kept = False  # The last commit includes them.
        self._kind = _USED
        self._stepped = False
        self._restored = self._restored_as_zeros = False
        # One gradient represents all: its parameter, the gradient, and its version at the commit.
        self._probe: tuple[torch.Tensor, weakref.ref[torch.Tensor], int] | None = None
        self._learned = True
        self._lost = False
        self._hooks: dict[int, Any] = {}

    def is_complete(self) -> bool:
        """Whether the last commit is known to have all that the next step needs."""
        self._learn(before_backward=False)
        return self.kept or not (self._lost or (not self._learned and self.unknown))

    @property
    def accumulates(self) -> bool:
        """Whether the loop is known to add to gradients that no optimizer has used yet."""
        return self.habits.get(_UNUSED, False)

    @property
    def came_back(self) -> bool:
        """Whether any that the parameters have were kept by the commit that was just restored."""
        return self._restored and not self._restored_as_zeros

    @property
    def unknown(self) -> bool:
        return self._probe is not None and self._kind not in self.habits

    @property
    def changed(self) -> bool:
        """Whether those that the commit kept have been dropped or changed since."""
        gradient = self._probe[0].grad if self._probe else None
        return self.kept and (gradient is None or not self._is_untouched(gradient))

    def before_backward(self) -> None:
        """For code that takes the gradients away before autograd can add to them."""
        self._learn(before_backward=True)

    def on_optimizer_step(self) -> None:
        self._learn(before_backward=False)
        self._stepped = True

    def commit(self, *, saved: bool) -> None:
        self._learn(before_backward=False)
        parameter = next((p for p in self.parameters() if p.grad is not None), None)
        if parameter is None or parameter.grad is None:
            self._probe, self.kept = None, False
        else:
            if self._stepped or not (self._restored or self._is_untouched(parameter.grad)):
                self._kind = _USED if self._stepped else _UNUSED
            self._probe = (
                parameter,
                weakref.ref(parameter.grad),
                torch_private.version(parameter.grad),
            )
            in_doubt = self.unknown and (saved or self._restored or self._kind == _UNUSED)
            self.kept = self.habits.get(self._kind, in_doubt and self._are_dense())
            if id(parameter) not in self._hooks and parameter.requires_grad:
                hook = functools.partial(self._before_backward, weakref.ref(parameter))
                self._hooks[id(parameter)] = parameter.register_hook(hook)
        self._learned = self._probe is None or self.habits.get(self._kind, False)
        self._stepped = self._lost = self._restored = False

    def habits_to_save(self) -> dict[str, bool]:
        """Also says whether the current gradients are unused, which a restore cannot see."""
        pending = (self._probe or self._restored) and self._kind == _UNUSED
        return self.habits | ({_PENDING: True} if pending else {})

    def zeroed(self) -> list[torch.Tensor]:
        """The parameters to restore with a zero gradient. Optimizers skip None, but not zero."""
        if self.kept or self.came_back or not self.habits.get(_ZEROED):
            return []
        # A dense zero would make the next sparse gradient dense, which DDP and SparseAdam refuse.
        return [p for p in self.parameters() if p.grad is not None and not p.grad.is_sparse]

    def reset(self, habits: dict[str, bool], zeroed: list[torch.Tensor]) -> None:
        self.habits = habits | {kind: adds for kind, adds in self.habits.items() if adds}
        self._kind = _UNUSED if self.habits.pop(_PENDING, False) else _USED
        self._restored, self._restored_as_zeros, self.kept = True, bool(zeroed), False
        self._probe, self._learned, self._lost, self._stepped = None, True, False, False
        for parameter in self.parameters():
            parameter.grad = None
        for parameter in zeroed:
            parameter.grad = torch.zeros_like(parameter)

    def release(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _before_backward(self, parameter: weakref.ref[torch.Tensor], _: torch.Tensor) -> None:
        if self._probe is not None and self._probe[0] is parameter():
            self._learn(before_backward=True)

    def _are_dense(self) -> bool:
        return all(p.grad is None or p.grad.layout == torch.strided for p in self.parameters())

    def _is_untouched(self, gradient: torch.Tensor) -> bool:
        probe = self._probe
        return (
            probe is not None
            and probe[1]() is gradient
            and probe[2] == torch_private.version(gradient)
        )

    def _learn(self, *, before_backward: bool) -> None:
        """Finds out whether the step since the commit adds to the commit's gradients.

        Under FSDP2 autograd does not write the gradient itself, so there it shows only after the
        backward pass.
        """
        if self._learned or self._probe is None:
            return
        gradient = self._probe[0].grad
        untouched = gradient is not None and self._is_untouched(gradient)
        if untouched and not before_backward:
            return
        adds = False
        if gradient is not None and gradient is self._probe[1]():
            # Reading it waits for a GPU, so that is skipped once the loop is known to zero it.
            doubtful = untouched or not self.habits.get(_ZEROED)
            adds = doubtful and bool(tensors.local(gradient).any())
            self.habits = self.habits | ({} if adds else {_ZEROED: True})
        self.habits = self.habits | {self._kind: adds}
        self._learned, self._lost = True, adds
