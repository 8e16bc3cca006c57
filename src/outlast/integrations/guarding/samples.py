"""Learns which samples are in each batch of a loader, and leaves out those that do not load."""

import collections
import contextlib
import dataclasses
import functools
import traceback
import weakref
from collections.abc import Callable, Sequence, Set
from numbers import Integral
from typing import Any

from torch.utils.data import get_worker_info

from outlast.integrations.recovery import random_state, set_random_state
from outlast.worker.guard import unloadable
from outlast.worker.pytorch import loaders

_STAND_INS = 16  # How many other samples are tried for a batch that has none left.


@dataclasses.dataclass(frozen=True, slots=True)
class Loaded:
    """How a batch came about."""

    indices: Sequence[Any]  # Of the samples in it.
    failures: tuple[tuple[int, str], ...] = ()  # Those that are left out, and why.
    # No sample is left. The rank must still make its pass, so the batch has one that must not
    # count. If none was found, the batch is None.
    is_void: bool = False

    @property
    def samples(self) -> tuple[int, ...]:
        own = () if self.is_void else self.indices
        return tuple(int(index) for index in own if isinstance(index, Integral))


class SampleWatch:
    """For a loader that ``loaders.is_indexed``.

    ``ahead`` is how many batches the framework takes from it before it has need of them. Unless it
    ``may_draw``, the dataset is known to use no random numbers.
    """

    def __init__(self, loader: Any, *, ahead: int, may_draw: bool = True) -> None:
        self._dataset = _Samples(loader.dataset, may_draw=may_draw)
        self._collate = _Collate(loader.collate_fn, self._dataset)
        self._ahead = ahead
        self._recent: collections.deque[Loaded | None] = collections.deque()

    def following(self, loader: Any) -> contextlib.AbstractContextManager[None]:
        """Of that loader, or of a copy. The script may have given it other parts since."""
        self._dataset.dataset = loader.dataset
        self._collate = _Collate(loader.collate_fn, self._dataset)
        start = functools.partial(_start_process, loader.worker_init_fn)
        parts = {"dataset": self._dataset, "collate_fn": self._collate, "worker_init_fn": start}
        return loaders.intercepted(loader, parts, self._follow_iterator)

    def last_taken(self) -> Loaded | None:
        """Of the batch that the framework has just handed to its loop."""
        return self._recent[0] if len(self._recent) > self._ahead else None

    def load(self, indices: Sequence[Any], without: Set[int] = frozenset()) -> tuple[Any, Loaded]:
        """Loads a batch anew, in this process. It leaves the random state as it was."""
        before = random_state()
        loaded = self._collate(self._dataset.load(indices, without))
        set_random_state(before)
        return loaded

    def _follow_iterator(self) -> Callable[[Callable[[], Any]], Any]:
        recent: collections.deque[Loaded | None] = collections.deque(maxlen=self._ahead + 1)

        def take(fetch: Callable[[], Any]) -> Any:
            self._recent, loaded = recent, None  # The script may have opened the loader too.
            try:
                batch, loaded = fetch()
            finally:
                recent.append(loaded)
            return batch

        return take


_watches: weakref.WeakKeyDictionary[Any, SampleWatch] = weakref.WeakKeyDictionary()


def watch_of(loader: Any, *, ahead: int) -> SampleWatch:
    """Always the same one, since persistent processes report to the one they were started with."""
    return _watches.setdefault(loader, SampleWatch(loader, ahead=ahead))


class _Samples:
    """Stands in for the dataset, in the loader's processes too."""

    def __init__(self, dataset: Any, *, may_draw: bool) -> None:
        self.dataset, self._may_draw = dataset, may_draw

    def __getitems__(self, indices: Sequence[Any]) -> tuple[Any, Loaded]:
        before = random_state() if self._may_draw else None
        try:
            return self.fetch(indices), Loaded(indices)
        except Exception as error:
            if unloadable.is_passing(error) or not _are_numbers(indices):
                raise
        if before is not None:
            set_random_state(before)
        return self.load(indices, frozenset())

    def load(self, indices: Sequence[Any], without: Set[int]) -> tuple[Any, Loaded]:
        """Tries the samples one by one. The rest get the augmentations of a batch of just them."""
        before, wanted = random_state(), [index for index in indices if index not in without]
        failures = {int(index): why for index in wanted if (why := self._try(index))}
        rest = [index for index in wanted if index not in failures]
        if is_void := not rest:
            following = ((indices[0] + n) % len(self.dataset) for n in range(1, _STAND_INS))
            rest = next(([n] for n in following if n not in without and not self._try(n)), [])
        set_random_state(before)
        return self.fetch(rest) if rest else None, Loaded(rest, (*failures.items(),), is_void)

    def fetch(self, indices: Sequence[Any]) -> Any:
        if fetch := getattr(self.dataset, "__getitems__", None):
            return fetch(indices)
        return [self.dataset[index] for index in indices]

    def _try(self, index: Any) -> str | None:
        try:
            self.fetch([index])
        except Exception as error:
            if unloadable.is_passing(error):
                raise
            return _describe(error)
        return None


class _Collate:
    def __init__(self, collate: Callable[[Any], Any], samples: _Samples) -> None:
        self.collate = self.__wrapped__ = collate  # Its random generators are looked for there.
        self.samples = samples

    def __call__(self, fetched: tuple[Any, Loaded]) -> tuple[Any, Loaded]:
        rows, loaded = fetched
        try:
            return self.collate(rows) if len(loaded.indices) else None, loaded
        except Exception as error:
            if unloadable.is_passing(error) or not _are_numbers(loaded.indices):
                raise
            # The collator may have changed the rows, so each try gets new ones.
            places = unloadable.find_culprits(self._collate_anew, list(loaded.indices))
            if not places or len(places) == len(loaded.indices) > 1:
                raise
            culprits = {int(loaded.indices[place]): _describe(error) for place in places}
        rows, rest = self.samples.load(loaded.indices, culprits.keys())
        failures = (*loaded.failures, *culprits.items(), *rest.failures)
        batch = self.collate(rows) if rest.indices else None
        return batch, dataclasses.replace(rest, failures=failures)

    def _collate_anew(self, indices: list[Any]) -> Any:
        return self.collate(self.samples.fetch(indices))


def _are_numbers(indices: Sequence[Any]) -> bool:
    return all(isinstance(index, Integral) for index in indices)


def _describe(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{unloadable.summary(error)}, at {where.filename}, line {where.lineno}"


def _start_process(start: Callable[[int], None] | None, number: int) -> None:
    """The script's code must find its own dataset in ``get_worker_info``."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if start is not None:
        start(number)
