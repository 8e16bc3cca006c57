"""Examines the gradients that the state's optimizers are about to apply."""

import contextlib
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from outlast.worker.fields import optimizers
from outlast.worker.guard import spikes
from outlast.worker.guard.options import Guard
from outlast.worker.guard.skipping import HiddenGradients
from outlast.worker.pytorch import norms, patches, tensors, torch_private
from outlast.worker.pytorch.norms import Norm
from outlast.worker.state.state_fields import StateFields

NORMS = "outlast-norms"  # A field of Outlast's own, with each optimizer's window of recent norms.


class BadGradients(NamedTuple):
    cause: Literal["nonfinite", "spike"]
    norm: float
    update: int
    detail: str = ""


class _Measured(NamedTuple):
    name: str | None  # Of the optimizer, if the gradients are complete and can be a spike.
    norm: Norm
    update: int = 0
    clipped: list[Norm] | None = None  # The norms before clipping, if this step clips.
    scale: torch.Tensor | float | None = None  # A GradScaler has left its work to the optimizer.


class GradientCheck:
    """Measuring only queues work on a GPU. ``judge`` reads it, once a step has waited anyway."""

    def __init__(
        self,
        guard: Guard,
        state_fields: StateFields,
        skips: Callable[[int], bool],
        before_skip: Callable[[], None],
        judge_now: Callable[[], None],
    ) -> None:
        """``skips`` gets the number of an update: how often its optimizer has stepped before.

        ``before_skip`` may still read the gradients. ``judge_now`` follows a closure.
        """
        self._updates: Counter[str] = Counter()  # By optimizer, since the commit.
        self._guard, self._fields = guard, state_fields
        self._skips, self._before_skip, self._judge_now = skips, before_skip, judge_now
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._measured: list[_Measured] = []
        self._clipped: list[Norm] | None = None
        self._hidden, self._bypasses = HiddenGradients(), contextlib.ExitStack()
        self._stepping: list[Any] = []  # An optimizer's step may call that of another.

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            before = torch_private.never_compiled(self._before_step)
            after = torch_private.never_compiled(self._after_step)
            stack.enter_context(register_optimizer_step_pre_hook(before))
            stack.enter_context(register_optimizer_step_post_hook(after))
            if self._guard.spike is not None:
                on_clip = torch_private.never_compiled(self._on_clip)
                stack.enter_context(patches.clipping_announced(on_clip))
            stack.enter_context(self._bypasses)
            stack.callback(self._give_up_steps)
            yield

    def _give_up_steps(self) -> None:
        for optimizer in self._stepping:
            torch_private.forget_scale(optimizer)

    def bypass_skipped(self) -> None:
        """Until ``reset``, an update that is to be skipped runs none of the optimizer's code.

        Hiding the gradients is not enough for one that needs them, or takes None for zero. That is
        left for a ``step`` which the script has looked up earlier, or which has already begun.
        """
        self._bypasses.close()
        for optimizer in {each for _, each in self._optimizers()}:
            skips = functools.partial(self._skips_next, optimizer)
            self._bypasses.enter_context(patches.optimizer_bypassed(optimizer, skips))

    def _skips_next(self, optimizer: Any) -> bool:
        return not self._stepping and self._skips(self._updates[self._name_of(optimizer) or ""])

    @property
    def updated(self) -> bool:
        return bool(self._updates)

    @property
    def updates(self) -> int:
        return self._updates.total()

    def reset(self) -> None:
        """A step begins."""
        self._updates.clear()
        self._bypasses.close()
        self._clipped, self._stepping = None, []

    def skip_current(self) -> None:
        """Keeps the optimizer's step that has begun from changing anything."""
        for optimizer in self._stepping[:1]:
            self._hidden.hide(optimizers.parameters(optimizer))

    def measure_accumulated(self) -> None:
        """At a commit with no update: the gradients that the next step adds to."""
        if self._guard.nonfinite == "ignore" or self.updated or self._skips(0) or self.has_scaler:
            return
        for declared in self._fields.declared.values():
            if declared.gradients is not None and declared.gradients.accumulates:
                self._measured.append(_Measured(None, _norm(declared.gradients.parameters())))

    @property
    def has_scaler(self) -> bool:
        values = self._fields.values.values()
        return any(isinstance(each, torch.amp.GradScaler) and each.is_enabled() for each in values)

    def judge(self) -> BadGradients | None:
        measured, self._measured = self._measured, []
        return next(filter(None, map(self._judge, measured)), None)

    def _judge(self, measured: _Measured) -> BadGradients | None:
        norm = measured.norm.read()
        if not math.isfinite(norm):
            left_alone = measured.scale is not None or self._guard.nonfinite == "ignore"
            return None if left_alone else BadGradients("nonfinite", norm, measured.update)
        if self._guard.spike is None or measured.name is None or measured.clipped == []:
            return None
        if measured.clipped:
            norm = max(each.read() for each in measured.clipped)
        elif measured.scale is not None:
            norm /= float(measured.scale)
        windows = self._fields.values.get(NORMS, {})
        window = windows.get(measured.name, b"")
        if detail := spikes.spike(window, norm, self._guard.spike):
            return BadGradients("spike", norm, measured.update, detail)
        if math.isfinite(norm):
            self._fields.values[NORMS] = windows | {measured.name: spikes.extended(window, norm)}
        return None

    def _on_clip(self, total_norm: torch.Tensor) -> None:
        """Clipping hides a spike, so the norm that it has found is judged in place of our own."""
        if norms.is_capturing():
            return
        if tensors.is_sharded(total_norm):
            total_norm = total_norm.full_tensor()  # type: ignore[attr-defined]
        self._clipped = [*(self._clipped or ()), Norm([total_norm])]

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if (name := self._name_of(optimizer)) is None:
            return None
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return None
        self._updates[name] += 1
        if self._skips(self._updates[name] - 1):
            self._before_skip()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._examine(name, optimizer)
            return None
        examined = False

        def examining() -> Any:  # Its later calls try out other weights, as a line search does.
            nonlocal examined
            loss = closure()
            if not examined:
                examined = True
                self._examine(name, optimizer)
                self._judge_now()
            return loss

        if len(args) > 1:
            return (args[0], examining, *args[2:]), kwargs
        return args, kwargs | {"closure": examining}

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if self._stepping and self._stepping[-1] is optimizer:
            self._stepping.pop()
            if not self._stepping:
                self._hidden.show()

    def _examine(self, name: str, optimizer: Any) -> None:
        guard, parameters, clipped = self._guard, optimizers.parameters(optimizer), self._clipped
        if self._skips(update := self._updates[name] - 1):
            self._hidden.hide(parameters)
        elif guard.nonfinite != "ignore" or guard.spike is not None:
            scale = None
            if hasattr(optimizer, "found_inf"):
                scale = 1.0 if optimizer.grad_scale is None else optimizer.grad_scale
            whole = guard.spike is not None and clipped is None
            norm = _norm(parameters, whole=whole)
            self._measured.append(_Measured(name, norm, update, clipped, scale))
        self._clipped = None if clipped is None else []

    def _name_of(self, optimizer: Any) -> str | None:
        """None for an optimizer that the state does not hold, such as an inner loop's."""
        if optimizer not in self._names:
            for name, each in self._optimizers():
                self._names.setdefault(each, name)
        return self._names.get(optimizer)

    def _optimizers(self) -> Iterator[tuple[str, Any]]:
        for name, declared in self._fields.declared.items():
            for index, each in enumerate(declared.optimizers(self._fields.values[name])):
                yield f"{name}.{index}", each


def _norm(parameters: list[torch.Tensor], *, whole: bool = False) -> Norm:
    return Norm((grad for each in parameters if (grad := each.grad) is not None), whole=whole)
