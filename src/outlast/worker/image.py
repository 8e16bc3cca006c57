"""A state at one step, as trees of plain values and a table of named tensors."""

from dataclasses import dataclass, field
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.core.values import Metrics
from outlast.worker import codec, tensors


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
    bulk: "Bulk | None" = None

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


@dataclass(eq=False)
class Bulk:
    """An image of the modules and the optimizers' moments alone. They are nearly all the tensors,
    and the same ones in every step, so later images begin from it."""

    signature: object  # It has the ids of tensors, which ``image`` keeps alive.
    image: Image
    names: dict[tuple[int, bool], str] = field(default_factory=dict)  # By id, and being PerRank.
    trees: dict[str, Any] = field(default_factory=dict)


def _interchangeable(one: torch.Tensor, other: torch.Tensor) -> bool:
    if tensors.is_sharded(one) or tensors.is_sharded(other):
        return False
    return one.shape == other.shape and one.dtype == other.dtype and one.device == other.device
