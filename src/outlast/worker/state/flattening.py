"""Reads a state into an image. Every commit does it, while a GPU has little or nothing queued."""

import dataclasses
import itertools
import operator
from typing import Any

import msgspec
import torch

from outlast.checkpoints.shards import Field
from outlast.worker.checks.declarations import Declaration
from outlast.worker.comm import tensors, torch_private
from outlast.worker.state import codec, fields, optimizers
from outlast.worker.state.container import StateFields
from outlast.worker.state.flat_state import GRADIENTS, FlatState, LayoutCache, Listing

_LOOSE = ":parameters."
_TABLES = [field.name for field in dataclasses.fields(FlatState) if callable(field.default_factory)]


def survey(
    state_fields: StateFields, step: int, rank: int, before: FlatState | None = None
) -> FlatState:
    """An image that copies no tensor yet. Tensors that ``before`` had are not checked again."""
    values, per_rank = state_fields.values, state_fields.per_rank
    kinds = {name: fields.kind_of(value) for name, value in values.items()}
    earlier = before.listings if before else {}
    listings = {
        n: _listing(n, values[n], earlier.get(n)) for n, k in kinds.items() if k == "module"
    }
    states = {
        n: listings[n].state if n in listings else _state(state_fields, n, k)
        for n, k in kinds.items()
    }
    weights_of = {name: listing.weights for name, listing in listings.items()}
    groups = {n: optimizers.groups(values[n]) for n, k in kinds.items() if k == "optimizer"}
    owned = {id(p) for each in groups.values() for group in each for p in group["params"]}
    for weights in weights_of.values():  # A trained model's frozen layers keep still too.
        if not owned.isdisjoint(map(id, weights)):
            owned.update(id(weight) for weight in weights if not weight.requires_grad)

    found = {
        n: listings[n].bulk if n in listings else _bulk_of(states[n], k) for n, k in kinds.items()
    }
    bulks = {name: bulk for name, bulk in found.items() if bulk is not None}
    signature = owned, [(name, name in per_rank, kinds[name], bulk) for name, bulk in bulks.items()]
    bulk = before.bulk if before else None
    if bulk is None or bulk.signature != signature:
        bulk = LayoutCache(signature, FlatState(step, rank))
        reader = _Reader(bulk.image, owned, before)
        for name in bulks:
            reader.begin(name, kinds[name], private=name in per_rank)
            if kinds[name] == "optimizer":
                bulk.trees[name] = reader.read(states[name]["state"], f"{name}.state")
            else:
                bulk.trees[name] = reader.read(states[name], name)

    image = FlatState(step, rank, **{name: getattr(bulk.image, name).copy() for name in _TABLES})
    image.bulk, image.listings, reader = bulk, listings, _Reader(image, owned, before)
    trees = {}
    for name, kind in kinds.items():
        state = states[name]
        if name in bulks:
            known = codec.Encoded(bulk.trees[name])
            state = state | {"state": known} if kind == "optimizer" else known
        reader.begin(name, kind, private=name in per_rank)
        trees[name] = reader.read(state, name)
    for name, kind in kinds.items():
        item = Field(kind, trees[name])
        reader.begin(name, kind, private=name in per_rank)
        if (declared := state_fields.declared.get(name)) is not None:
            item = _completed(item, name, values[name], declared, reader, weights_of)
        if kind == "optimizer":
            twins = declared.twins if declared else {}
            members = [reader.members(group["params"], twins) for group in groups[name]]
            item = msgspec.structs.replace(item, members=members)
        (image.own if name in per_rank else image.shared)[name] = item
    _read_gradients(state_fields, reader)
    return image


def has_moved(state_fields: StateFields, image: FlatState) -> bool:
    """Whether a plain value may have changed since the image, or a tensor been replaced."""
    saved = image.fields
    if state_fields.values.keys() != saved.keys() - {GRADIENTS}:
        return True
    for name, value in state_fields.values.items():
        kind, private = saved[name].kind, name in image.own
        if kind in ("module", "optimizer"):
            now, then = _glance(state_fields, name, value, kind), image.glances.get(name)
            if now is not then and (kind == "module" or now != then):
                return True
        elif fields.kind_of(value) != kind or saved[name].tree != codec.encode(
            _state(state_fields, name, kind),
            name,
            lambda _, tensor: image.names.get((id(tensor), private), ""),  # noqa: B023
        ):
            return True
    return False


def note_glances(state_fields: StateFields, image: FlatState) -> None:
    """For ``has_moved`` to compare with."""
    for name, item in image.fields.items():
        if attributes := state_fields.declared[name].attributes if item.kind == "module" else None:
            image.glances[name] = attributes.switched
        elif item.kind == "optimizer":
            image.glances[name] = _glance(state_fields, name, state_fields.values[name], item.kind)


def unnamed(image: FlatState, field: str) -> list[torch.Tensor]:
    """The parameters that this field trains and no state dict holds."""
    return [t for name, t in image.tensors.items() if name.startswith(field + _LOOSE)]


def _glance(state_fields: StateFields, name: str, value: Any, kind: str) -> object:
    if fields.kind_of(value) != kind:
        return object()
    if kind == "module":
        attributes = state_fields.declared[name].attributes
        return attributes and attributes.read(value)
    groups = [{**group, "params": len(group["params"])} for group in value.param_groups]
    return id(value), len(value.state), groups


def _listing(name: str, module: torch.nn.Module, before: Listing | None) -> Listing:
    """Most of a commit would go to walking the modules, which are the same in nearly every step."""
    if before is not None and before.module is module and before.tables is not None:
        keys, entries = _entries(before.tables)
        if keys == before.keys and all(map(operator.is_, entries, before.entries)):
            return before
    state = fields.read(name, module, "module")
    # A module that could not be listed once is not asked again.
    hopeless = before is not None and before.module is module and before.tables is None
    tables = None if hopeless else torch_private.state_tables(torch_private.unwrap(module))
    weights = list(module.parameters())
    return Listing(
        module, state, weights, _bulk_of(state, "module"), tables, *_entries(tables or [])
    )


