"""Streams that the script has already split by rank: each rank trains on all of its own."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from outlast.errors import UsageError
from outlast.worker.data import sampler
from outlast.worker.data.sampler import Feed, Position, SamplingPlan, Share
from outlast.worker.state import seeding

Gather = Callable[[list[int]], list[list[int]]]  # From each data-parallel rank.


@dataclass
class _RankBatch:
    """What one rank has for one step."""

    counts: list[int]  # Of real samples in each micro-batch.
    coming: int  # The samples that it has for the next step.
    stream: Any  # The dataset's state at that step, or for the next epoch if none are coming.


def feed(
    plan: SamplingPlan, position: Position, first: Any, rank: int, size: int, gather: Gather
) -> Feed:
    """``first`` is the dataset's state at the start of training.

    The streams may differ in length. An epoch lasts as long as the longest, and a rank whose own
    has ended gets fillers. So in each step the ranks tell each other how many samples they have.
    """
    if plan.batch_size < size:
        raise UsageError(
            f"a stream that is split among {size} ranks needs a global_batch_size of at least that"
        )
    while not plan.is_over(position):
        epoch = position.epoch
        for box, batches in sampler.stream_loader(
            _RankStream(plan, position, first, rank, size), plan
        ):
            taken, offset = box.item, position.offset
            total, coming = map(sum, zip(*gather([sum(taken.counts), taken.coming]), strict=True))
            if not plan.is_step(total):
                raise UsageError(f"the dataset yields {total} samples in epoch {epoch}: no step")
            if plan.is_step(coming):
                # A stream without a state dict is resumed by skipping, which finds its end again,
                # so it need not be marked as spent.
                exhausted = not taken.coming and first is not None
                position = Position(
                    epoch, offset + plan.batch_size, position.steps + 1, taken.stream, exhausted
                )
            else:  # With drop_last, this rank's stream may not have reached its end.
                position = Position(
                    epoch + 1, 0, position.steps + 1, first if taken.coming else taken.stream
                )
            indices = list(range(offset + rank, offset + plan.batch_size, size))[
                : sum(taken.counts)
            ]
            yield (
                Share(epoch, indices, [], taken.counts, total, position),
                functools.partial(list, batches),
            )
            if position.epoch > epoch or plan.is_over(position):
                break


class _RankStream(IterableDataset[Any]):
    """The rest of one epoch of this rank's stream, and then fillers for ever."""

    def __init__(
        self, plan: SamplingPlan, start: Position, first: Any, rank: int, size: int
    ) -> None:
        self._plan, self._start, self._first, self._rank = plan, start, first, rank
        self._share = len(range(rank, plan.batch_size, size))
        self._max_per_rank = math.ceil(plan.batch_size / size)

    def __iter__(self) -> Iterator[tuple[sampler.Opaque, list[Any]]]:
        plan, start, share = self._plan, self._start, self._share
        micro = plan.micro_size(self._max_per_rank)
        done = start.offset // plan.batch_size
        items = (
            iter(()) if start.exhausted else self._items(start.epoch, done * share, start.stream)
        )
        batch, state = list(itertools.islice(items, share)), start.stream
        for step in itertools.count(done):
            following = []
            if batch:
                state = sampler.stream_state(plan)
                following = list(itertools.islice(items, share))
                state = state if following else sampler.stream_state(plan)
            real = [batch[at : at + micro] for at in range(0, self._max_per_rank, micro)]
            # The first sample of the step would do, but a rank whose stream has ended has none.
            padded = [each or (batch[:1] or self._filler) * micro for each in real]
            seeding.seed_host(plan.seed, start.epoch, step, self._rank, "collate")
            places = itertools.count(step * share)
            loaded = [plan.collate(each, [next(places) for _ in each]) for each in padded]
            yield sampler.Opaque(_RankBatch(list(map(len, real)), len(following), state)), loaded
            batch = following

    @functools.cached_property
    def _filler(self) -> list[Any]:
        found = list(itertools.islice(self._items(0, 0, self._first), 1))
        if not found:
            raise UsageError(f"the stream of rank {self._rank} is empty")
        return found

    def _items(self, epoch: int, offset: int, state: Any) -> Iterator[Any]:
        if state is not None:
            self._plan.dataset.load_state_dict(copy.deepcopy(state))
        return sampler.stream_items(self._plan, epoch, offset, skip=state is None, rank=self._rank)
