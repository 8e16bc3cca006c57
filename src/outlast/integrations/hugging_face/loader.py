"""Reopens the training loader in mid-epoch, with the batches that it would have gone on to give.

A loader draws its order and its processes' seeds when it is opened, so a resume opens it with the
random state of that moment. Loader processes that may augment then load the epoch again up to
there, because their generators cannot be reached. Without processes only the last step is loaded
again: Accelerate stays a batch ahead, so the next batch was augmented during that step's fetch.
"""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from torch.utils.data import DataLoader, IterableDataset

from outlast.integrations import patching, recovery
from outlast.integrations.hugging_face import private
from outlast.integrations.hugging_face.progress import RankState
from outlast.worker.heartbeat import heartbeat
from outlast.worker.pytorch import loaders

_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn", "data_collator")
_GENERATORS = torch.Generator, np.random.Generator
_NO_GENERATORS = frozenset((bool, int, float, str, list, dict, type(None)))  # To pass over quickly.


class LoaderPosition:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._base = base = unwrap(loader)
        self._parts = dict(_parts_of(base, "loader"))
        self._processes = getattr(base, "num_workers", 0)
        self._persistent = getattr(base, "persistent_workers", False)
        self._may_augment = may_augment(base)
        self._at_opening: RankState = {}
        self._before_fetch: RankState = {}

    @property
    def forgets_augmentations(self) -> bool:
        """Persistent processes' generators run on through all epochs, too many to load again."""
        return bool(self._persistent and self._may_augment)

    def note_opening(self) -> None:
        self._at_opening = self._random_state()

    def note_fetch(self) -> None:
        if self._may_augment and not self._processes:
            self._before_fetch = self._random_state()

    def capture(self) -> RankState:
        moments = {"at_opening": self._at_opening, "before_fetch": self._before_fetch}
        return self._random_state() | moments

    def restore(self, own: RankState) -> None:
        self._at_opening, self._before_fetch = own["at_opening"], own["before_fetch"]
        self._set_random_state(own)

    def reopen(self, epoch: int, steps: int, accumulation: int) -> Iterator[Any]:
        """An iterator over the rest of the epoch. It leaves the random state as it was."""
        now, last_fetch = self._random_state(), (steps - 1) * accumulation
        skipped = max(last_fetch - 1, 0) if self._can_skip(epoch) else 0
        shard = getattr(self._base, "batch_sampler", None)
        for part in (self._loader, getattr(shard, "batch_sampler", None)):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
        self._set_random_state(self._at_opening)
        with _skipping(self._base, skipped):
            batches: Iterator[Any] = iter(self._loader)
            for index in range(skipped, steps * accumulation):
                if index == last_fetch and self._before_fetch:
                    self._set_random_state(self._before_fetch)
                if next(batches, self) is self:
                    break
                heartbeat()
        self._set_random_state(now)
        return batches

    def _can_skip(self, epoch: int) -> bool:
        """Whether batches can be passed over without loading them."""
        base = self._base
        if type(base) is not DataLoader or isinstance(self._loader, DataLoaderDispatcher):
            return False
        if isinstance(base.dataset, IterableDataset) or base.batch_sampler is None:
            return False
        return not (self._processes and self._may_augment) or bool(self._persistent and epoch)

    def _random_state(self) -> RankState:
        generators: dict[tuple[str, str], Any] = {}
        for path, fields in self._parts.items():
            for name, value in fields.items():
                if type(value) in _NO_GENERATORS:
                    continue
                if isinstance(value, np.random.RandomState):
                    generators[path, name] = loaders.without_arrays(value.get_state(legacy=False))
                elif isinstance(value, _GENERATORS) or type(value) is random.Random:
                    generators[path, name] = loaders.generator_state(value)
        return recovery.random_state() | {"generators": generators}

    def _set_random_state(self, saved: RankState) -> None:
        recovery.set_random_state(saved)
        for (path, name), state in saved["generators"].items():
            fields = self._parts.get(path, {})
            if isinstance(state, bytes) and fields.get(name, self) is None:
                fields[name] = torch.Generator()  # A collator makes its own at its first batch.
            if isinstance(value := fields.get(name), np.random.RandomState):
                value.set_state(state)
            elif isinstance(value, (*_GENERATORS, random.Random)):
                loaders.set_generator_state(value, state)


def unwrap(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def start_persistent_processes(loader: Any) -> None:
    """They draw a seed from torch only when they start, which the first launch has done."""
    if getattr(base := unwrap(loader), "persistent_workers", False):
        iter(base)


def _parts_of(owner: Any, path: str, depth: int = 4) -> Iterator[tuple[str, dict[str, Any]]]:
    """The attributes of a loader, and of the objects in it that may have generators."""
    if depth and isinstance(fields := getattr(owner, "__dict__", None), dict):
        yield path, fields
        for name in _PARTS:
            yield from _parts_of(fields.get(name), f"{path}.{name}", depth - 1)


def may_augment(loader: Any) -> bool:
    """False only for stored rows and a stock collator that masks nothing."""
    dataset, collate = getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)
    collate = getattr(collate, "data_collator", collate)
    is_stored = type(dataset) in (list, tuple) or (
        type(dataset).__module__ == "datasets.arrow_dataset"
        and getattr(dataset, "_format_type", "custom") != "custom"
    )
    masks = getattr(collate, "mlm", False) or hasattr(collate, "plm_probability")
    return not is_stored or bool(masks) or private.is_custom(collate)


class _SkippingSampler:
    """A batch sampler whose first pass leaves out some batches at its start."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from itertools.islice(self._sampler, count, None)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


@contextlib.contextmanager
def _skipping(loader: Any, count: int) -> Iterator[None]:
    """Accelerate would skip with a copy of the loader, which has processes and seeds of its own."""
    if not count:
        yield
        return
    sampler = _SkippingSampler(loader.batch_sampler, count)
    if loader._iterator is not None:  # Its persistent processes are running.
        loader._iterator._index_sampler = sampler
    with patching.replaced(loader, "batch_sampler", sampler):
        yield
