"""Feeds the steps as the run's decisions say: with smaller micro-batches, or without some data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from outlast.worker.data import sampler
from outlast.worker.data.sampler import Position, SamplingPlan, Share
from outlast.worker.guard import memory, unloadable
from outlast.worker.guard.step_guard import Batch, MicroBatch
from outlast.worker.steps import Steps

T = TypeVar("T")
Items = Generator[tuple[Share, T], None, None]
Weighted = tuple[Any, float]
_FIXED_BY = "Data(invariant=True)"


class GuardedFeed:
    """Serves one loop over a ``Data`` that is a field."""

    def __init__(self, training: Steps, data: object, plan: SamplingPlan, *, fixed: bool) -> None:
        """With ``fixed``, the micro-batches must not change."""
        self._training, self._guard, self._plan, self._fixed = training, training.guard, plan, fixed
        self._field = next(name for name, v in training.state_fields.values.items() if v is data)

    def pass_over(self, share: Share) -> bool:
        """Commits an empty step, if the script is not even to see this one."""
        if passed := self._is_unwanted() or not share.total:
            self._training.commit(None, checkpoint=False, rate=..., regroup=False)
        return passed

    def feed(self, start: Callable[[SamplingPlan, Position], Items[T]], at: Position) -> Items[T]:
        """Starts anew when the plan changes, since a loader has read ahead by the old one."""
        while True:
            wanted = self._wanted()
            with contextlib.closing(start(self._adjusted(*wanted), at)) as items, self.loading():
                for item in items:
                    batch = functools.partial(self._samples, at, item[0], wanted[1])
                    self._guard.batch = Batch(self._field, batch, _FIXED_BY * self._fixed)
                    at = item[0].following
                    yield item
                    if self._wanted() != wanted:
                        break
                else:
                    self._guard.batch = None
                    return

    def watched(self, share: Share, batches: Generator[Weighted, None, None]) -> Iterator[Weighted]:
        """Lets the guard know which micro-batch the script is working on."""
        guard, last = self._guard, len(share.counts) - 1
        with contextlib.closing(batches), self.loading():
            for index, batch in enumerate(batches):
                if share.micro_batches and not self._fixed:
                    samples = share.micro_batches[index]
                    guard.micro_batch = MicroBatch(len(samples), samples, index == last)
                else:  # A rank's own stream, or an invariant job, does not say which is which.
                    filler = memory.halved(self._plan.batch_size, guard.policy.splits(guard.step))
                    size = max(share.counts) or filler
                    guard.micro_batch = MicroBatch(size, share.indices, index >= last)
                yield from guard.hand_out(*batch, first=index == 0)
                guard.micro_batch = None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Tells this dataset's errors from those of another, such as an evaluation's."""
        try:
            yield
        except Exception as error:
            if self._plan.length is not None and unloadable.find(error):
                self._guard.load_error = error, self._field
            raise

    def _is_unwanted(self) -> bool:
        """A step that is needed for its gradients is run, and skipped like any other."""
        skip = self._guard.policy.skip(self._guard.step)
        return skip is not None and skip.cause == "operator" and not self._training.in_trial

    def _wanted(self) -> tuple[int, frozenset[int], bool]:
        policy, step = self._guard.policy, self._guard.step
        splits = 0 if self._fixed else policy.splits(step)
        return splits, policy.omitted(step, self._field), self._is_unwanted()

    def _adjusted(self, splits: int, omitted: frozenset[int], unwanted: bool) -> SamplingPlan:
        plan = self._plan
        options = plan.loader_options
        if unwanted:  # Without a loader, no sample is read unasked. A stream has to be read.
            options = options | {"collate_fn": len} if plan.length is None else {}
        return dataclasses.replace(plan, splits=splits, omitted=omitted, loader_options=options)

    def _samples(self, at: Position, share: Share, omitted: frozenset[int]) -> Sequence[int]:
        """Those of all ranks. A stream's samples are known by their places in the epoch."""
        if self._plan.length is None:
            return range(at.offset, at.offset + share.total)
        batch = next(sampler.global_batches(dataclasses.replace(self._plan, omitted=omitted), at))
        return list(map(batch.pick, range(batch.total)))
