"""What a DDP training needs beyond its weights to go on with the same bits after a restart.

Buffers, such as BatchNorm's, change in the forward pass and differ between ranks, so a survivor's
live ones are not those of the last step. And DDP lays its buckets out anew after its first step, in
the order in which the gradients became ready. On three or more ranks that changes the order of the
sums, so a resumed wrapper must have that layout from its first step on.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from outlast.worker.pytorch import torch_private

_ORDER, _LAYOUT, _VALUES = "gradient_order", "buffer_layout", "buffer_values"
_SKIPS = "skips_buffer_broadcast"


class DDPState:
    """Make it once the model is wrapped and on its device, and before the first backward pass.

    ``model`` is the wrapper, or a plain module on one worker. Where DDP broadcasts rank 0's buffers
    only those are kept, unless ``every_rank``: an evaluation that bypasses the wrapper sees each
    rank's own.
    """

    def __init__(self, model: torch.nn.Module, *, every_rank: bool = False) -> None:
        inner = getattr(model, "_orig_mod", model)
        wrapper: Any = inner if isinstance(inner, DistributedDataParallel) else None
        is_first = wrapper is None or dist.get_rank(wrapper.process_group) == 0
        self._buckets = _Buckets(wrapper) if _rebuilds_buckets(wrapper) else None
        self.wrapper, self._is_first = wrapper, is_first
        self._sends_buffers = is_first or every_rank or not _broadcasts_buffers(wrapper)
        self._buffers = _Buffers(model if wrapper is None else wrapper.module)

    def capture(self) -> dict[str, Any]:
        """This rank's values, after a backward pass or between steps. It uses no collective.

        They are copies, of types that ``torch.load`` takes with ``weights_only``.
        """
        values: dict[str, Any] = {}
        if self._buckets and (order := self._buckets.order()) and self._is_first:
            values[_ORDER] = order
        if self.wrapper is not None and not self.wrapper.require_forward_param_sync:
            values[_SKIPS] = True  # The last forward pass was an evaluation's, or was not reduced.
        return values | self._buffers.capture() if self._sends_buffers else values

    def restore(self, first: dict[str, Any], own: dict[str, Any] | None) -> None:
        """All ranks call it, after the weights are loaded and before the first forward pass.

        ``first`` holds what rank 0 captured, and ``own`` what this rank did, if it existed then.
        Other keys are ignored, and so are missing ones.
        """
        if self._buckets and _ORDER in first:
            self._buckets.lay_out(first[_ORDER])
        if self.wrapper is not None and first.get(_SKIPS):
            self.wrapper.require_forward_param_sync = False
        self._buffers.restore(own if own and _LAYOUT in own else first)

    def statistics(self) -> list[torch.Tensor]:
        """The buffers of BatchNorm and its kin."""
        return self._buffers.statistics()

    def mark(self) -> None:
        """Before a step's first forward pass. It waits for no GPU."""
        self._buffers.mark()
        self._broadcasts = self.wrapper is not None and self.wrapper.require_forward_param_sync

    def rewind_buffers(self) -> None:
        """Puts back only those, which it can do in the middle of the script's step."""
        self._buffers.rewind()

    def rewind(self, *, is_broken: bool) -> None:
        """All ranks go back to their ``mark``. ``is_broken`` says that a pass was cut short."""
        self._buffers.rewind()
        if (wrapper := self.wrapper) is None:
            return
        wrapper.require_forward_param_sync = self._broadcasts
        if self._buckets:
            self._buckets.rewind(is_broken=is_broken)
        elif is_broken and hasattr(wrapper, "reducer"):
            torch_private.renew_reducer(wrapper, *wrapper._build_params_for_reducer())


def _rebuilds_buckets(wrapper: Any) -> bool:
    if not hasattr(wrapper, "reducer") or getattr(wrapper, "_use_python_reducer", False):
        return False
    return bool(wrapper.static_graph or not wrapper.find_unused_parameters)


def _broadcasts_buffers(wrapper: Any) -> bool:
    fields = vars(wrapper)  # The releases of torch differ in its name.
    return bool(fields.get("forward_sync_buffers", fields.get("broadcast_buffers")))


class _Buckets:
    """Watches the first backward pass that DDP reduces, as DDP itself does."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._parameters, self._sparse = wrapper._build_params_for_reducer()
        self._ready: dict[int, None] = {}
        self._order: list[int] = []
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, index))
            for index, parameter in enumerate(self._parameters)
        ]

    def order(self) -> list[int]:
        """The parameters' indices as their gradients became ready. Empty before the first step."""
        if self._ready and not self._order:
            unused = dict.fromkeys(range(len(self._parameters)))
            self._settle(list(self._ready | unused))
        return self._order

    def lay_out(self, order: list[int]) -> None:
        """Replaces the reducer by one that has seen the gradients arrive in ``order``.

        A reducer can only be told that they arrived in the order of its list of parameters.
        """
        if len(order) != len(self._parameters):
            return
        self._settle(order)
        parameters = [self._parameters[index] for index in order]
        sparse = [self._sparse[index] for index in order]
        torch_private.rebuild_reducer(self._wrapper, parameters, sparse)

    def rewind(self, *, is_broken: bool) -> None:
        """A first step that is made again must have the first layout again."""
        if not self._order:
            self._ready.clear()
            torch_private.renew_reducer(self._wrapper, self._parameters, self._sparse)
        elif is_broken:
            self.lay_out(self._order)

    def _note(self, index: int, _: torch.Tensor) -> None:
        if self._wrapper.require_forward_param_sync:  # It is false after a pass under ``no_sync``.
            self._ready.setdefault(index)

    def _settle(self, order: list[int]) -> None:
        self._order = order
        for hook in self._hooks:
            hook.remove()


