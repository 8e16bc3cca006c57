"""One rank's position in its data, and its RNG states, in a Lightning ``fit``.

A loader draws its order when it is opened, or at its first batch. A resume sets the RNG states of
those two moments to get the same order, and then skips the batches that were already trained on.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from outlast.integrations.guarding.samples import SampleWatch, watch_of
from outlast.integrations.lightning.hooks import Patches, module_of, takes_iterator
from outlast.integrations.lightning.resizing import EpochOrder, GlobalBatch
from outlast.integrations.recovery import random_state, set_random_state
from outlast.worker.heartbeat import heartbeat
from outlast.worker.pytorch import loaders

RngStates = dict[str, Any]  # Only of types that torch.load takes with weights_only.
_PREFIX = "random."  # Of the keys of ``random_state``. Checkpoints hold them without it.
_GENERATOR_OWNERS = ("sampler", "batch_sampler", "dataset", "_sampler")


class LoopPosition:
    def __init__(
        self,
        trainer: Any,
        patches: Patches,
        batch: GlobalBatch,
        warn: Callable[[str], None],
        *,
        is_guarded: bool,
    ) -> None:
        self._trainer, self._batch, self._warn = trainer, batch, warn
        self._loop, self._is_guarded = trainer.fit_loop, is_guarded
        self._order = EpochOrder(warn)
        self._generators: list[torch.Generator] = []
        self._data_generators: list[Any] = []
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._at_epoch_start: RngStates = {}
        self._at_opening: RngStates = {}
        self._at_first_batch: RngStates = {}
        self._before_fetch: dict[str, Any] = {}
        self._first_opening = True
        # How many batches counted as done at the first fetch. It is above 0 after a resume from the
        # script's own ``ckpt_path``.
        self._began_at: int | None = None
        self.watch: SampleWatch | None = None  # Of the present training loader, if it has indices.
        self._opening = contextlib.ExitStack()
        patches.wrap(self._loop, "setup_data", self._set_up_data)
        patches.wrap(self._loop, "_load_combined_loader_states", self._on_open)
        patches.wrap(self._loop.epoch_loop.val_loop, "reset", self._on_open_validation)
        patches.on_undo(self._unfollow)

    def on_epoch_start(self) -> None:
        self._order.give_back()
        self._at_epoch_start = self._rng_states()

    def on_reopen(self, start: Callable[[Any], None], fetcher: Any) -> None:
        """Lightning opens the loaders again at the start of each epoch but a fit's first."""
        rng_states, before = self._rng_states(), self._loop._combined_loader._iterator
        processes = _processes(self._loaders[0])
        if processes is not None:
            processes.is_training_pass = True
        with self._watched():
            start(fetcher)
        if processes is not None:
            processes.is_training_pass = False
        if self._loop._combined_loader._iterator is not before:
            self._at_opening, self._first_opening, self._began_at = rng_states, False, None

    def on_fetch(self) -> None:
        if self._began_at in (None, self._batches.completed):  # It may validate first instead.
            self._at_first_batch, self._began_at = self._rng_states(), self._batches.completed
            self._order.note(self._loaders, self._at_opening, self._at_first_batch)
        # Lightning fetches one batch ahead in a stream. A resume fetches that batch again.
        if getattr(self._loop._data_fetcher, "batches", None) and self._are_stateful:
            states = copy.deepcopy([loader.state_dict() for loader in self._loaders])
            self._before_fetch = {"states": states, "before_fetch": self._rng_states()}
        else:
            self._before_fetch = {}

    def state_dict(self, *, mid_epoch: bool) -> dict[str, Any]:
        validation = self._loop.epoch_loop.val_loop
        position = {
            "world_size": self._trainer.world_size,
            "reloaded_in": self._loop._last_train_dl_reload_epoch,
            "now": self._rng_states(),
            "at_epoch_start": self._at_epoch_start,
            "at_opening": self._at_opening,
            "at_first_batch": self._at_first_batch,
            "first_opening": self._first_opening,
            "began_at": self._began_at or 0,
            "order": self._order.state_dict(),
            "processes": _process_states(self._loaders[0]),
        }
        if validation._combined_loader is not None:
            position["validation"] = {
                "reloaded_in": validation._last_val_dl_reload_epoch,
                "seen": dict(validation._seen_batches_per_dataloader),
                "processes": [
                    _process_states(loader) if _is_running(loader) else {}
                    for loader in validation._combined_loader.flattened
                ],
            }
        if self._before_fetch and mid_epoch:
            position |= self._before_fetch
        elif self._are_stateful:  # Lightning keeps only rank 0's states.
            position["states"] = [loader.state_dict() for loader in self._loaders]
        return position

    def has_drawn_since(self, position: dict[str, Any]) -> bool:
        return not _are_equal(position["now"], self._rng_states())

    def restore(
        self, position: dict[str, Any], *, mid_epoch: bool, start_epoch: Callable[[], None]
    ) -> None:
        """After this the loops go on as if they had never been interrupted.

        In mid-epoch it calls ``start_epoch``, with the RNG states that the epoch began with.
        """
        self.forget_restart()
        self._loop._last_train_dl_reload_epoch = position["reloaded_in"]
        self._at_epoch_start = position.get("at_epoch_start") or position["now"]
        self._at_opening = position["at_opening"]
        self._at_first_batch = position["at_first_batch"]
        self._first_opening = position["first_opening"]
        self._began_at = position["began_at"]
        resized = position["world_size"] != self._trainer.world_size
        saved = {} if resized else position.get("processes", {})
        self._restore_validation(position.get("validation"), resized=resized)

        def start() -> None:
            self._set_rng_states(self._at_epoch_start)
            start_epoch()

        if mid_epoch:
            if resized:
                self._began_at = self._batch.rescale(position["world_size"], self._began_at)
            self._order.restore(position.get("order"), self._loaders, resized=resized)
        if "states" in position:
            self._restore_stateful(position, start if mid_epoch else None)
        elif mid_epoch:
            self._reopen_and_skip(self._batches.completed - (self._began_at or 0), saved, start)
        elif saved and _is_running(self._loaders[0]) and not self._loop._should_reload_train_dl:
            # The next epoch finds these processes as the last one left them.
            set_epoch = module_of(self._trainer, "loops.fit_loop")._set_sampler_epoch
            set_epoch(self._loaders[0], self._trainer.current_epoch - 1)
            self._reopen_and_skip(saved["taken"], saved, lambda: None)
        if mid_epoch:
            fetcher = self._loop._data_fetcher
            fetcher.fetched = self._batches.completed + len(getattr(fetcher, "batches", []))
        self.restore_rng_states(position)

    def forget_restart(self) -> None:
        """Otherwise the loops guess what is left to do, and skip schedulers."""
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()

    def restore_rng_states(self, position: dict[str, Any]) -> None:
        self._set_rng_states(position["now"])
        if self._trainer.global_rank >= position["world_size"]:
            # A new rank has read rank 0's file, and must not draw the same numbers.
            torch.manual_seed(int(torch.randint(2**62, ())) + self._trainer.global_rank)

    @property
    def _batches(self) -> Any:
        return self._loop.epoch_loop.batch_progress.current

    @property
    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    @property
    def _are_stateful(self) -> bool:
        return all(hasattr(loader, "state_dict") for loader in self._loaders)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        """Around the opening of the loader. At other times it stays one that can be pickled."""
        return self.watch.following(self._loaders[0]) if self.watch else contextlib.nullcontext()

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        with self._opening:
            set_up()

    def _on_open(self, load_states: Callable[[], None]) -> None:
        """Lightning opens new loaders right after this."""
        load_states()
        self._batch.adapt()
        found = self._loaders
        self._generators = list(_generators(found))
        parts = [getattr(each, name, None) for each in found for name in ("dataset", "collate_fn")]
        self._data_generators = loaders.find_generators(parts)
        followed = self._follow(found if len(found) == 1 else [])
        persistent = any(getattr(loader, "persistent_workers", False) for loader in found)
        if persistent and not followed and not self._are_stateful and not self._at_opening:
            self._warn(
                "the processes of a stream, or of several loaders, are persistent. If they draw"
                " random numbers, they draw others after a restart. Turn persistent_workers off to"
                " keep the result the same."
            )
        self._at_opening, self._first_opening, self._began_at = self._rng_states(), True, None
        self.watch = _watch_samples(self._trainer) if self._is_guarded else None
        self._opening.enter_context(self._watched())

    def _on_open_validation(self, reset: Callable[[], None]) -> None:
        found = self._loop.epoch_loop.val_loop._combined_loader.flattened
        self._follow([each for each in found if getattr(each, "persistent_workers", False)])
        reset()

    def _follow(self, found: list[Any]) -> bool:
        followed = [each for each in found if loaders.is_indexed(each) and each.num_workers]
        for loader in followed:
            self._followed.add(loader)
            processes = vars(loader).setdefault("_get_iterator", loaders.LoaderProcesses(loader))
            processes.is_training_pass = True
        return bool(followed)

    def _unfollow(self) -> None:
        for loader in self._followed:
            del vars(loader)["_get_iterator"]

    def _restore_validation(self, saved: dict[str, Any] | None, *, resized: bool) -> None:
        """Making its loaders, and starting persistent processes, draws random numbers."""
        if saved is None:
            return
        trainer, loop = self._trainer, self._loop.epoch_loop.val_loop
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
        if loop._combined_loader is None:
            return
        loop._last_val_dl_reload_epoch = saved["reloaded_in"]
        loop._seen_batches_per_dataloader.update(saved["seen"])
        for loader, states in zip(
            loop._combined_loader.flattened, saved["processes"], strict=False
        ):
            if states and not resized and self._follow([loader]):
                processes = loader._get_iterator
                processes.load_state_dict(states)
                processes.to_skip = states["taken"]
                iter(loader)

    def _restore_stateful(self, position: dict[str, Any], start: Callable[[], None] | None) -> None:
        if start is not None:
            start()
        for loader, state in zip(self._loaders, position["states"], strict=False):
            loader.load_state_dict(state)
        if start is None:
            return
        fetcher = self._loop._data_fetcher
        fetcher.iterator = iter(self._loop._combined_loader)  # iter(fetcher) would fetch ahead.
        fetcher.reset()
        fetcher.batches, fetcher.done = position.get("ahead", []), False
        if "before_fetch" in position:
            self._before_fetch = {key: position[key] for key in ("states", "before_fetch")}
            self._set_rng_states(position["before_fetch"])
            if (ahead := next(fetcher.iterator, None)) is not None:
                fetcher.batches = [ahead]

    def _reopen_and_skip(
        self, count: int, saved: dict[str, Any], start_epoch: Callable[[], None]
    ) -> None:
        """A fit opens its loaders before the first epoch's hooks, and after those of the others."""
        fetcher, (loader, *others) = self._loop._data_fetcher, self._loaders
        processes = _processes(loader)
        if processes is not None or self._first_opening:
            # Persistent loader processes draw a seed only when they start.
            self._loop._combined_loader.reset()
        if processes is not None:
            if saved:
                processes.load_state_dict(saved)
            if loader.persistent_workers and not self._first_opening:
                with self._watched():
                    processes.start_idle(loader)

        def reopen() -> None:
            if not self._first_opening:
                start_epoch()
            self._set_rng_states(self._at_opening)
            if processes is not None:
                processes.to_skip, processes.is_training_pass = count, True
            with self._watched():
                iter(fetcher)
            if self._first_opening:
                start_epoch()
            self._set_rng_states(self._at_first_batch)

        if processes is not None:
            reopen()
        elif loaders.is_indexed(loader) and not others:
            with loaders.skipping(loader, count) as rest:
                reopen()
                rest.skip()
        else:
            reopen()
            for _ in range(count):
                next(getattr(fetcher, "iterator_wrapper", fetcher), None)
                heartbeat()

    def _rng_states(self) -> RngStates:
        return {name.removeprefix(_PREFIX): state for name, state in random_state().items()} | {
            "generators": [generator.get_state() for generator in self._generators],
            "data_generators": [loaders.generator_state(each) for each in self._data_generators],
        }

    def _set_rng_states(self, rng_states: RngStates) -> None:
        states = {_PREFIX + name: state for name, state in rng_states.items() if state is not None}
        kind, keys, *rest = rng_states["numpy"]
        if isinstance(keys, list):  # As in format 1.
            states[f"{_PREFIX}numpy"] = kind, np.array(keys, np.uint32).tobytes(), *rest
        set_random_state(states)
        for generator, state in zip(self._generators, rng_states["generators"], strict=False):
            generator.set_state(state)
        of_data = rng_states.get("data_generators", [])
        if len(of_data) == len(self._data_generators):
            for generator, state in zip(self._data_generators, of_data, strict=True):
                loaders.set_generator_state(generator, state)


