"""``outlast.ddp``, and the care that any DistributedDataParallel needs around a regroup."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from outlast.worker import steps
from outlast.worker.comm import torch_private, waits
from outlast.worker.state import fields
from outlast.worker.state.rollback import RollbackState


def ddp(model: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """Stock ``DistributedDataParallel(model, **options)`` with a pinned bucket layout.

    A run that is wrapped anew after a failure then gives the same bits as one that never failed.
    """
    if steps.current is not None and _is_shared_state(model):
        options.setdefault("init_sync", False)  # Every rank has just been given the same state.
    return torch_private.PinnedDDP(model, **options)


def _is_shared_state(model: torch.nn.Module) -> bool:
    assert steps.current is not None
    state_fields = steps.current.state_fields
    shared = {
        id(parameter)
        for name, value in state_fields.values.items()
        if name not in state_fields.per_rank and isinstance(value, torch.nn.Module)
        for parameter in fields.parameters(value, "module")
    }
    return all(id(parameter) in shared for parameter in model.parameters())


def _holds_own_weights(model: torch.nn.Module) -> bool:
    """Whether this rank has been given back weights of its own, which DDP must not overwrite."""
    if steps.current is None or steps.current.state_fields.step == 0:
        return False
    state_fields = steps.current.state_fields
    ours = {id(parameter) for parameter in model.parameters()}
    return any(
        id(parameter) in ours
        for name in state_fields.per_rank | state_fields.differing.keys()
        if isinstance(value := state_fields.values.get(name), torch.nn.Module)
        for parameter in value.parameters()
    )


def _hide_buffer_sync(wrapper: Any) -> None:
    """DDP writes rank 0's buffers over ours in each step. Masks and the like must not count as
    changed for that, or every commit would copy them."""
    transient = [
        table[key]
        for table, keys in map(torch_private.buffers, wrapper.module.modules())
        for key in keys
        if table.get(key) is not None
    ]

    def around(sync: Callable[[], None]) -> Callable[[], None]:
        return torch_private.versions_kept(transient)(sync)

    if transient:
        torch_private.around_buffer_sync(wrapper, around)


class Wrappers:
    """Every DDP wrapper made in an ``@elastic`` function, stock ones too."""

    def __init__(self, rollback_state: RollbackState) -> None:
        self._rollback_state = rollback_state
        self._wrappers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._hooks: list[Any] = []

    @contextlib.contextmanager
    def tracked(self) -> Iterator[None]:
        initialize = DistributedDataParallel.__init__

        @functools.wraps(initialize)
        def initialize_and_track(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            self._wrappers.add(wrapper)
            model = args[0] if args else kwargs["module"]
            if _holds_own_weights(model):
                kwargs["init_sync"] = False
            with contextlib.ExitStack() as stack:
                weights = set(map(id, model.parameters()))
                for attributes in steps.current.state_fields.attributes() if steps.current else ():
                    stack.enter_context(attributes.wrapping(weights))
                # It copies rank 0's equal weights over ours.
                with (
                    self._rollback_state.rewriting_unchanged(),
                    torch_private.pinning_buckets(wrapper),
                ):
                    initialize(wrapper, *args, **kwargs)
                self._watch(wrapper)

        DistributedDataParallel.__init__ = initialize_and_track  # type: ignore[method-assign,assignment]
        try:
            with torch_private.ddp_syncs_through(waits.relayed):
                yield
        finally:
            DistributedDataParallel.__init__ = initialize  # type: ignore[method-assign]

    def _watch(self, wrapper: Any) -> None:
        _hide_buffer_sync(wrapper)
        torch_private.reduce_through(wrapper, waits.relayed(wrapper.process_group))
        if steps.current is not None:
            self._hooks.append(steps.current.pace.watch_ddp(wrapper))
            if wrapper.process_group.size() == steps.current.form.world_size:
                reduced = torch_private.reduced_parameters(wrapper)
                steps.current.state_fields.reduced.update(map(id, reduced))

    def retire(self) -> None:
        for wrapper in self._wrappers:
            torch_private.retire_ddp(wrapper)
        self._wrappers.clear()
        self.unhook()

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