@dataclass(slots=True)
class _Constant:
    """A buffer that has not changed so far."""

    stamp: tuple[int, int] | None  # None once it has moved although the values had not.
    checksum: int


class _Buffers:
    """Copies the buffers that have ever changed, and only watches the others.

    A tensor's version counter tells of most changes at no cost. It misses writes through ``.data``,
    so the values are also compared at the 1st, 2nd, 4th, 8th and so on capture.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._places = {
            f"{prefix}.{key}".replace("_orig_mod.", ""): (owner, key)
            for prefix, owner in module.named_modules()
            for key in owner._buffers
        }
        self._constant = {
            name: _Constant(_stamp(buffer := owner._buffers[key]), _checksum(buffer))
            for name, (owner, key) in self._places.items()
            if not isinstance(owner, _NormBase)
        }
        self._captures = 0
        self._marked: list[tuple[list[tuple[str, torch.Tensor]], torch.Tensor]] = []

    def statistics(self) -> list[torch.Tensor]:
        owned = (
            o._buffers.get(key) for o, key in self._places.values() if isinstance(o, _NormBase)
        )
        return [buffer for buffer in owned if buffer is not None]

    def mark(self) -> None:
        """Until the first capture, any buffer may be one that changes."""
        groups: dict[object, list[tuple[str, torch.Tensor]]] = {}
        for name, (owner, key) in self._places.items():
            may_change = name not in self._constant or not self._captures
            if may_change and _is_plain(buffer := owner._buffers.get(key)):
                groups.setdefault((buffer.dtype, buffer.device), []).append((name, buffer))
        with torch.no_grad():
            self._marked = [
                (group, torch.cat([each.ravel() for _, each in group])) for group in groups.values()
            ]

    def rewind(self) -> None:
        for group, joined in self._marked:
            values = joined.split([buffer.numel() for _, buffer in group])
            for (name, buffer), value in zip(group, values, strict=True):
                owner, key = self._places[name]
                if getattr(owner._buffers.get(key), "shape", None) != buffer.shape:
                    continue  # A cache that has grown, and whose length the module has noted.
                if not buffer.ravel().equal(value):  # A graph that holds it must stay usable.
                    buffer.data.copy_(value.view_as(buffer))
                owner._buffers[key] = buffer

    def capture(self) -> dict[str, Any]:
        self._captures += 1
        self._notice_changes(compare_all=self._captures.bit_count() == 1)
        changing = {
            name: buffer
            for name, (owner, key) in self._places.items()
            if name not in self._constant and _is_plain(buffer := owner._buffers.get(key))
        }
        if not changing:
            return {}
        layout = [(name, each.dtype, tuple(each.shape)) for name, each in changing.items()]
        parts = [_bytes_of(buffer) for buffer in changing.values()]
        joined = torch.cat([part.to(parts[0].device) for part in parts])  # One copy from the GPU.
        return {_LAYOUT: layout, _VALUES: joined.cpu().numpy().tobytes()}

    def restore(self, saved: dict[str, Any]) -> None:
        start = 0
        for name, dtype, shape in saved.get(_LAYOUT, []):
            value = torch.empty(shape, dtype=dtype)
            data = saved[_VALUES][start : start + value.nbytes]
            _bytes_of(value).numpy()[:] = memoryview(data)
            start += value.nbytes
            if name not in self._places:
                continue
            self._constant.pop(name, None)
            owner, key = self._places[name]
            live = owner._buffers.get(key)
            if live is not None and (live.shape, live.dtype) == (value.shape, dtype):
                live.detach().copy_(value)
            else:
                like = live if live is not None else next(owner.parameters(), value)
                owner._buffers[key] = value.to(like.device)

    def _notice_changes(self, *, compare_all: bool) -> None:
        for name, constant in list(self._constant.items()):
            owner, key = self._places[name]
            buffer = owner._buffers.get(key)
            moved = constant.stamp is not None and constant.stamp != _stamp(buffer)
            if (moved or compare_all) and _checksum(buffer) != constant.checksum:
                del self._constant[name]
            elif moved and self._captures > 1:  # Loading moves it once, and a broadcast always may.
                constant.stamp = None
            elif moved:
                constant.stamp = _stamp(buffer)


def _is_plain(buffer: Any) -> bool:
    return (
        type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and not (buffer.is_meta or buffer.is_quantized)
    )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _stamp(buffer: Any) -> tuple[int, int]:
    return id(buffer), buffer._version if _is_plain(buffer) and not buffer.is_inference() else 0


def _checksum(buffer: Any) -> int:
    if not _is_plain(buffer):
        return 0
    return xxhash.xxh3_64_intdigest(_bytes_of(buffer).cpu().numpy().data)