def _watch_samples(trainer: Any) -> SampleWatch | None:
    loader = trainer.fit_loop._combined_loader.iterables
    if not loaders.is_indexed(loader) or takes_iterator(trainer):
        return None
    # Lightning fetches one batch ahead unless it knows how many there are.
    return watch_of(loader, ahead=module_of(trainer, "loops.fetchers").sized_len(loader) is None)


def _are_equal(one: Any, other: Any) -> bool:
    """Of two ``RngStates``. Their tensors are at the top, or in a list there."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_equal(one[k], other[k]) for k in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else bool(one == other)


def _processes(loader: Any) -> loaders.LoaderProcesses | None:
    opener = getattr(loader, "_get_iterator", None)
    return opener if isinstance(opener, loaders.LoaderProcesses) else None


def _process_states(loader: Any) -> dict[str, Any]:
    return processes.state_dict() if (processes := _processes(loader)) else {}


def _is_running(loader: Any) -> bool:
    """Whether it has persistent processes, and they have been started."""
    return getattr(loader, "_iterator", None) is not None


def _generators(owners: list[Any], depth: int = 5) -> Iterator[torch.Generator]:
    """The generators of loaders and their samplers, which Lightning may have wrapped."""
    for owner in owners if depth else []:
        fields = getattr(owner, "__dict__", {})
        if isinstance(fields.get("generator"), torch.Generator):
            yield fields["generator"]
        yield from _generators([fields.get(name) for name in _GENERATOR_OWNERS], depth - 1)
