"""A state at one step, as trees of plain values and a table of named tensors."""

from dataclasses import dataclass, field
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.core.values import Metrics
from outlast.errors import StateError
from outlast.worker import codec, fields, tensors
from outlast.worker.state import Holdings


@dataclass(eq=False)
class Image:
    step: int
    rank: int
    shared: dict[str, Field] = field(default_factory=dict)
    own: dict[str, Field] = field(default_factory=dict)  # The PerRank fields.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Further names of tied tensors.
    # Sets of names.
    weights: set[str] = field(default_factory=set)
    owned: set[str] = field(default_factory=set)  # Only an optimizer's step changes these.
    private: set[str] = field(default_factory=set)  # In PerRank fields.
    sharded: set[str] = field(default_factory=set)
    copied: set[str] = field(default_factory=set)  # The image's own; the rest are the live ones.
    # What the step reported.
    metrics: Metrics = field(default_factory=dict)
    recorded: dict[str, Any] = field(default_factory=dict)

    @property
    def replicated(self) -> set[str]:
        """Tensors that any rank can supply. Buffers and plain values are rank 0's to give."""
        return (self.weights | self.owned) - self.private - self.sharded

    def must_be_finite(self, name: str) -> bool:
        """Other buffers and values may well hold an infinity, in a mask say."""
        statistics = name.endswith((".running_mean", ".running_var"))
        return statistics or name in self.weights or name in self.owned

    def copy(self, names: set[str], spare: "Image | None") -> None:
        """Makes these tensors the image's own, in the memory of an older image where it fits."""
        with torch.no_grad():
            for name in names - self.copied:
                live = self.tensors[name]
                old = spare.tensors.get(name) if spare and name in spare.copied else None
                if old is not None and _interchangeable(old, live):
                    self.tensors[name] = old.copy_(live)
                else:
                    self.tensors[name] = live.detach().clone()
        self.copied |= names

    def equals(self, live: "Image") -> bool:
        """Whether the tensors that this image has copied are still as they were."""
        return all(
            torch.equal(*(tensors.as_bytes(tensors.local(i.tensors[name])) for i in (self, live)))
            for name in self.copied
        )

    def values(self, saved: dict[str, Field]) -> dict[str, Any]:
        """Fields for a state to take over. They share no memory with the image's own copies."""
        made: dict[str, torch.Tensor] = {}

        def get(name: str, _device: str) -> torch.Tensor:
            if name not in made:
                tensor = self.tensors[name].detach()
                made[name] = tensor.clone() if name in self.copied else tensor
            return made[name]

        return {name: codec.decode(item.tree, get) for name, item in saved.items()}


def survey(holdings: Holdings, step: int, rank: int, before: Image | None = None) -> Image:
    """An image that copies no tensor yet. Tensors that ``before`` had are not checked again."""
    image = Image(step, rank)
    kinds = {name: fields.kind_of(value) for name, value in holdings.values.items()}
    owned = {
        id(parameter)
        for name, kind in kinds.items()
        if kind == "optimizer"
        for parameter in fields.parameters(holdings.values[name], kind)
    }
    weights_of = {
        n: list(holdings.values[n].parameters()) for n, k in kinds.items() if k == "module"
    }
    for weights in weights_of.values():  # A trained model's frozen layers keep still too.
        if any(id(weight) in owned for weight in weights):
            owned.update(id(weight) for weight in weights if not weight.requires_grad)
    before = before or Image(step, rank)
    names: dict[tuple[int, bool], str] = {}
    trees: dict[str, Any] = {}
    private, state_prefix = False, "\0"

    def put(path: str, tensor: torch.Tensor) -> str:
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()
        while name in image.tensors or name in image.aliases:
            name += "'"
        first = names.setdefault((id(tensor), private), name)
        if first != name:
            image.aliases[name] = first
            return first
        known = before.tensors.get(name) is tensor
        if not known:
            tensors.check_savable(tensor, path)
        image.tensors[name] = tensor
        if name in before.weights if known else isinstance(tensor, torch.nn.Parameter):
            image.weights.add(name)
        if id(tensor) in owned or path.startswith(state_prefix):
            image.owned.add(name)
        if private:
            image.private.add(name)
        elif (before.sharded or not known) and tensors.is_sharded(tensor):
            image.sharded.add(name)
        return name

    for name, kind in kinds.items():
        private = name in holdings.per_rank
        path = f"{name}.rank{rank}" if private else name
        state_prefix = f"{path}.state." if kind == "optimizer" else "\0"
        trees[name] = codec.encode(fields.read(holdings.values[name], kind), path, put)
    for name, kind in kinds.items():
        value, private = holdings.values[name], name in holdings.per_rank
        groups = value.param_groups if kind == "optimizer" else []
        members = [[names.get((id(p), private), "") for p in group["params"]] for group in groups]
        frozen = [
            names.get((id(p), private), "") for p in weights_of.get(name, []) if not p.requires_grad
        ]
        (image.own if private else image.shared)[name] = Field(kind, trees[name], members, frozen)
    return image


def arrange(holdings: Holdings, saved: dict[str, Field], *, exactly: bool) -> None:
    """Gives optimizers the parameter groups that training had added by the time of a save.

    Within one launch the script has not changed, so then it is matched ``exactly``: later groups
    go, and the same layers are frozen.
    """
    live = survey(holdings, 0, 0)
    for name, item in saved.items():
        if name not in live.shared or live.shared[name].kind != item.kind:
            continue
        value, members = holdings.values[name], live.shared[name].members
        if item.kind == "module" and exactly and live.shared[name].frozen != item.frozen:
            frozen = {id(live.tensors.get(weight)) for weight in item.frozen}
            for weight in value.parameters():
                weight.requires_grad_(id(weight) not in frozen)
        if members == item.members[: len(members)]:
            for added in item.members[len(members) :]:
                if all(weight in live.weights for weight in added):
                    value.add_param_group(
                        {"params": [live.tensors[w].requires_grad_() for w in added]}
                    )
        elif exactly and item.members == members[: len(item.members)]:
            del value.param_groups[len(item.members) :]


def check_fields(holdings: Holdings, saved: dict[str, Field], values: dict[str, Any]) -> None:
    """Plain values may come and go between a checkpoint and a script; other fields must match."""
    for name, item in saved.items():
        live = holdings.values.get(name)
        kind = fields.kind_of(live)
        if kind != item.kind:
            here = f"a {kind}" if name in holdings.values else "absent"
            raise StateError(f"{name} is a {item.kind} there and {here} here")
        fields.check(name, live, kind, values[name])


def assign(holdings: Holdings, saved: dict[str, Field], values: dict[str, Any]) -> None:
    for name, item in saved.items():
        live = holdings.values.get(name)
        in_place = live is holdings.originals.get(name) or isinstance(live, torch.nn.Parameter)
        holdings.values[name] = fields.write(live, item.kind, values[name], in_place=in_place)


def _interchangeable(one: torch.Tensor, other: torch.Tensor) -> bool:
    if tensors.is_sharded(one) or tensors.is_sharded(other):
        return False
    return one.shape == other.shape and one.dtype == other.dtype and one.device == other.device
