"""``outlast.ddp``, and the care that any DistributedDataParallel needs around a regroup."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from outlast.worker import steps
from outlast.worker.comm import waits
from outlast.worker.fields import kinds
from outlast.worker.invariant import wrappers
from outlast.worker.pytorch import patches, torch_private
from outlast.worker.state.committed import CommittedState
from outlast.worker.state.state_fields import StateFields


def ddp(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """Stock ``DistributedDataParallel(model, **options)`` with a pinned bucket layout.

    A run that is wrapped anew after a failure then gives the same bits as one that never failed.
    With ``Data(invariant=True)`` the wrapper only calls the model.
    """
    if (running := steps.running()) is not None and _is_shared(model, running.state_fields):
        options.setdefault("init_sync", False)  # Every rank has just been given the same state.
    return patches.PinnedDDP(model, **options)


def _is_shared(model: torch.nn.Module, state_fields: StateFields) -> bool:
    if state_fields.partition.stages > 1:
        return False
    own = state_fields.per_rank | state_fields.differing.keys()
    shared = {
        id(parameter)
        for name, value in state_fields.values.items()
        if name not in own and isinstance(value, torch.nn.Module)
        for parameter in kinds.parameters(value, "module")
    }
    return all(id(parameter) in shared for parameter in model.parameters())


def _holds_own_weights(model: torch.nn.Module, state_fields: StateFields) -> bool:
    """Whether this rank has been given back weights of its own, which DDP must not overwrite."""
    if state_fields.step == 0:
        return False
    ours = {id(parameter) for parameter in model.parameters()}
    return any(
        id(parameter) in ours
        for name in state_fields.per_rank | state_fields.differing.keys()
        if isinstance(value := state_fields.values.get(name), torch.nn.Module)
        for parameter in value.parameters()
    )


def _hide_buffer_sync(wrapper: Any) -> None:
    """Keeps DDP's broadcast of buffers from counting as a write to non-persistent ones.

    Otherwise every commit would copy masks and similar constants.
    """
    transient = [
        table[key]
        for table, keys in map(torch_private.buffers, wrapper.module.modules())
        for key in keys
        if table.get(key) is not None
    ]

    def around(sync: Callable[[], None]) -> Callable[[], None]:
        return torch_private.versions_kept(transient)(sync)

    if transient:
        patches.around_buffer_sync(wrapper, around)


class DDPTracker:
    """Knows every DDP wrapper that is made during an ``@elastic`` call, including stock ones."""

    def __init__(self, committed: CommittedState) -> None:
        self._committed = committed
        self._wrappers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._hooks: list[Any] = []

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with patches.ddp_init_wrapped(self._wrap_init), patches.ddp_syncs_through(waits.relayed):
            yield

    def _wrap_init(self, real: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(real)
        def initialize(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            self._wrappers.add(wrapper)
            model, running = args[0] if args else kwargs["module"], steps.running()
            if running and _holds_own_weights(model, running.state_fields):
                kwargs["init_sync"] = False
            with contextlib.ExitStack() as stack:
                weights = set(map(id, model.parameters()))
                for attributes in running.state_fields.attributes() if running else ():
                    stack.enter_context(attributes.wrapping(weights))
                # DDP copies rank 0's weights over ours, which are equal to them.
                with self._committed.rewriting_unchanged(), patches.pinning_buckets(wrapper):
                    real(wrapper, *args, **kwargs)
                self._watch(wrapper, running)

        return initialize

    def _watch(self, wrapper: Any, running: steps.Steps | None) -> None:
        if running is not None and running.passes is not None:
            wrappers.silence(wrapper)
            return
        _hide_buffer_sync(wrapper)
        torch_private.reduce_through(wrapper, waits.relayed(wrapper.process_group))
        if running is not None:
            self._hooks.append(running.timer.watch_ddp(wrapper))
            stage_size = len(running.state_fields.partition.peers) or running.spec.world_size
            if wrapper.process_group.size() >= stage_size:
                reduced = torch_private.reduced_parameters(wrapper)
                running.state_fields.reduced.update(map(id, reduced))

    def retire(self) -> None:
        for wrapper in self._wrappers:
            torch_private.retire_ddp(wrapper)
        self._wrappers.clear()
        self.unhook()

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
