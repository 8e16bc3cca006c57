"""Runs the loop over ``step.batches`` of an invariant job. One such loop is a pass.

A pass takes the gradient from the parameters after each micro-batch, and at its end leaves them the
sum over all ranks. It drives the script's loop, so it can also have a micro-batch computed again.
"""

import contextlib
import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from outlast.errors import StateError
from outlast.protocol.messages import InitGroup
from outlast.worker.comm.waits import run_in_thread
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.invariant import arithmetic, plans, refusals, wrappers
from outlast.worker.invariant import parameters as gradients
from outlast.worker.invariant.audits import PROBATION_STEPS, Auditor, Soundness
from outlast.worker.invariant.balance import Balancer
from outlast.worker.invariant.parameters import Gradient, Parameters
from outlast.worker.invariant.plans import Plan, Schedule
from outlast.worker.invariant.reduction import Transport
from outlast.worker.invariant.reports import Report, Reports
from outlast.worker.invariant.sums import GradientSum, Habits
from outlast.worker.pytorch import gpu, torch_private
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.state import seeding
from outlast.worker.state.committed import CommittedState
from outlast.worker.state.state_fields import StateFields
from outlast.worker.telemetry.metrics import Recorded
from outlast.worker.telemetry.step_timer import StepTimer

Loop = Generator[tuple[Any, float], None, dict[str, float]]
# A GAN's two passes each have buffers of their own. Further ones, as of a line search, share.
_LAYOUTS = 2


@dataclass(frozen=True, slots=True)
class Work:
    """One step's micro-batches."""

    plan: Plan
    key: tuple[int, int]  # The seed, and the number of the step in its ``Data``.
    load: Callable[[int], Any]
    weights: Sequence[float]
    load_s: float  # How long this rank has waited for its samples.


