"""Gradients that a later step adds to. Most loops drop them, and then no commit copies them.

Whether a loop adds to the gradients that a commit finds shows only in the next step. So it is
learned, apart for gradients that the optimizer has used and those that it has not. Until it is
known, unused ones are kept by every commit, and used ones by a commit that is saved.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from outlast.worker.comm import tensors, torch_private

_USED, _UNUSED, _ZEROED, _PENDING = "adds to used", "adds to unused", "zeroes", "has unused"


class Gradients:
    """Those of the parameters that one field trains."""

    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self.parameters = parameters
        self.habits: dict[str, bool] = {}  # Whether the loop adds to each kind.
        self.kept = False  # By the last commit.
        self._kind = _USED
        self._stepped = False
        self._restored = False
        # One gradient stands for all: its parameter, and itself and its version at the commit.
        self._mark: tuple[torch.Tensor, weakref.ref[torch.Tensor], int] | None = None
        self._judged = True
        self._lost = False
        self._hooks: dict[int, Any] = {}

    def is_complete(self) -> bool:
        """Whether the last commit is known to have all that the next step needs."""
        self._judge(before_backward=False)
        return self.kept or not (self._lost or (not self._judged and self.unknown))

    @property
    def unknown(self) -> bool:
        return self._mark is not None and self._kind not in self.habits

    @property
    def changed(self) -> bool:
        """Whether those that the commit kept have been dropped or changed since."""
        gradient = self._mark[0].grad if self._mark else None
        return self.kept and (gradient is None or not self._is_untouched(gradient))

    def on_optimizer_step(self) -> None:
        self._judge(before_backward=False)
        self._stepped = True

    def commit(self, *, saved: bool) -> None:
        self._judge(before_backward=False)
        parameter = next((p for p in self.parameters() if p.grad is not None), None)
        if parameter is None or parameter.grad is None:
            self._mark, self.kept = None, False
        else:
            if self._stepped or not (self._restored or self._is_untouched(parameter.grad)):
                self._kind = _USED if self._stepped else _UNUSED
            self._mark = (
                parameter,
                weakref.ref(parameter.grad),
                torch_private.version(parameter.grad),
            )
            in_doubt = self.unknown and (saved or self._restored or self._kind == _UNUSED)
            self.kept = self.habits.get(self._kind, in_doubt and self._are_dense())
            if id(parameter) not in self._hooks and parameter.requires_grad:
                hook = functools.partial(self._before_backward, weakref.ref(parameter))
                self._hooks[id(parameter)] = parameter.register_hook(hook)
        self._judged = self._mark is None or self.habits.get(self._kind, False)
        self._stepped = self._lost = self._restored = False

    def learned_to_save(self) -> dict[str, bool]:
        """With the kind of the gradients that are there, which a restore cannot see."""
        return self.habits | ({_PENDING: True} if self._mark and self._kind == _UNUSED else {})

    def zeroed(self) -> list[torch.Tensor]:
        """An optimizer passes over a gradient that is None, but not over one that is zero."""
        if self.kept or not self.habits.get(_ZEROED):
            return []
        return [parameter for parameter in self.parameters() if parameter.grad is not None]

    def reset(self, habits: dict[str, bool], zeroed: list[torch.Tensor]) -> None:
        self.habits = habits | {kind: adds for kind, adds in self.habits.items() if adds}
        self._kind = _UNUSED if self.habits.pop(_PENDING, False) else _USED
        self._restored, self.kept = True, False
        self._mark, self._judged, self._lost, self._stepped = None, True, False, False
        for parameter in self.parameters():
            parameter.grad = None
        for parameter in zeroed:
            parameter.grad = torch.zeros_like(parameter)

    def release(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _before_backward(self, parameter: weakref.ref[torch.Tensor], _: torch.Tensor) -> None:
        if self._mark is not None and self._mark[0] is parameter():
            self._judge(before_backward=True)

    def _are_dense(self) -> bool:
        return all(p.grad is None or p.grad.layout == torch.strided for p in self.parameters())

    def _is_untouched(self, gradient: torch.Tensor) -> bool:
        mark = self._mark
        return (
            mark is not None
            and mark[1]() is gradient
            and mark[2] == torch_private.version(gradient)
        )

    def _judge(self, *, before_backward: bool) -> None:
        """Where autograd does not write the gradient, as under FSDP2, it is judged afterwards."""
        if self._judged or self._mark is None:
            return
        gradient = self._mark[0].grad
        untouched = gradient is not None and self._is_untouched(gradient)
        if untouched and not before_backward:
            return
        adds = False
        if gradient is not None and gradient is self._mark[1]():
            # Reading it waits for a GPU, so a loop that is known to zero it is believed.
            doubtful = untouched or not self.habits.get(_ZEROED)
            adds = doubtful and bool(tensors.local(gradient).any())
            self.habits = self.habits | ({} if adds else {_ZEROED: True})
        self.habits = self.habits | {self._kind: adds}
        self._judged, self._lost = True, adds
