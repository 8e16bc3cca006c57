"""Turns a live state into a ``FlatState``.

Every commit does this while a GPU has little or nothing queued, so it must be fast.
"""

import dataclasses
import itertools
import operator
from typing import Any

import msgspec
import torch

from outlast.checkpoints.shards import Field
from outlast.worker.fields import codec, kinds, optimizers
from outlast.worker.fields.declaration import Declaration
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.state.flat_state import GRADIENTS, FlatState, LayoutCache, ModuleCache
from outlast.worker.state.state_fields import StateFields

_LOOSE = ":parameters."
_TABLES = [field.name for field in dataclasses.fields(FlatState) if callable(field.default_factory)]


def flatten(
    state_fields: StateFields, step: int, rank: int, before: FlatState | None = None
) -> FlatState:
    """The result refers to the live tensors. Those that ``before`` had are not checked again."""
    values, per_rank = state_fields.values, state_fields.per_rank
    kind_of = {name: kinds.kind_of(value) for name, value in values.items()}
    earlier = before.module_caches if before else {}
    module_caches = {
        n: _module_cache(n, values[n], earlier.get(n)) for n, k in kind_of.items() if k == "module"
    }
    states = {
        n: module_caches[n].state if n in module_caches else _state(state_fields, n, k)
        for n, k in kind_of.items()
    }
    weights_of = {name: module_cache.weights for name, module_cache in module_caches.items()}
    groups = {n: optimizers.groups(values[n]) for n, k in kind_of.items() if k == "optimizer"}
    owned = {id(p) for each in groups.values() for group in each for p in group["params"]}
    for weights in weights_of.values():  # Frozen layers do not change either.
        if not owned.isdisjoint(map(id, weights)):
            owned.update(id(weight) for weight in weights if not weight.requires_grad)

    found = {
        n: module_caches[n].signature if n in module_caches else _layout_signature(states[n], k)
        for n, k in kind_of.items()
    }
    cached = {name: each for name, each in found.items() if each is not None}
    signature = (
        owned,
        [(name, name in per_rank, kind_of[name], each) for name, each in cached.items()],
    )
    cache = before.cache if before else None
    if cache is None or cache.signature != signature:
        cache = LayoutCache(signature, FlatState(step, rank))
        encoder = _Encoder(cache.flat, owned, before)
        for name in cached:
            encoder.begin(name, kind_of[name], private=name in per_rank)
            if kind_of[name] == "optimizer":
                cache.trees[name] = encoder.read(states[name]["state"], f"{name}.state")
            else:
                cache.trees[name] = encoder.read(states[name], name)

    flat = FlatState(step, rank, **{name: getattr(cache.flat, name).copy() for name in _TABLES})
    flat.cache, flat.module_caches, encoder = cache, module_caches, _Encoder(flat, owned, before)
    flat.partition, flat.masks, trees = state_fields.partition, state_fields.masks, {}
    for name, kind in kind_of.items():
        state = states[name]
        if name in cached:
            known = codec.Encoded(cache.trees[name])
            state = state | {"state": known} if kind == "optimizer" else known
        encoder.begin(name, kind, private=name in per_rank)
        trees[name] = encoder.read(state, name)
    for name, kind in kind_of.items():
        item = Field(kind, trees[name])
        encoder.begin(name, kind, private=name in per_rank)
        if (declared := state_fields.declared.get(name)) is not None:
            item = _with_extras(item, name, values[name], declared, encoder, weights_of)
        if kind == "optimizer":
            master_copies = declared.master_copies if declared else {}
            members = [encoder.members(group["params"], master_copies) for group in groups[name]]
            item = msgspec.structs.replace(item, members=members)
        (flat.own if name in per_rank else flat.shared)[name] = item
    _read_gradients(state_fields, encoder)
    return flat


def has_changed(state_fields: StateFields, flat: FlatState) -> bool:
    """Whether a plain value may have changed since ``flat``, or a tensor has been replaced."""
    saved = flat.fields
    if state_fields.values.keys() != saved.keys() - {GRADIENTS}:
        return True
    for name, value in state_fields.values.items():
        kind, private = saved[name].kind, name in flat.own
        if kind in ("module", "optimizer"):
            now, then = _fingerprint(state_fields, name, value, kind), flat.fingerprints.get(name)
            if now is not then and (kind == "module" or now != then):
                return True
        elif kinds.kind_of(value) != kind or saved[name].tree != codec.encode(
            _state(state_fields, name, kind),
            name,
            lambda _, tensor: flat.names.get((id(tensor), private), ""),  # noqa: B023
        ):
            return True
    return False