def _entries(tables: list[dict[Any, Any]]) -> tuple[list[Any], list[Any]]:
    filled, chain = list(filter(None, tables)), itertools.chain.from_iterable
    return list(chain(filled)), list(chain(map(dict.values, filled)))


def _state(state_fields: StateFields, name: str, kind: str) -> Any:
    if name in state_fields.unapplied:
        return state_fields.unapplied[name]
    return fields.read(name, state_fields.values[name], kind)


def _completed(
    item: Field,
    name: str,
    value: Any,
    declared: Declaration,
    reader: "_Reader",
    weights_of: dict[str, list[torch.Tensor]],
) -> Field:
    """Adds what training changes in a field and its state dict leaves out."""
    if declared.attributes is None and declared.gradients is None:
        return Field(
            item.kind, item.tree, settings=declared.first_settings, overwritten=declared.overwritten
        )
    image, private, extra = reader.image, reader.private, {}
    if declared.attributes is not None and (switched := declared.attributes.read(value)):
        extra["attributes"] = reader.read(switched, f"{name}:attributes")
    trained = enumerate(declared.trained(value))
    loose = {
        i: p
        for i, p in trained
        if (id(p), private) not in image.names and not image.name_of(p, private)
    }
    if loose:  # A module's own state_dict may give copies, which have other ids.
        held = {id(weight) for weights in weights_of.values() for weight in weights}
        loose = {
            index: parameter for index, parameter in loose.items() if id(parameter) not in held
        }
    if loose:
        extra["parameters"] = reader.read(loose, f"{name}:parameters")
        image.weights.update(image.names[id(parameter), private] for parameter in loose.values())
    inner = {} if torch_private.is_zero(value) else declared.inner(value)
    hidden = {
        path: optimizers.read(each) for path, each in inner.items() if _is_hidden(each, image)
    }
    if hidden:
        extra["optimizers"] = reader.read(hidden, f"{name}:optimizers")
    gradients = declared.gradients
    return Field(
        item.kind,
        item.tree,
        extra=extra,
        settings=declared.first_settings,
        in_loop=declared.attributes.in_loop if declared.attributes else [],
        wrapped=declared.attributes.wrapped if declared.attributes else None,
        habits=gradients.habits_to_save() if gradients else {},
        zeroed=[image.name_of(p, private) or "" for p in gradients.zeroed()] if gradients else [],
        overwritten=declared.overwritten,
    )


def _is_hidden(optimizer: Any, image: FlatState) -> bool:
    """Whether its wrapper's state dict leaves its moments out. With none yet, it may."""
    entry: dict[str, Any] = next(iter(optimizer.state.values()), {})
    moments = [item for item in entry.values() if isinstance(item, torch.Tensor)]
    return not (moments and image.name_of(moments[0], False))


def _read_gradients(state_fields: StateFields, reader: "_Reader") -> None:
    image = reader.image
    kept = {
        name: parameter.grad
        for declared in state_fields.declared.values()
        if declared.gradients is not None and declared.gradients.kept
        for parameter in declared.gradients.parameters()
        if parameter.grad is not None and (name := image.name_of(parameter, False))
    }
    if kept:  # Under ``no_sync``, each rank has its own.
        private = not all(map(tensors.is_sharded, kept.values())) or not image.private.isdisjoint(
            kept
        )
        reader.begin(GRADIENTS, "value", private=private)
        (image.own if private else image.shared)[GRADIENTS] = Field(
            "value", reader.read(kept, GRADIENTS)
        )


def _bulk_of(state: Any, kind: str) -> object:
    """What decides the encoding of a module or of an optimizer's moments, if all are tensors."""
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


class _Reader:
    """Encodes values, and enters their tensors into an image."""

    def __init__(self, image: FlatState, owned: set[int], before: FlatState | None) -> None:
        self.image, self._owned = image, owned
        self._before = before or image

    def begin(self, field: str, kind: str, *, private: bool) -> None:
        self._field, self.private = field, private
        self._moments = f"{field}.state." if kind == "optimizer" else "\0"

    def read(self, value: Any, path: str) -> Any:
        return codec.encode(value, path, self._put)

    def members(self, parameters: list[torch.Tensor], twins: dict[int, str]) -> list[str]:
        image, private = self.image, self.private
        names = [
            image.names.get((id(p), private)) or image.name_of(p, private) or _LOOSE
            for p in parameters
        ]
        # The name of a parameter that no state dict holds is only its position.
        return [
            name if _LOOSE not in name else f"={twins[id(p)]}" if id(p) in twins else ""
            for name, p in zip(names, parameters, strict=True)
        ]

    def _put(self, path: str, tensor: torch.Tensor) -> str:
        image, before = self.image, self._before
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()
        while name in image.field_of:
            name += "'"
        image.field_of[name] = self._field
        first = image.names.setdefault((id(tensor), self.private), name)
        if first != name:
            image.aliases[name] = first
            return first
        known = before.live.get(name, before.tensors.get(name)) is tensor
        if not known:
            tensors.check_savable(tensor, path)
        image.tensors[name] = tensor
        if isinstance(tensor, torch.nn.Parameter) or id(tensor) in self._owned:
            image.weights.add(name)
        if id(tensor) in self._owned or path.startswith(self._moments):
            image.owned.add(name)
        if self.private:
            image.private.add(name)
        if (before.sharded or not known) and tensors.is_sharded(tensor):
            image.sharded.add(name)
        return name
