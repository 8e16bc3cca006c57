"""Finds the prepared loader behind a loop, so that its batches can be changed on their way."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from outlast.integrations.guarding.samples import SampleWatch, watch_of
from outlast.worker.pytorch import loaders

_MAX_WRAPPERS = 6


class Feed:
    """It sees through ``enumerate`` and ``tqdm``. Behind anything else, ``loader`` is None."""

    def __init__(self, iterable: Iterable[Any], workers: int) -> None:
        self.loader, self._is_counted = _unwrap(iterable)
        self._base: Any = getattr(self.loader, "base_dataloader", None)
        self.watch: SampleWatch | None = None
        if type(self.loader).__name__ == "DataLoaderShard" and loaders.is_indexed(self._base):
            self.watch = watch_of(self._base, ahead=1)
        # Only where the samples are known may a batch of no fixed size be cut.
        self.batch_size = getattr(self._base, "batch_size", 0) or (sys.maxsize if self.watch else 0)
        with contextlib.suppress(AttributeError, TypeError):
            self.batch_size = self.loader.total_batch_size // workers

    def opened(self, items: Iterator[Any]) -> Iterator[Any]:
        """The loop's items. The first fetch opens the loader, which the watch then follows."""
        if self.watch is None:
            return items
        return itertools.chain(self._take_first(self.watch, items), items)

    def replace_processes(self) -> bool:
        """Those that a resume has started unwatched. Returns whether it has drawn a seed."""
        iterator = getattr(self._base, "_iterator", None)
        if self.watch is None or iterator is None or "_next_data" in vars(iterator):
            return False
        self._base._iterator = None
        with self.watch.following(self._base):
            iter(self._base)
        return True

    def batch_of(self, item: Any) -> Any:
        return item[1] if self._is_counted else item

    def item_with(self, item: Any, batch: Any) -> Any:
        return (item[0], batch) if self._is_counted else batch

    def _take_first(self, watch: SampleWatch, items: Iterator[Any]) -> Iterator[Any]:
        with watch.following(self._base):
            first = list(itertools.islice(items, 1))
        yield from first


def _unwrap(iterable: Any) -> tuple[Any, bool]:
    is_counted = False
    for _ in range(_MAX_WRAPPERS):
        kind = type(iterable)
        if kind.__module__ == "accelerate.data_loader":
            return iterable, is_counted
        if kind is enumerate and not is_counted:
            is_counted, iterable = True, iterable.__reduce__()[1][0]
        elif kind is GeneratorType and iterable.gi_frame and iterable.__name__ == "__iter__":
            iterable = iterable.gi_frame.f_locals.get("self")
        elif kind.__module__.startswith("tqdm."):
            iterable = iterable.iterable
        else:
            break
    return None, False