def note_fingerprints(state_fields: StateFields, flat: FlatState) -> None:
    """Records what ``has_changed`` compares modules and optimizers with."""
    for name, item in flat.fields.items():
        if attributes := state_fields.declared[name].attributes if item.kind == "module" else None:
            flat.fingerprints[name] = attributes.changed
        elif item.kind == "optimizer":
            flat.fingerprints[name] = _fingerprint(
                state_fields, name, state_fields.values[name], item.kind
            )


def unnamed(flat: FlatState, field: str) -> list[torch.Tensor]:
    """The parameters that this field trains and no state dict holds."""
    return [t for name, t in flat.tensors.items() if name.startswith(field + _LOOSE)]


def _fingerprint(state_fields: StateFields, name: str, value: Any, kind: str) -> object:
    if kinds.kind_of(value) != kind:
        return object()
    if kind == "module":
        attributes = state_fields.declared[name].attributes
        return attributes and attributes.read(value)
    groups = [{**group, "params": len(group["params"])} for group in value.param_groups]
    return id(value), len(value.state), groups


def _module_cache(name: str, module: torch.nn.Module, before: ModuleCache | None) -> ModuleCache:
    """Avoids walking a module's tree, which would otherwise take most of a commit's time."""
    if before is not None and before.module is module and before.tables is not None:
        keys, entries = _entries(before.tables)
        if keys == before.keys and all(map(operator.is_, entries, before.entries)):
            return before
    state = kinds.read(name, module, "module")
    # A module that could not be cached once is not examined again.
    uncacheable = before is not None and before.module is module and before.tables is None
    tables = None if uncacheable else torch_private.state_tables(torch_private.unwrap(module))
    weights = list(module.parameters())
    return ModuleCache(
        module, state, weights, _layout_signature(state, "module"), tables, *_entries(tables or [])
    )


def _entries(tables: list[dict[Any, Any]]) -> tuple[list[Any], list[Any]]:
    filled, chain = list(filter(None, tables)), itertools.chain.from_iterable
    return list(chain(filled)), list(chain(map(dict.values, filled)))


def _state(state_fields: StateFields, name: str, kind: str) -> Any:
    if name in state_fields.unapplied:
        return state_fields.unapplied[name]
    return kinds.read(name, state_fields.values[name], kind)


def _with_extras(
    item: Field,
    name: str,
    value: Any,
    declared: Declaration,
    encoder: "_Encoder",
    weights_of: dict[str, list[torch.Tensor]],
) -> Field:
    """Adds the extras: what training changes in a field, and its state dict leaves out."""
    if declared.attributes is None and declared.gradients is None:
        return Field(
            item.kind,
            item.tree,
            settings=declared.original_settings,
            overwritten=declared.overwritten,
        )
    flat, private, extra = encoder.flat, encoder.private, {}
    if declared.attributes is not None and (changed := declared.attributes.read(value)):
        extra["attributes"] = encoder.read(changed, f"{name}:attributes")
    trained = enumerate(declared.trained(value))
    loose = {
        i: p
        for i, p in trained
        if (id(p), private) not in flat.names and not flat.name_of(p, private)
    }
    if loose:  # A module's own state_dict may give copies, which have other ids.
        held = {id(weight) for weights in weights_of.values() for weight in weights}
        loose = {
            index: parameter for index, parameter in loose.items() if id(parameter) not in held
        }
    if loose:
        extra["parameters"] = encoder.read(loose, f"{name}:parameters")
        flat.weights.update(flat.names[id(parameter), private] for parameter in loose.values())
    inner = {} if torch_private.is_zero(value) else declared.inner(value)
    hidden = {path: optimizers.read(each) for path, each in inner.items() if _is_hidden(each, flat)}
    if hidden:
        extra["optimizers"] = encoder.read(hidden, f"{name}:optimizers")
    gradients = declared.gradients
    return Field(
        item.kind,
        item.tree,
        extra=extra,
        settings=declared.original_settings,
        in_loop=declared.attributes.in_loop if declared.attributes else [],
        wrapped=declared.attributes.wrapped if declared.attributes else None,
        habits=gradients.habits_to_save() if gradients else {},
        zeroed=[flat.name_of(p, private) or "" for p in gradients.zeroed()] if gradients else [],
        overwritten=declared.overwritten,
    )


