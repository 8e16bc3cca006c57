"""The state of a module that its state dict leaves out.

That is ``requires_grad``, train and eval modes, numbers such as a dropout rate, and non-persistent
tensors.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, cast

import torch

from outlast.checkpoints.shards import Field
from outlast.worker.pytorch import tensors, torch_private

_SCALARS = (bool, int, float, str)
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_MODULE_KEYS = vars(torch.nn.Module()).keys() - {"training"}
_KEPT_BYTES = 16 * 2**20


class _Slot(NamedTuple):
    path: str
    module: torch.nn.Module
    table: dict[str, Any]  # The module's attributes, or its buffers.
    key: str
    saved_anyway: bool  # It is in the state dict.
    default: Any = None  # The class attribute of that name.


class Attributes:
    """Remembers each attribute's initial value, and reports those that have changed."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._initial: dict[str, Any] = {}
        self._bind(module)
        self._initial_contents = {
            path: tensor.detach().cpu().clone()
            for path, tensor in self._transient.items()
            if tensor.nbytes <= _KEPT_BYTES
        }
        self._written: set[str] = set()  # Tensors that no longer have their first contents.
        self._counters: set[str] = set()
        self._rises: dict[str, int] = {}
        # The weights that needed no gradient when DDP last wrapped the module.
        self.wrapped: list[str] | None = None
        self._flags_restored: list[bool] | None = None
        self.changed: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}
        self._at_loop: list[Any] | None = None
        self.in_loop: list[str] = []  # Paths that the loop itself has changed.
        self.frozen = False  # Set after the loop: later changes are not part of training.

    def settings(self) -> dict[str, Any]:
        pairs = zip(self._paths, self._now, strict=True)
        return {path: value for path, value in pairs if type(value) is float}

    def read(self, module: torch.nn.Module) -> dict[str, Any]:
        """The changed attributes. It returns the same dict object until another one changes."""
        if self.frozen:
            return self.changed
        before, versions = self._now, self._versions
        if module is not self._module:
            self._bind(module)
            self._at_loop, self.changed = self._now, self._differences()
            return self.changed
        self._refresh()
        if versions != self._versions or any(map(operator.is_not, before, self._now)):
            self._note_writes(before, versions)
            self._note_counters(before)
            self.changed = self._differences()
        return self.changed

    def write(self, module: torch.nn.Module, saved: dict[str, Any], item: Field) -> None:
        """Sets the attributes in ``saved``, and resets all others to their initial values."""
        self.frozen = False
        first = {
            path: self._initial_contents.get(path, self._initial[path])
            for path in self.read(module)
        }
        self._set(first | saved)
        self._written = {path for path, value in saved.items() if torch.is_tensor(value)}
        self._at_loop, self.in_loop = None, item.in_loop
        self._restored = {path: saved[path] for path in item.in_loop if path in saved}
        self._counters |= {path for path, value in saved.items() if type(value) is int}
        self.wrapped, self._flags_restored = item.wrapped, self._flags()
        self._refresh()
        self.changed = self._differences()

    def begin_loop(self, *, resumed: bool) -> None:
        """Sets again what the loop had set, which the function's first lines may have undone."""
        if self._at_loop is None:
            self._set(self._restored if resumed else {})
            self.read(self._module)
            self._at_loop = self._now

    @contextlib.contextmanager
    def wrapping(self, weights: set[int]) -> Iterator[None]:
        """Surrounds DDP's wrapping of the weights with these ids.

        DDP reduces the weights that need a gradient at that moment. A wrapper that is made only
        because of a failure must reduce the same ones as its predecessor, even if the loop has
        frozen half of a GAN since.
        """
        flags, paths = self._flags(), self._paths[len(self._slots) :]
        ours = not weights.isdisjoint(map(id, self._parameters))
        if ours and self.wrapped is not None and flags == self._flags_restored:
            untrained = set(self.wrapped)
            self._set({path: path not in untrained for path in paths if path in self.changed})
        elif ours:
            self.wrapped = [path for path, flag in zip(paths, flags, strict=True) if not flag]
        try:
            yield
        finally:
            self._set(dict(zip(paths, flags, strict=True)))

    def _flags(self) -> list[bool]:
        return list(map(_REQUIRES_GRAD, self._parameters))

    def _bind(self, module: torch.nn.Module) -> None:
        self._module = module
        inner = torch_private.unwrap(module)
        self._slots = [slot for name, part in inner.named_modules() for slot in _slots(name, part)]
        self._sizes = {id(part): _size(part) for part in inner.modules()}
        self._tables = [slot.table for slot in self._slots]
        self._keys = [slot.key for slot in self._slots]
        self._defaults = [slot.default for slot in self._slots]
        named = dict(inner.named_parameters())
        self._parameters = list(named.values())
        self._paths = [slot.path for slot in self._slots] + [f"{n}.requires_grad" for n in named]
        self._index = {path: index for index, path in enumerate(self._paths)}
        # An alias of a weight, as spectral_norm leaves one, must never be written to.
        kept = [slot.table[slot.key] for slot in self._slots if slot.saved_anyway]
        storages = {
            torch_private.storage_id(t) for t in (*self._parameters, *kept) if t is not None
        }
        values: dict[str, Any] = {slot.path: slot.table.get(slot.key) for slot in self._slots}
        self._transient: dict[str, torch.Tensor] = {
            path: value
            for path, value in values.items()
            if _is_plain_tensor(value) and torch_private.storage_id(value) not in storages
        }
        self._refresh()
        self._initial_values = list(map(self._initial.setdefault, self._paths, self._now))

    def _refresh(self) -> None:
        self._now: list[Any] = list(map(dict.get, self._tables, self._keys, self._defaults))
        self._now += map(_REQUIRES_GRAD, self._parameters)
        self._versions = torch_private.versions(list(self._transient.values()))

    def _note_writes(self, before: list[Any], versions: list[int]) -> None:
        """Ignores a tensor that was replaced by an equal one, as a move to a device does."""
        for path, old, new in zip(self._transient, versions, self._versions, strict=True):
            index, first = self._index[path], self._initial_contents.get(path)
            value = self._now[index]
            suspect = path not in self._written and (old != new or before[index] is not value)
            if suspect and not (
                first is not None and _is_like(first, value) and tensors.equal(first, value)
            ):
                self._written.add(path)

    def _note_counters(self, before: list[Any]) -> None:
        """A number that rises by one, or twice by the same amount, is a counter."""
        for index in _changed_indices(before, self._now):
            if type(before[index]) is type(self._now[index]) is int:
                path, rise = self._paths[index], self._now[index] - before[index]
                if rise in (1, self._rises.get(path)):
                    self._counters.add(path)
                self._rises[path] = rise

    def _differences(self) -> dict[str, Any]:
        now, paths = self._now, self._paths
        if self._at_loop is not None:
            moved = {
                paths[i] for i in _changed_indices(self._at_loop, now) if type(now[i]) in _SCALARS
            }
            self.in_loop = sorted(moved.union(self.in_loop))
        listed = {self._index[p] for p in (*self._written, *self.in_loop) if p in self._index}
        changed = sorted(listed.union(_changed_indices(self._initial_values, now)))
        slots = {index: self._slots[index] for index in changed if index < len(self._slots)}
        caches = {
            id(s.module) for i, s in slots.items() if not _is_like(self._initial_values[i], now[i])
        }
        return {
            paths[index]: now[index]
            for index in changed
            if index not in slots or self._is_restorable(slots[index], now[index], caches)
        }

    def _is_restorable(self, slot: _Slot, value: Any, caches: set[int]) -> bool:
        if slot.saved_anyway or not _is_like(self._initial[slot.path], value):
            return False
        if isinstance(value, torch.Tensor):
            return slot.path in self._written
        if type(value) is float or slot.key == "training" or slot.path in self._counters:
            return True
        # A flag or a length may describe a cache or a hook, which a new process would not have.
        if slot.key.startswith("_") and type(value) is not int:
            return False
        return id(slot.module) not in caches and _size(slot.module) == self._sizes[id(slot.module)]

    def _set(self, values: dict[str, Any]) -> None:
        for path, value in values.items():
            if (index := self._index.get(path)) is None or not _is_like(self._initial[path], value):
                continue
            if index >= len(self._slots):
                self._parameters[index - len(self._slots)].requires_grad_(value)
                continue
            table, key = self._tables[index], self._keys[index]
            if not isinstance(value, torch.Tensor):
                table[key] = value
            elif table.get(key) is self._transient.get(path) and 0 not in table[key].stride():
                table[key].copy_(value)
            else:
                table[key] = value.to(getattr(table.get(key), "device", None), copy=True)


