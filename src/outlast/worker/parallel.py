"""``outlast.ddp``, and the care that any DistributedDataParallel needs around a regroup."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from outlast.worker import fields, steps, torch_private, waits
from outlast.worker.keeper import Keeper


def ddp(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """Stock ``DistributedDataParallel(model, **options)`` with a pinned bucket layout.

    A run that is wrapped anew after a failure then gives the same bits as one that never failed.
    """
    if steps.current is not None and _is_shared_state(model):
        options.setdefault("init_sync", False)  # Every rank has just been given the same state.
    return torch_private.PinnedDDP(model, **options)


def _is_shared_state(model: torch.nn.Module) -> bool:
    assert steps.current is not None
    holdings = steps.current.holdings
    shared = {
        id(parameter)
        for name, value in holdings.values.items()
        if name not in holdings.per_rank and isinstance(value, torch.nn.Module)
        for parameter in fields.parameters(value, "module")
    }
    return all(id(parameter) in shared for parameter in model.parameters())


class Wrappers:
    """Every DDP wrapper made in an ``@elastic`` function, stock ones too."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._wrappers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._hooks: list[Any] = []

    @contextlib.contextmanager
    def tracked(self) -> Iterator[None]:
        initialize = DistributedDataParallel.__init__

        @functools.wraps(initialize)
        def initialize_and_track(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            self._wrappers.add(wrapper)
            with self._keeper.rewriting_unchanged():  # It copies rank 0's equal weights over ours.
                initialize(wrapper, *args, **kwargs)
            torch_private.reduce_through(wrapper, waits.relayed(wrapper.process_group))
            if steps.current is not None:
                self._hooks.append(steps.current.pace.watch_ddp(wrapper))

        DistributedDataParallel.__init__ = initialize_and_track  # type: ignore[method-assign,assignment]
        try:
            with torch_private.ddp_syncs_through(waits.relayed):
                yield
        finally:
            DistributedDataParallel.__init__ = initialize  # type: ignore[method-assign]

    def retire(self) -> None:
        for wrapper in self._wrappers:
            torch_private.retire_ddp(wrapper)
        self._wrappers.clear()
        self.unhook()

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
