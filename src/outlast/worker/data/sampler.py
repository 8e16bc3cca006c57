"""Which samples a rank gets in each step, and loading them.

Each step takes the next global batch of the epoch's order, which depends only on the seed and the
epoch. Of that batch, rank r of n gets the samples at positions r, r + n, r + 2n and so on.
"""

import copy
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from outlast.errors import UsageError
from outlast.worker import signals
from outlast.worker.guard import memory, unloadable
from outlast.worker.heartbeat import progress
from outlast.worker.pytorch import torch_private
from outlast.worker.state import seeding

_OWN_OPTIONS = {"dataset", "batch_size", "sampler", "batch_sampler", "generator", "in_order"}


@dataclass(frozen=True, slots=True)
class Position:
    epoch: int = 0
    offset: int = 0  # In samples, so that a resume may change the batch size.
    steps: int = 0
    stream: Any = None  # An iterable dataset's own state.
    exhausted: bool = False  # This rank's own stream has ended, and others' have not.


@dataclass(frozen=True, slots=True)
class SamplingPlan:
    dataset: Any
    length: int | None
    batch_size: int
    micro_batch_size: int | None
    epochs: int | None
    steps: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    loader_options: dict[str, Any]
    splits: int = 0  # How often the micro-batch is halved, for lack of memory.
    omitted: frozenset[int] = frozenset()  # Samples that cannot be loaded.

    def is_over(self, position: Position) -> bool:
        if self.epochs is not None and position.epoch >= self.epochs:
            return True
        return self.steps is not None and position.steps >= self.steps

    def total_steps(self) -> int:
        limits = [] if self.steps is None else [self.steps]
        if self.length is not None and self.epochs is not None:
            whole, rest = divmod(self.length, self.batch_size)
            limits.append(self.epochs * (whole + (rest > 0 and not self.drop_last)))
        if not limits:
            raise TypeError("this Data has no known length")
        return min(limits)

    def is_step(self, samples: int) -> bool:
        return samples >= (self.batch_size if self.drop_last else 1)

    def micro_size(self, max_per_rank: int) -> int:
        whole = min(self.micro_batch_size or max_per_rank, max_per_rank)
        return max(memory.halved(whole, self.splits), 1)

    def collate(self, samples: list[Any], indices: Sequence[int]) -> Any:
        collate = self.loader_options.get("collate_fn") or default_collate
        return unloadable.collated(collate, samples, indices)


@dataclass(frozen=True, slots=True)
class Share:
    """A rank's part of one global batch."""

    epoch: int
    indices: list[int]
    micro_batches: list[list[int]]
    counts: list[int]  # Of real samples: 0 for a filler.
    total: int
    following: Position


class GlobalBatch(NamedTuple):
    epoch: int
    pick: Callable[[int], int]  # Gives the index of the sample at a position of the batch.
    total: int
    following: Position


Feed = Generator[tuple[Share, Callable[[], list[Any]]], None, None]


def check_loader_options(options: dict[str, Any]) -> None:
    known = inspect.signature(DataLoader).parameters.keys() - _OWN_OPTIONS
    for name in options.keys() - known:
        why = "Data decides that itself" if name in _OWN_OPTIONS else "a DataLoader has none either"
        raise UsageError(f"Data takes no option {name!r}: {why}")


def stream_state(plan: SamplingPlan) -> Any:
    resumable = plan.length is None and hasattr(plan.dataset, "load_state_dict")
    return copy.deepcopy(plan.dataset.state_dict()) if resumable else None


def feed(plan: SamplingPlan, start: Position, rank: int, size: int) -> Feed:
    """Each step's share, with a function that returns its micro-batches."""
    options = plan.loader_options
    if plan.is_over(start):
        return
    if plan.length is None:
        for box, batches in stream_loader(_Stream(plan, start, rank, size), plan):
            yield box.item, functools.partial(list, batches)
        return
    samples = Samples(plan)
    if not options.get("num_workers") and not options.get("pin_memory"):
        for share in _shares(plan, start, rank, size):
            read = functools.partial(samples.read, share.epoch, share.micro_batches)
            yield share, functools.cache(read)
        return
    shares, ahead = itertools.tee(_shares(plan, start, rank, size))
    requests = ((share.epoch, indices) for share in ahead for indices in share.micro_batches)
    loaded = loader(samples, requests, options)
    for share in shares:
        yield share, functools.partial(list, [next(loaded) for _ in share.micro_batches])