def _slots(name: str, module: torch.nn.Module) -> Iterator[_Slot]:
    prefix, table = f"{name}." if name else "", vars(module)
    for key, value in table.items():
        tracked = value is None or type(value) in _SCALARS or type(value) is torch.Tensor
        if tracked and key not in _MODULE_KEYS:
            yield _Slot(prefix + key, module, table, key, False)
    for key, default in _class_numbers(cast(Hashable, type(module))).items():
        if key not in table:
            yield _Slot(prefix + key, module, table, key, False, default)
    buffers, transient = torch_private.buffers(module)
    for key in buffers:
        yield _Slot(prefix + key, module, buffers, key, key not in transient)


@functools.cache
def _class_numbers(kind: Any) -> dict[str, Any]:
    own = [base for base in reversed(kind.__mro__) if base not in torch.nn.Module.__mro__]
    pairs = (pair for base in own for pair in vars(base).items())
    return {k: v for k, v in pairs if type(v) in (int, float) and not k.startswith("__")}


def _size(module: torch.nn.Module) -> int:
    """It grows when a module adds an attribute, a hook, a child, or an entry to a container."""
    values = (
        v
        for key, v in vars(module).items()
        if key not in _class_numbers(cast(Hashable, type(module)))
    )
    return sum(1 + (len(v) if isinstance(v, dict | list) else 0) for v in values)


def _changed_indices(before: list[Any], now: list[Any]) -> list[int]:
    others = itertools.compress(itertools.count(), map(operator.is_not, before, now))
    return [
        i for i in others if {type(before[i]), type(now[i])} - set(_SCALARS) or before[i] != now[i]
    ]


def _is_like(first: Any, value: Any) -> bool:
    """Whether a value can take the place of the script's, in a process that has not trained."""
    if isinstance(first, torch.Tensor) and _is_plain_tensor(value):
        return bool((first.shape, first.dtype) == (value.shape, value.dtype))
    return type(first) in _SCALARS and type(value) in _SCALARS


def _is_plain_tensor(value: Any) -> bool:
    dense = type(value) is torch.Tensor and value.layout == torch.strided
    return (
        dense
        and tensors.can_hold(value.dtype)
        and not (value.requires_grad or value.is_meta or value.is_inference())
    )
