"""The micro-batches of ``Data(invariant=True)``, which are the same on any number of workers.

Micro-batch *i* is the *i*-th run of ``micro_batch_size`` samples in the global batch.
"""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from outlast.errors import StateError, UsageError
from outlast.worker import steps
from outlast.worker.data import sampler
from outlast.worker.data.sampler import GlobalBatch, Position, SamplingPlan, Share
from outlast.worker.invariant import wrappers
from outlast.worker.invariant.passes import Passes, Work
from outlast.worker.invariant.plans import Plan, Schedule

SPLIT = (
    "the dataset is a stream that is split by rank, so its batches depend on the number of workers."
    " Data(invariant=True) needs the whole stream on all ranks"
)
# This rank's samples with the counts of all micro-batches, and a function that loads any of those.
_Loaded = tuple[Share, Plan, Callable[[int], Any]]


def check_options(micro_batch_size: int | None, mesh: Any, split: bool | None) -> None:
    if micro_batch_size is None:
        raise UsageError(
            "invariant=True needs micro_batch_size: the micro-batches are what stays the same on"
            " any number of workers"
        )
    if mesh is not None:
        raise UsageError("invariant=True takes no mesh: it needs the whole model on every worker")
    if split:
        raise UsageError(SPLIT)


class Portion:
    """A rank's part of one step."""

    def __init__(self, loaded: _Loaded, seed: int, load_s: float, *, trains: bool) -> None:
        self.totals: dict[str, float] = {}
        self._share, self._plan, self._load = loaded
        self._seed, self._load_s, self._trains = seed, load_s, trains

    def batches(
        self, model: torch.nn.Module | None, count: Callable[[Any], Any] | None
    ) -> Iterator[tuple[Any, float]]:
        if (running := steps.running()) is None or (passes := running.passes) is None:
            raise StateError(
                "Data(invariant=True) works only inside an @elastic function whose State has such a"
                " Data as a field"
            )
        wrappers.silence_any(model)
        began = time.perf_counter()
        ours = {index: self._load(index) for index in self._plan.shares[running.spec.rank]}
        load_s = self._load_s + time.perf_counter() - began
        amounts: list[float] = list(self._share.counts)
        if count is not None:
            counted = {index: float(count(batch)) for index, batch in ours.items()}
            amounts = passes.gather_numbers(counted, len(amounts))
        total = sum(amounts)
        weights = [amount / total if total else 0.0 for amount in amounts]
        key = self._seed, self._share.following.steps - 1
        loop = passes.run if self._trains else passes.evaluate
        totals = yield from loop(Work(self._plan, key, self._load, weights, load_s))
        for name, value in totals.items():
            self.totals[name] = self.totals.get(name, 0.0) + value
            running.record(name, value)


def feed(
    sampling: SamplingPlan, start: Position, rank: int, size: int, passes: Passes | None
) -> Generator[tuple[Share, Portion], None, None]:
    """``passes`` is None if these are no training steps."""
    schedule = passes.schedule if passes else lambda _step: Schedule((1.0,) * size)
    began = time.perf_counter()
    for loaded in (_stream if sampling.length is None else _rescheduled)(
        sampling, start, rank, schedule
    ):
        load_s = time.perf_counter() - began
        yield loaded[0], Portion(loaded, sampling.seed, load_s, trains=passes is not None)
        began = time.perf_counter()


def _rescheduled(
    sampling: SamplingPlan, position: Position, rank: int, schedule: Callable[[int], Schedule]
) -> Iterator[_Loaded]:
    """Starts the loader anew when the schedule changes, since it has read ahead by the old one."""
    while True:
        current = schedule(position.steps)
        for loaded in _indexed(sampling, position, rank, current):
            yield loaded
            position = loaded[0].following
            if schedule(position.steps) != current:
                break
        else:
            return


def _stream(
    sampling: SamplingPlan, start: Position, rank: int, schedule: Callable[[int], Schedule]
) -> Iterator[_Loaded]:
    """Each rank reads all of a stream in any case, so it loads what a lone worker would."""
    for whole, fetch in sampler.feed(sampling, start, 0, 1):
        plan = _plan(sampling, schedule(whole.following.steps - 1), whole.total, whole.following)
        ours = [sample for index in plan.shares[rank] for sample in whole.micro_batches[index]]
        yield dataclasses.replace(whole, indices=ours), plan, fetch().__getitem__


def _indexed(
    sampling: SamplingPlan, start: Position, rank: int, schedule: Schedule
) -> Iterator[_Loaded]:
    samples, options = sampler.Samples(sampling), sampling.loader_options

    def planned() -> Iterator[tuple[GlobalBatch, Plan, dict[int, list[int]]]]:
        for batch in sampler.global_batches(sampling, start):
            plan = _plan(sampling, schedule, batch.total, batch.following)
            yield batch, plan, {i: _samples_of(sampling, batch, i) for i in plan.needed_by(rank)}

    def read(epoch: int, wanted: list[list[int]]) -> list[Any]:
        if uses_loader:  # A file that was opened here would be shared by all later loaders.
            return list(sampler.loader(samples, [(epoch, each) for each in wanted], options))
        return samples.read(epoch, wanted)

    def load(batch: GlobalBatch, wanted: dict[int, list[int]], held: dict[int, Any], i: int) -> Any:
        if not held:
            held.update(zip(wanted, read(batch.epoch, list(wanted.values())), strict=True))
        if i not in held:
            (held[i],) = read(batch.epoch, [_samples_of(sampling, batch, i)])
        return held[i]

    steps, loaded = planned(), None
    if uses_loader := bool(options.get("num_workers") or options.get("pin_memory")):
        steps, ahead = itertools.tee(steps)
        requests = ((b.epoch, each) for b, _, wanted in ahead for each in wanted.values())
        loaded = sampler.loader(samples, requests, options)
    for batch, plan, wanted in steps:
        held = {} if loaded is None else {index: next(loaded) for index in wanted}
        ours = [wanted[index] for index in plan.shares[rank]]
        counts = [len(_positions(sampling, batch.total, i)) for i in range(plan.micro_batches)]
        indices = list(itertools.chain(*ours))
        share = Share(batch.epoch, indices, ours, counts, batch.total, batch.following)
        yield share, plan, functools.partial(load, batch, wanted, held)


def _plan(sampling: SamplingPlan, schedule: Schedule, total: int, following: Position) -> Plan:
    assert sampling.micro_batch_size is not None
    micro_batches = math.ceil(total / sampling.micro_batch_size) or 1  # All may be left out.
    return schedule.plan(following.steps - 1, micro_batches, last=sampling.is_over(following))


def _positions(sampling: SamplingPlan, total: int, index: int) -> range:
    assert sampling.micro_batch_size is not None
    return range(total)[index * sampling.micro_batch_size : (index + 1) * sampling.micro_batch_size]


def _samples_of(sampling: SamplingPlan, batch: GlobalBatch, index: int) -> list[int]:
    return list(map(batch.pick, _positions(sampling, batch.total, index)))