def stream_loader(stream: IterableDataset[Any], plan: SamplingPlan) -> Iterator[Any]:
    """Uses at most one loader process, since each would have to read the whole stream."""
    options = plan.loader_options
    return loader(stream, None, options | {"num_workers": min(options.get("num_workers", 0), 1)})


def stream_items(
    plan: SamplingPlan, epoch: int, offset: int, *, skip: bool, rank: int | None = None
) -> Iterator[Any]:
    """An epoch's samples from ``offset`` on. ``rank`` is given if the stream is a rank's own."""
    if hasattr(plan.dataset, "set_epoch"):
        plan.dataset.set_epoch(epoch)
    seeding.seed_host(plan.seed, epoch, "stream")
    iterator = iter(plan.dataset)
    for index in itertools.count(0 if skip else offset):
        # A generator's first lines run with its first sample. They may shuffle the files that the
        # ranks then share out, so all ranks have one seed there.
        own = () if rank is None or index == 0 else (rank,)
        seeding.seed_host(plan.seed, epoch, index, "sample", *own)
        try:
            item = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            unloadable.blame(error, "load", [index])
            raise
        if index >= offset:
            yield item
        else:
            progress.beats += 1  # A long skip is not a hang.


def is_in_memory(dataset: Any) -> bool:
    """Whether reading a sample runs none of the script's code."""
    return type(dataset) in (TensorDataset, list, tuple, range, torch.Tensor)


def _divide(
    plan: SamplingPlan, pick: Callable[[int], int], total: int, rank: int, size: int
) -> tuple[list[int], list[list[int]], list[int]]:
    """This rank's indices, its micro-batches with fillers, and the real samples in each.

    ``pick`` gives the index at a position of the global batch.
    """
    max_per_rank = math.ceil(total / size)
    micro = plan.micro_size(max_per_rank)
    indices = [pick(position) for position in range(rank, total, size)]
    real = [indices[start : start + micro] for start in range(0, max_per_rank, micro)]
    # A filler is as large as a real micro-batch, since BatchNorm refuses a single sample.
    padded = [batch or [pick(position) for position in range(micro)] for batch in real]
    return indices, padded, [len(batch) for batch in real]


def _shares(plan: SamplingPlan, position: Position, rank: int, size: int) -> Iterator[Share]:
    for epoch, pick, total, following in global_batches(plan, position):
        yield Share(epoch, *_divide(plan, pick, total, rank, size), total, following)


def global_batches(plan: SamplingPlan, position: Position) -> Iterator[GlobalBatch]:
    assert plan.length is not None
    order: Sequence[int] | seeding.Permutation = range(plan.length)
    order_epoch = None
    while not plan.is_over(position):
        epoch, start = position.epoch, position.offset
        end = min(start + plan.batch_size, plan.length)
        if not plan.is_step(end - start):  # The batch size has grown since the checkpoint.
            position = Position(epoch + 1, 0, position.steps)
            continue
        if plan.shuffle and order_epoch != epoch:
            order, order_epoch = seeding.Permutation(plan.length, plan.seed, epoch), epoch
        more = plan.is_step(plan.length - end)
        position = Position(epoch + (not more), end if more else 0, position.steps + 1)
        if plan.omitted:
            kept = [i for at in range(start, end) if (i := order[at]) not in plan.omitted]
            yield GlobalBatch(epoch, kept.__getitem__, len(kept), position)
        else:
            yield GlobalBatch(epoch, functools.partial(_at, order, start), end - start, position)


def _at(order: Any, start: int, position: int) -> int:
    return int(order[start + position])


