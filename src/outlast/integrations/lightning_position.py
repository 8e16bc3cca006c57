"""One rank's position in its data, and its RNG states, in a Lightning ``fit``.

A loader draws its order when it is opened, or at its first batch. A resume sets the RNG states of
those two moments to get the same order, and then skips the batches that were already trained on.
"""

import collections
import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from outlast.worker.heartbeat import heartbeat

RngStates = dict[str, Any]  # Only of types that torch.load takes with weights_only.
_GENERATOR_OWNERS = ("sampler", "batch_sampler", "dataset", "_sampler")


class LoopPosition:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._at_opening: RngStates = {}
        self._at_first_batch: RngStates = {}
        self._first_opening = True
        # How many batches counted as done at the first fetch. It is above 0 after a resume from the
        # script's own ``ckpt_path``.
        self._began_at: int | None = None

    def on_open(self, load_states: Callable[[], None]) -> None:
        """Lightning opens new loaders right after this."""
        load_states()
        self._at_opening, self._first_opening, self._began_at = self._rng_states(), True, None

    def on_reopen(self, start: Callable[[Any], None], fetcher: Any) -> None:
        """Lightning opens them again at the start of each epoch but the first of a ``fit``."""
        rng_states, before = self._rng_states(), self._loop._combined_loader._iterator
        start(fetcher)
        if self._loop._combined_loader._iterator is not before:
            self._at_opening, self._first_opening, self._began_at = rng_states, False, None

    def on_fetch(self) -> None:
        if self._began_at in (None, self._batches.completed):  # It may validate first instead.
            self._at_first_batch, self._began_at = self._rng_states(), self._batches.completed

    def state_dict(self) -> dict[str, Any]:
        position = {
            "world_size": self._trainer.world_size,
            "reloaded_in": self._loop._last_train_dl_reload_epoch,
            "now": self._rng_states(),
            "at_opening": self._at_opening,
            "at_first_batch": self._at_first_batch,
            "first_opening": self._first_opening,
            "began_at": self._began_at or 0,
        }
        if all(hasattr(loader, "state_dict") for loader in self._loaders):
            # Lightning keeps only rank 0's states, and forgets a batch that it has fetched ahead.
            position["states"] = [loader.state_dict() for loader in self._loaders]
            position["ahead"] = list(getattr(self._loop._data_fetcher, "batches", []))
        return position

    def restore(self, position: dict[str, Any], *, mid_epoch: bool) -> None:
        """After this the loops go on as if they had never been interrupted."""
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            # Otherwise they guess what is left to do, and skip schedulers.
            loop.on_iteration_done()
        self._loop._last_train_dl_reload_epoch = position["reloaded_in"]
        for loader, state in zip(self._loaders, position.get("states", []), strict=False):
            loader.load_state_dict(state)
        if mid_epoch:
            self._at_opening = position["at_opening"]
            self._at_first_batch = position["at_first_batch"]
            self._first_opening = position["first_opening"]
            began_at = position["began_at"] * position["world_size"]
            self._rescale(position["world_size"])
            self._began_at = min(-(-began_at // self._trainer.world_size), self._batches.completed)
            if "states" in position:
                self._reopen(position["ahead"])
            else:
                self._reopen_and_skip(self._batches.completed - self._began_at)
            fetcher = self._loop._data_fetcher
            fetcher.fetched = self._batches.completed + len(getattr(fetcher, "batches", []))
        if self._trainer.global_rank < position["world_size"]:
            self._set_rng_states(position["now"])
        else:  # A new rank has read rank 0's file, and must not draw the same numbers.
            torch.manual_seed(int(torch.randint(2**62, ())) + self._trainer.global_rank)

    @property
    def _batches(self) -> Any:
        return self._loop.epoch_loop.batch_progress.current

    @property
    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _rescale(self, world_size: int) -> None:
        """After a resize, moves back to the last whole step at which no sample is skipped."""
        if world_size != self._trainer.world_size:
            done = self._batches.completed * world_size // self._trainer.world_size
            done = min(done, self._trainer.num_training_batches - 1)
            done -= done % self._trainer.accumulate_grad_batches
            self._batches.increment_by(done - self._batches.completed)

    def _reopen(self, ahead: list[Any]) -> None:
        fetcher = self._loop._data_fetcher
        fetcher.iterator = iter(self._loop._combined_loader)  # iter(fetcher) would fetch ahead.
        fetcher.reset()
        fetcher.batches, fetcher.done = ahead, False

    def _reopen_and_skip(self, count: int) -> None:
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        if self._first_opening:
            combined.reset()  # Persistent loader processes draw a seed only when they start.
        self._set_rng_states(self._at_opening)
        loader, *others = self._loaders
        plain = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if plain and not others and loader.batch_sampler is not None:
            with _skipping(loader, count) as rest:
                iter(fetcher)
                self._set_rng_states(self._at_first_batch)
                rest.skip()
            return
        iter(fetcher)
        self._set_rng_states(self._at_first_batch)
        for _ in range(count):
            next(getattr(fetcher, "iterator_wrapper", fetcher), None)
            heartbeat()

    def _rng_states(self) -> RngStates:
        kind, keys, *rest = np.random.get_state()
        device = self._trainer.strategy.root_device
        return {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(keys).tolist(), *rest),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
            "generators": [generator.get_state() for generator in _generators(self._loaders)],
        }

    def _set_rng_states(self, rng_states: RngStates) -> None:
        device = self._trainer.strategy.root_device
        random.setstate(rng_states["python"])
        np.random.set_state(rng_states["numpy"])
        torch.set_rng_state(rng_states["torch"])
        if device.type == "cuda" and rng_states["cuda"] is not None:
            torch.cuda.set_rng_state(rng_states["cuda"], device)
        for generator, state in zip(
            _generators(self._loaders), rng_states["generators"], strict=False
        ):
            generator.set_state(state)


def _generators(owners: list[Any], depth: int = 5) -> Iterator[torch.Generator]:
    """The generators of loaders and their samplers, which Lightning may have wrapped."""
    for owner in owners if depth else []:
        fields = getattr(owner, "__dict__", {})
        if isinstance(fields.get("generator"), torch.Generator):
            yield fields["generator"]
        yield from _generators([fields.get(name) for name in _GENERATOR_OWNERS], depth - 1)


class _SkippingSampler:
    """A batch sampler whose first pass skips some batches, without loading their data."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count
        self._first_pass: Iterator[Any] | None = None

    def skip(self) -> None:
        if self._count:
            self._first_pass = iter(self._sampler)
            collections.deque(itertools.islice(self._first_pass, self._count), maxlen=0)
            self._count = 0

    def __iter__(self) -> Iterator[Any]:
        self.skip()
        first_pass, self._first_pass = self._first_pass, None
        yield from self._sampler if first_pass is None else first_pass

    def __len__(self) -> int:
        return len(self._sampler)


@contextlib.contextmanager
def _skipping(loader: Any, count: int) -> Iterator[_SkippingSampler]:
    """An iterator of the loader that is opened inside this block skips ``count`` batches."""
    sampler = loader.batch_sampler
    vars(loader)["batch_sampler"] = rest = _SkippingSampler(
        sampler, count
    )  # A loader forbids assigning it.
    if loader._iterator is not None:  # Its persistent processes are running.
        loader._iterator._index_sampler = rest
    try:
        yield rest
    finally:
        vars(loader)["batch_sampler"] = sampler
