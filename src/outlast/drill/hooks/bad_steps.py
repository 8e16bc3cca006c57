"""Spoils one backward pass of a drilled job: it gives NaN, or it runs out of memory."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from outlast.drill.hooks import tracing
from outlast.drill.hooks.tracing import TracePlan
from outlast.worker.pytorch import patches

_tracer = tracing.tracer()


class _Striker:
    def __init__(self, plan: TracePlan) -> None:
        self.place = 0, 0  # The step that is being made, and the rank.
        self._plan = plan
        patches.wrap_backward(self._wrap)

    def _wrap(self, real: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(real)
        def backward(outputs: Any, *args: Any, **kwargs: Any) -> None:
            self._mark(tracing.GUARDED)
            if self._is_due() and self._mark(tracing.STRUCK):
                if self._plan.strike == "memory":
                    raise torch.OutOfMemoryError("out of memory, as the drill has planned")
                several = not isinstance(outputs, torch.Tensor)
                outputs = [each * math.nan for each in outputs] if several else outputs * math.nan
            real(outputs, *args, **kwargs)

        return backward

    def _is_due(self) -> bool:
        (step, rank), gate = self.place, self._plan.gate
        return bool(self._plan.strike and gate and step > gate[0] and rank == gate[1])

    def _mark(self, name: str) -> bool:
        """Returns whether no process of this trial has made that mark before."""
        try:
            os.close(os.open(f"{self._plan.folder}/{name}", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return False
        return True


def arm(step: int, rank: int) -> None:
    """A job that has a guard calls it as each step begins. ``step`` counts from 1."""
    if _tracer is not None:
        _striker(_tracer.plan).place = step, rank


_striker = functools.cache(_Striker)
