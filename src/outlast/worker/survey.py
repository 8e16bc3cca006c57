"""Reads a state into an image. Every commit does it, while a GPU has little or nothing queued."""

import dataclasses
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.worker import codec, fields, tensors
from outlast.worker.image import Bulk, Image
from outlast.worker.state import Holdings


def survey(holdings: Holdings, step: int, rank: int, before: Image | None = None) -> Image:
    """An image that copies no tensor yet. Tensors that ``before`` had are not checked again."""
    values, per_rank = holdings.values, holdings.per_rank
    kinds = {name: fields.kind_of(value) for name, value in values.items()}
    states = {name: fields.read(values[name], kind) for name, kind in kinds.items()}
    paths = {name: f"{name}.rank{rank}" if name in per_rank else name for name in kinds}
    weights_of = {n: list(values[n].parameters()) for n, k in kinds.items() if k == "module"}
    owned = {
        id(parameter)
        for name, kind in kinds.items()
        if kind == "optimizer"
        for parameter in fields.parameters(values[name], kind)
    }
    for weights in weights_of.values():  # A trained model's frozen layers keep still too.
        if not owned.isdisjoint(map(id, weights)):
            owned.update(id(weight) for weight in weights if not weight.requires_grad)

    found = {name: _bulk_of(states[name], kind) for name, kind in kinds.items()}
    bulks = {name: bulk for name, bulk in found.items() if bulk is not None}
    signature = owned, [(paths[name], kinds[name], bulk) for name, bulk in bulks.items()]
    bulk = before.bulk if before else None
    if bulk is None or bulk.signature != signature:
        bulk = Bulk(signature, Image(step, rank))
        reader = _Reader(bulk.image, bulk.names, owned, before)
        for name in bulks:
            path, state = paths[name], states[name]
            if kinds[name] == "optimizer":
                path, state = f"{path}.state", state["state"]
            bulk.trees[name] = reader.read(state, path, paths[name], kinds[name], name in per_rank)

    image, names = _extensible(bulk.image, step, rank), dict(bulk.names)
    image.bulk, reader = bulk, _Reader(image, names, owned, before)
    trees = {}
    for name, kind in kinds.items():
        state = states[name]
        if name in bulks:
            known = codec.Encoded(bulk.trees[name])
            state = state | {"state": known} if kind == "optimizer" else known
        trees[name] = reader.read(state, paths[name], paths[name], kind, name in per_rank)
    for name, kind in kinds.items():
        private = name in per_rank
        groups = values[name].param_groups if kind == "optimizer" else []
        members = [[names.get((id(p), private), "") for p in group["params"]] for group in groups]
        frozen = [
            names.get((id(p), private), "") for p in weights_of.get(name, []) if not p.requires_grad
        ]
        (image.own if private else image.shared)[name] = Field(kind, trees[name], members, frozen)
    return image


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


def _extensible(image: Image, step: int, rank: int) -> Image:
    tables = (field.name for field in dataclasses.fields(image) if callable(field.default_factory))
    return Image(step, rank, **{name: getattr(image, name).copy() for name in tables})


class _Reader:
    """Encodes values, and enters their tensors into an image."""

    def __init__(
        self,
        image: Image,
        names: dict[tuple[int, bool], str],
        owned: set[int],
        before: Image | None,
    ) -> None:
        self._image, self._names, self._owned = image, names, owned
        self._before = before or Image(image.step, image.rank)
        self._private, self._moments = False, "\0"

    def read(self, value: Any, path: str, field_path: str, kind: str, private: bool) -> Any:
        self._private = private
        self._moments = f"{field_path}.state." if kind == "optimizer" else "\0"
        return codec.encode(value, path, self._put)

    def _put(self, path: str, tensor: torch.Tensor) -> str:
        image, before = self._image, self._before
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()
        while name in image.tensors or name in image.aliases:
            name += "'"
        first = self._names.setdefault((id(tensor), self._private), name)
        if first != name:
            image.aliases[name] = first
            return first
        known = before.tensors.get(name) is tensor
        if not known:
            tensors.check_savable(tensor, path)
        image.tensors[name] = tensor
        if name in before.weights if known else isinstance(tensor, torch.nn.Parameter):
            image.weights.add(name)
        if id(tensor) in self._owned or path.startswith(self._moments):
            image.owned.add(name)
        if self._private:
            image.private.add(name)
        elif (before.sharded or not known) and tensors.is_sharded(tensor):
            image.sharded.add(name)
        return name