class Passes:
    """Serves one generation."""

    def __init__(
        self,
        state_fields: StateFields,
        spec: InitGroup,
        device: torch.device,
        client: ElasticClient,
        committed: CommittedState,
        timer: StepTimer,
        soundness: Soundness,
        on_sent: Callable[[torch.Tensor], None],
    ) -> None:
        self.noted: Recorded | None = None  # What the micro-batch that is running has recorded.
        self.load = 1.0  # This rank's share of the last step, over an even one.
        self._fields, self._spec, self._client = state_fields, spec, client
        self._committed, self._timer = committed, timer
        self._transport = Transport(device, on_sent)
        self._reports = Reports(lambda: client.broken)
        self._auditor = Auditor(client, spec, soundness)
        self._balancer = Balancer(spec.world_size)
        self._arithmetic: arithmetic.Arithmetic | None = None
        self._audit_before, self._has_run = 0, False
        self._parameters = Parameters({}, self._on_gradient)
        self._found_for: object = None
        self._habits = defaultdict[int, Habits](Habits)
        self._sum: GradientSum | None = None
        self._key: tuple[int, int] | None = None  # Of this step's last pass.
        self._pristine: dict[int, Any] = {}  # Micro-batches of this pass, as the script got them.
        self._changes = refusals.ChangeCheck(state_fields, self._parameters)
        self.begin_step()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The training function runs inside this block."""
        with arithmetic.pinned(self._transport.device):
            try:
                for value in self._fields.values.values():
                    wrappers.silence_any(value)
                self._find_parameters()
                yield
            finally:
                self._parameters.release()
                if self._sum is not None:
                    self._sum.close()
                self._habits.clear()  # This frees the buffers before the next generation's restore.
                self._sum = None

    def begin_step(self) -> None:
        self._passes = 0
        self._key, self._draws = None, itertools.count()
        self._unfinished = self._stray = self._productive = False

    def schedule(self, step: int) -> Schedule:
        """``step`` is the number in its ``Data``. A generation's first step is audited."""
        if not self._has_run:
            self._audit_before = step + 1
        if self._audit_before <= step and self._auditor.is_doubtful(self._fields.step):
            self._audit_before = step + PROBATION_STEPS
        return Schedule(self._balancer.costs, self._audit_before)

    def check_arithmetic(self, before: arithmetic.Arithmetic | None) -> arithmetic.Arithmetic:
        """All ranks call it before their first pass, with what it returned for the steps so far."""
        if self._arithmetic is None:
            ours = arithmetic.describe(self._transport.device)
            exchange = Exchange(lambda: self._client.broken)
            arithmetic.check_alike(exchange.gather_values(ours, dict[str, str]))
            if self._transport.nccl and self._transport.size > 1:
                run_in_thread(self._client, self._transport.connect)
            self._arithmetic = ours
        arithmetic.check_unchanged(before, self._arithmetic)
        return self._arithmetic

    def gather_numbers(self, ours: dict[int, float], length: int) -> list[float]:
        """Each rank has other places of the list. Adding zeros to a number rounds nothing."""
        numbers = [ours.get(index, 0.0) for index in range(length)]
        return self._reports.sum(numbers)

    def before_update(self) -> None:
        """Call it before an optimizer's step, and before a commit."""
        if self.noted is not None:
            raise StateError(refusals.STEPPED_INSIDE)
        if self._unfinished:
            raise StateError(refusals.LEFT_EARLY)
        if self._stray and not self._productive:
            raise StateError(refusals.OUTSIDE)
        self._reseed()

    def before_commit(self) -> None:
        self.before_update()
        self._auditor.end_step()

    def on_alias(self, tensor: torch.Tensor) -> None:
        if self._sum is not None and self._sum.overlap is not None:
            self._sum.overlap.on_alias(tensor)

    def run(self, work: Work) -> Loop:
        """Yields (micro-batch, weight). It returns the sums of what they have recorded."""
        if self._unfinished:
            raise StateError(refusals.LEFT_EARLY)
        first, self._unfinished, self._has_run = not self._has_run, True, True
        self._find_parameters()
        for declared in self._fields.declared.values():
            if declared.gradients is not None:
                declared.gradients.before_backward()
        earlier, plan, step = self._parameters.set_aside(), work.plan, self._fields.step
        # Those that exist before the pass are not added up over the ranks, so they must be alike.
        digest = gradients.checksum(earlier) if first else 0
        while True:
            self._changes.begin(earlier, thorough=bool(plan.audited))
            total, reports = yield from self._attempt(work, plan, digest)
            if len({report.earlier for report in reports}) > 1:
                raise StateError(refusals.UNLIKE_GRADIENTS)
            if not (plan.audited and (disputed := self._auditor.hear(reports, step))):
                break
            plan = plans.retrial(plan, disputed)
        self._parameters.give(total, earlier)
        self._pristine.clear()
        if self._passes == 0:
            self._balancer.add([report.seconds for report in reports], plan.micro_batches)
            self.load = _load(plan, self._spec.rank)
        self._key = work.key
        self._reseed()
        self._passes += 1
        self._unfinished, self._productive = False, self._productive or bool(total)
        return _totals(reports)

    def evaluate(self, work: Work) -> Loop:
        """Like ``run``, for a ``Data`` that is no field. It computes each micro-batch just once."""
        noted = []
        with seeding.preserving_rng():
            for index in work.plan.shares[self._spec.rank]:
                key = *work.key, "evaluation", index
                noted.append((yield from self._compute(work.load(index), work.weights[index], key)))
        return _totals(self._reports.gather(Report(_summed(noted))))

    def _attempt(
        self, work: Work, plan: Plan, earlier: int
    ) -> Generator[tuple[Any, float], None, tuple[Gradient, list[Report]]]:
        rank, transport = self._spec.rank, self._transport
        share, extras = plan.shares[rank], plan.extras[rank]
        total = self._sum = GradientSum(
            transport, self._parameters, self._habits[min(self._passes, _LAYOUTS - 1)], plan
        )
        checksums: list[tuple[int, int]] = []
        noted: list[Recorded] = []
        began = time.perf_counter()
        with contextlib.closing(total):
            for index in extras:  # They come first, so that the share's end overlaps the reduction.
                yield from self._train_on(work, index, counts=index in plan.audited)
                gradient = self._parameters.take()
                if index in plan.audited:
                    checksums.append((index, gradients.checksum(gradient)))
                del gradient
            for index in share:
                total.begin(index)
                noted.append((yield from self._train_on(work, index, counts=True)))
                gradient = total.take()
                if index in plan.audited:
                    checksums.append((index, gradients.checksum(gradient)))
                total.add(index, gradient)
                del gradient
            self._changes.end()
            if transport.stream is not None:  # The reduction goes on meanwhile, on its own stream.
                gpu.current_stream(transport.device).synchronize()
            seconds = (time.perf_counter() - began + work.load_s) / (len(share) + len(extras))
            total.post(self._timer.waiting)
            errors, surprises = self._auditor.errors, total.surprises()
            report = Report(
                _summed(noted), seconds, checksums, errors, surprises, total.guessed_wrong, earlier
            )
            report.sound_at = self._auditor.sound_at
            reports = self._reports.gather(report)
            result = total.total(reports)
        self._sum = None
        return result, reports

    def _train_on(
        self, work: Work, index: int, *, counts: bool
    ) -> Generator[tuple[Any, float], None, Recorded]:
        batch = work.load(index)
        if index in self._pristine:
            batch = copy.deepcopy(self._pristine[index])
        elif work.plan.audited:  # It may be computed again, and the script may write to it.
            self._pristine[index] = copy.deepcopy(batch)
        weight = work.weights[index] if counts else 0.0
        key = *work.key, self._passes, index
        return self._compute(batch, weight, key, watched=bool(work.plan.audited))

    def _compute(
        self, batch: Any, weight: float, key: tuple[object, ...], *, watched: bool = True
    ) -> Generator[tuple[Any, float], None, Recorded]:
        """If it is ``watched``, a collective is refused. Looking costs a small model 1%."""
        self._client.check_interruption()
        seeding.seed_step(*key)
        # The reduction's own collectives would count too, if it overlaps this micro-batch.
        counted = watched and (self._sum is None or self._sum.overlap is None)
        entered = torch_private.collectives() if counted else None
        noted = self.noted = {}
        try:
            yield batch, weight
        finally:
            self.noted = None
        if counted and entered != torch_private.collectives():
            raise StateError(refusals.COLLECTIVE)
        return noted

    def _reseed(self) -> None:
        """Makes the ranks draw alike again, whatever each has drawn by itself in this step."""
        if self._key is not None:
            seeding.seed_step(*self._key, "between", next(self._draws))

    def _on_gradient(self, number: int) -> None:
        if self._sum is None:
            self._stray = True
        elif self._sum.overlap is not None:
            self._sum.overlap.on_gradient(number)

    def _find_parameters(self) -> None:
        """Walks the modules again only if a commit has found other tensors in them."""
        fields, flat = self._fields, self._committed.flat
        trained = [len(d.trained(fields.values[name])) for name, d in fields.declared.items()]
        if (key := (flat and flat.cache, trained)) != self._found_for:
            self._found_for, named = key, gradients.named_parameters(fields)
            if list(map(id, named)) != list(map(id, self._parameters.tensors)):
                refusals.check_fields(fields, named)
                self._parameters.release()
                self._parameters = Parameters(named, self._on_gradient)
                self._habits.clear()
                fields.reduced.update(map(id, named))
            self._changes = refusals.ChangeCheck(fields, self._parameters)
        self._parameters.watch()


def _summed(noted: list[Recorded]) -> list[dict[str, float]]:
    return [{name: sum(map(float, values)) for name, values in each.items()} for each in noted]


def _totals(reports: list[Report]) -> dict[str, float]:
    """Adds up in the order of the micro-batches."""
    totals: dict[str, float] = {}
    for recorded in (each for report in reports for each in report.recorded):
        for name, value in recorded.items():
            totals[name] = totals.get(name, 0.0) + value
    return totals


def _load(plan: Plan, rank: int) -> float:
    return max(len(plan.shares[rank]), 1) / max(plan.micro_batches / len(plan.shares), 1)
