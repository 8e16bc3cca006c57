"""Keeps a step from changing the training, although the script runs all of it.

The script's own code must run: only it knows how to get to the next batch, and what else is due in
this step, such as an evaluation. So schedulers and counters advance, as they do when a
``GradScaler`` skips a step.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch

from outlast.worker.fields import kinds
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.state.flat_state import GRADIENTS, FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.load_state import assign
from outlast.worker.state.state_fields import StateFields


class HiddenGradients:
    """Optimizers pass over a parameter that has no gradient, and leave its moments alone."""

    def __init__(self) -> None:
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []

    def hide(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def show(self) -> None:
        """They come back as zeros, since a CUDA graph or DDP may go on writing to those tensors."""
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient.detach().zero_() if gradient.grad_fn else gradient.zero_()


def undo(state_fields: StateFields, before: FlatState, *, updated: bool) -> None:
    """Takes back what the step's batch has left in the state since the commit ``before``.

    That is the modules' other tensors, such as BatchNorm's statistics, the gradients, and any field
    that has taken in a NaN, such as a sum of losses.
    """
    live = flatten(state_fields, before.step, before.rank, before)
    saved, now = before.fields, live.fields
    with torch.no_grad():
        for name in before.copied & live.tensors.keys():
            old, new = before.tensors[name], live.tensors[name]
            in_module = saved[before.field_of[name]].kind == "module"
            if in_module and old.shape == new.shape and not tensors.equal(old, new):
                new.copy_(old)
        for declared in state_fields.declared.values():
            for parameter in declared.gradients.parameters() if declared.gradients else ():
                if parameter.grad is not None:
                    parameter.grad.zero_()
    again = {GRADIENTS: saved[GRADIENTS]} if GRADIENTS in saved and not updated else {}
    for name, value in state_fields.values.items():
        if name in saved and saved[name].kind == now[name].kind in ("value", "object"):
            count = _count_nonfinite(kinds.read(name, value, now[name].kind))
            if count and count > _count_nonfinite(before.values({name: saved[name]})[name]):
                again[name] = saved[name]
    assign(state_fields, again, before.values(again), live)


def _count_nonfinite(value: object) -> int:
    """How many of its numbers, arrays and tensors are not finite."""
    return sum(not _is_finite(leaf) for leaf in torch_private.tree_leaves(value))


def _is_finite(leaf: object) -> bool:
    if isinstance(leaf, torch.Tensor):
        return tensors.is_finite(tensors.local(leaf))
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "fc" or bool(np.isfinite(leaf).all())
    return not isinstance(leaf, float) or math.isfinite(leaf)