def _is_hidden(optimizer: Any, flat: FlatState) -> bool:
    """Whether its wrapper's state dict leaves its moments out. True while it has no moments."""
    entry: dict[str, Any] = next(iter(optimizer.state.values()), {})
    moments = [item for item in entry.values() if isinstance(item, torch.Tensor)]
    return not (moments and flat.name_of(moments[0], False))


def _read_gradients(state_fields: StateFields, encoder: "_Encoder") -> None:
    # An invariant job's are the same on all ranks, so a survivor passes them on after its rollback.
    flat, alike = encoder.flat, state_fields.is_invariant
    kept = {
        name: parameter.grad
        for declared in state_fields.declared.values()
        if declared.gradients is not None
        and (declared.gradients.kept or (alike and declared.gradients.came_back))
        for parameter in declared.gradients.parameters()
        if parameter.grad is not None and (name := flat.name_of(parameter, False))
    }
    if kept:  # Under ``no_sync``, each rank has its own.
        private = not all(map(tensors.is_sharded, kept.values())) or not flat.private.isdisjoint(
            kept
        )
        private &= not alike
        encoder.begin(GRADIENTS, "value", private=private)
        (flat.own if private else flat.shared)[GRADIENTS] = Field(
            "value", encoder.read(kept, GRADIENTS)
        )


def _layout_signature(state: Any, kind: str) -> object:
    """Determines the encoding of a module or of an optimizer's moments.

    None unless all are tensors.
    """
    if kind == "module" and isinstance(state, dict):
        keys: list[Any] = list(state)
        items = list(state.values())
    elif kind == "optimizer" and type(state) is dict and type(state.get("state")) is dict:
        moments = state["state"]
        if not all(type(entry) is dict for entry in moments.values()):
            return None
        keys = [list(moments), list(map(list, moments.values()))]
        items = [item for entry in moments.values() for item in entry.values()]
    else:
        return None
    if not all(issubclass(each, torch.Tensor) for each in set(map(type, items))):
        return None
    return keys, list(map(id, items)), [item.is_cpu for item in items]


class _Encoder:
    """Encodes values, and registers their tensors in a flat state."""

    def __init__(self, flat: FlatState, owned: set[int], before: FlatState | None) -> None:
        self.flat, self._owned = flat, owned
        self._before = before or flat

    def begin(self, field: str, kind: str, *, private: bool) -> None:
        self._field, self.private = field, private
        self._moments = f"{field}.state." if kind == "optimizer" else "\0"

    def read(self, value: Any, path: str) -> Any:
        return codec.encode(value, path, self._put)

    def members(self, parameters: list[torch.Tensor], master_copies: dict[int, str]) -> list[str]:
        flat, private = self.flat, self.private
        names = [
            flat.names.get((id(p), private)) or flat.name_of(p, private) or _LOOSE
            for p in parameters
        ]
        # The name of a parameter that no state dict holds is only its position.
        return [
            name
            if _LOOSE not in name
            else f"={master_copies[id(p)]}"
            if id(p) in master_copies
            else ""
            for name, p in zip(names, parameters, strict=True)
        ]

    def _put(self, path: str, tensor: torch.Tensor) -> str:
        flat, before = self.flat, self._before
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()
        while name in flat.field_of:
            name += "'"
        flat.field_of[name] = self._field
        first = flat.names.setdefault((id(tensor), self.private), name)
        if first != name:
            flat.aliases[name] = first
            return first
        known = before.live.get(name, before.tensors.get(name)) is tensor
        if not known:
            tensors.check_savable(tensor, path)
        flat.tensors[name] = tensor
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._owned:
            flat.weights.add(name)
        if id(tensor) in self._owned or path.startswith(self._moments):
            flat.owned.add(name)
        if self.private:
            flat.private.add(name)
        if (before.sharded or not known) and tensors.is_sharded(tensor):
            flat.sharded.add(name)
        return name
