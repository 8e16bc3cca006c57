"""Turns the gradients of one rank's micro-batches into the sum over all ranks."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from outlast.worker.invariant import parameters as gradients
from outlast.worker.invariant import refusals, tree
from outlast.worker.invariant.layout import Layout
from outlast.worker.invariant.overlap import Overlap
from outlast.worker.invariant.parameters import Gradient, Parameters
from outlast.worker.invariant.plans import Plan
from outlast.worker.invariant.reduction import Reduction, Transport
from outlast.worker.invariant.reports import Report

_WRONG_GUESSES = 2  # After this many, the reduction waits for the micro-batch to end.


@dataclass(slots=True)
class Habits:
    """What a pass has done in earlier steps. It serves speed alone."""

    layout: Layout | None = None  # Of the parameters that have ever had a gradient, on any rank.
    arrivals: list[int] = field(default_factory=list)  # The most in one micro-batch, on this rank.
    wrong_guesses: int = 0


class GradientSum:
    """Serves one attempt at a pass.

    Call ``begin``, ``take`` and ``add`` for each micro-batch of the rank's share. Then call
    ``post``, and ``total`` with the ranks' reports.
    """

    def __init__(
        self, transport: Transport, parameters: Parameters, habits: Habits, plan: Plan
    ) -> None:
        self.overlap: Overlap | None = None
        self.guessed_wrong = False
        self._transport, self._parameters = transport, parameters
        self._habits, self._plan = habits, plan
        self._share = plan.shares[transport.rank]
        self._fold = tree.Fold(plan.micro_batches, gradients.add)
        self._terms: list[list[Gradient]] = []
        self._early: Gradient = {}
        self._last: Gradient = {}
        self._used: set[int] = set()
        self._reduction: Reduction | None = None

    def begin(self, index: int) -> None:
        habits = self._habits
        if index != self._share[-1] or self._transport.size == 1:
            return
        self._terms = self._fold.terms_with(range(index, index + 1), self._early)
        if habits.layout and habits.layout.chunks[1:] and habits.wrong_guesses < _WRONG_GUESSES:
            self._reduction = self._reduce(habits.layout)
            self.overlap = Overlap(
                self._reduction, habits.layout, self._parameters, habits.arrivals, self._early
            )

    def take(self) -> Gradient:
        """The gradient of the micro-batch that has just ended."""
        habits, arrivals = self._habits, self._parameters.arrivals
        if self.overlap is not None:
            self.guessed_wrong, self.overlap = self.overlap.guessed_wrong(), None
        if arrivals != habits.arrivals:
            habits.arrivals = list(map(max, arrivals, habits.arrivals or arrivals))
        gradient = self._parameters.take()
        self._used.update(gradient)
        return gradient

    def add(self, index: int, gradient: Gradient) -> None:
        if self._terms:
            self._last = gradient
        else:
            self._fold.push(range(index, index + 1), gradient)

    def surprises(self) -> list[int]:
        layout = self._habits.layout
        known = layout.numbers if layout else frozenset()
        return sorted(self._used ^ known) if self._share and self._transport.size > 1 else []

    def post(self, waiting: Callable[[Callable[[], None]], Callable[[], Any]]) -> None:
        """``waiting`` wraps a call that waits for other ranks."""
        if self._reduction is not None:
            waiting(self._reduction.catch_up)()
        self._early.clear()
        self._early.update(self._last)
        if self._reduction is None and self._habits.layout is not None:
            self._reduction = self._reduce(self._habits.layout)
        if self._reduction is not None:
            self._reduction.post_all()

    def total(self, reports: Sequence[Report]) -> Gradient:
        """A parameter that no micro-batch has used has no gradient, as on one worker."""
        transport, habits = self._transport, self._habits
        if transport.size == 1:
            return self._fold.sums[0]
        if self._reduction is not None:
            self._reduction.wait()
            self._reduction = None
        layout = habits.layout
        known = layout.numbers if layout else frozenset()
        shares = zip(reports, self._plan.shares, strict=True)
        surprises = {tuple(report.surprises) for report, share in shares if share}
        used = functools.reduce(operator.or_, (known.symmetric_difference(s) for s in surprises))
        again = any(report.guessed_wrong for report in reports)
        habits.wrong_guesses += again
        if layout is None or not used <= known:
            refusals.check_device(self._parameters, used - known, transport.device)
            forms, again = self._parameters.forms, True
            layout = habits.layout = Layout(
                used | known, forms, transport.size, transport.chunk_bytes
            )
        if again:
            reduction = self._reduce(layout)
            reduction.post_all()
            reduction.wait()
        return layout.read(used)

    def close(self) -> None:
        if self._reduction is not None:
            self._reduction.close()

    def _reduce(self, layout: Layout) -> Reduction:
        return Reduction(self._transport, layout, self._plan, self._terms)