class Samples(Dataset[Any]):
    """Its items are micro-batches, asked for as (epoch, indices)."""

    def __init__(self, plan: SamplingPlan) -> None:
        self._plan = plan
        # Seeding costs more than reading from these, which draw no random number.
        self._deterministic = is_in_memory(plan.dataset)

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        plan, (epoch, indices) = self._plan, request
        samples = []
        for index in indices:
            if not self._deterministic or (
                index == indices[-1] and "collate_fn" in plan.loader_options
            ):
                seeding.seed_host(plan.seed, epoch, index, "sample")
            try:
                samples.append(plan.dataset[index])
            except Exception:
                samples.append(self._try_again(epoch, index))
        return plan.collate(samples, indices) if samples else None

    def _try_again(self, epoch: int, index: int) -> Any:
        seeding.seed_host(self._plan.seed, epoch, index, "sample")
        try:
            return self._plan.dataset[index]
        except Exception as error:
            unloadable.blame(error, "load", [index])
            raise error from error.__cause__  # This hides the first try's traceback.

    def read(self, epoch: int, micro_batches: list[list[int]]) -> list[Any]:
        if self._deterministic and "collate_fn" not in self._plan.loader_options:
            return [self[epoch, indices] for indices in micro_batches]
        with seeding.preserving_host_rng():
            return [self[epoch, indices] for indices in micro_batches]


class Opaque:
    """Keeps a loader from taking an item apart in search of tensors to pin."""

    def __init__(self, item: Any) -> None:
        self.item = item


class _Stream(IterableDataset[Any]):
    def __init__(self, plan: SamplingPlan, start: Position, rank: int, size: int) -> None:
        self._plan, self._start, self._rank, self._size = plan, start, rank, size

    def __iter__(self) -> Iterator[tuple[Opaque, list[Any]]]:
        plan, position = self._plan, self._start
        if position.stream is not None:
            plan.dataset.load_state_dict(copy.deepcopy(position.stream))
        while not plan.is_over(position):
            epoch, offset = position.epoch, position.offset
            items = stream_items(plan, epoch, offset, skip=position.stream is None)
            batch = list(itertools.islice(items, plan.batch_size))
            if not plan.is_step(len(batch)) and not offset:
                raise UsageError(
                    f"the dataset yields {len(batch)} samples in epoch {epoch}: no step"
                )
            position = Position(epoch + 1, 0, position.steps, position.stream)
            while plan.is_step(len(batch)):
                # One batch ahead, to know whether this one ends the epoch.
                state = stream_state(plan)
                following = list(itertools.islice(items, plan.batch_size))
                if plan.is_step(len(following)):
                    position = Position(epoch, offset + len(batch), position.steps + 1, state)
                else:
                    position = Position(epoch + 1, 0, position.steps + 1, stream_state(plan))
                pick = functools.partial(_at, range(offset + len(batch)), offset)
                division = _divide(plan, pick, len(batch), self._rank, self._size)
                seeding.seed_host(plan.seed, epoch, offset, "collate")
                loaded = [
                    plan.collate([batch[i - offset] for i in ours], ours) for ours in division[1]
                ]
                yield Opaque(Share(epoch, *division, len(batch), position)), loaded
                if plan.is_over(position):
                    return
                offset, batch = offset + len(batch), following


class Strided(IterableDataset[Any]):
    def __init__(self, dataset: Any, rank: int, size: int) -> None:
        self._dataset, self._rank, self._size = dataset, rank, size

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataset, self._rank, None, self._size)


def loader(dataset: Dataset[Any], requests: Any, options: dict[str, Any]) -> Iterator[Any]:
    options = options | {
        "collate_fn": _unchanged,
        "worker_init_fn": functools.partial(_start_loader, options.get("worker_init_fn")),
        "persistent_workers": False,  # One loader serves all the epochs anyway.
        "generator": torch.Generator(),  # The loader must not draw from the training's generator.
    }
    return _ended_by_errors(iter(DataLoader(dataset, batch_size=None, sampler=requests, **options)))


def _ended_by_errors(batches: Iterator[Any]) -> Iterator[Any]:
    """An error puts the loader into a cycle, and the collector would wait 5 s for each process."""
    try:
        yield from batches
    except Exception:
        torch_private.end_loader(batches)
        raise


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader(users_init: Callable[[int], None] | None, number: int) -> None:
    signals.shield_loader()
    if users_init is not None:
        users_init(number)
