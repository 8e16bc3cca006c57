"""A state at one step, as trees of plain values and a table of named tensors."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from outlast.checkpoints.shards import Field
from outlast.protocol.values import Metrics
from outlast.worker.fields import codec
from outlast.worker.pytorch import tensors
from outlast.worker.state.partition import Partition

GRADIENTS = "outlast-gradients"  # A field of Outlast's own. No State can have that name.
_WHOLE = Partition()


@dataclass(eq=False)
class FlatState:
    """Tensor names are the same on every rank. A save adds the rank to those of per-rank fields."""

    step: int
    rank: int
    shared: dict[str, Field] = field(default_factory=dict)
    own: dict[str, Field] = field(default_factory=dict)  # The PerRank fields.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Further names of tied tensors.
    field_of: dict[str, str] = field(default_factory=dict)  # By a tensor's name or alias.
    names: dict[tuple[int, bool], str] = field(default_factory=dict)  # By id, and whether PerRank.
    live: dict[str, torch.Tensor] = field(default_factory=dict)  # The originals of copied tensors.
    fingerprints: dict[str, object] = field(default_factory=dict)  # See ``flattening.has_changed``.
    module_caches: dict[str, "ModuleCache"] = field(default_factory=dict)
    # Sets of names.
    weights: set[str] = field(default_factory=set)
    owned: set[str] = field(default_factory=set)  # Only an optimizer's step changes these.
    private: set[str] = field(default_factory=set)  # In PerRank fields.
    sharded: set[str] = field(default_factory=set)
    copied: set[str] = field(default_factory=set)  # Private copies. The others are live.
    masks: dict[str, torch.Size] = field(default_factory=dict)  # Weights built with an infinity.
    # What the step reported.
    metrics: Metrics = field(default_factory=dict)
    recorded: dict[str, Any] = field(default_factory=dict)
    # Whether the ranks compare digests of it. Not if the code after the loop changed it, since that
    # often runs on rank 0 alone.
    compared: bool = True
    cache: "LayoutCache | None" = None
    partition: Partition = _WHOLE

    @property
    def fields(self) -> dict[str, Field]:
        return self.shared | self.own

    @property
    def replicated(self) -> set[str]:
        """Tensors that any rank can supply. Buffers and plain values always come from rank 0."""
        return (self.weights | self.owned) - self.private - self.sharded

    def reported(self, step: int) -> tuple[Metrics, dict[str, Any]]:
        """The given and the recorded metrics of that step, if it is this one."""
        return (self.metrics, self.recorded) if step == self.step else ({}, {})

    def name_of(self, tensor: torch.Tensor, private: bool) -> str | None:
        """The name of a live tensor.

        PerRank and shared fields may refer to each other's tensors.
        """
        return self.names.get((id(tensor), private)) or self.names.get((id(tensor), not private))

    def layout_key(self) -> object:
        """A cheap value that is equal for two flat states with the same tensor names and shapes."""
        known = len(self.cache.flat.tensors) if self.cache else 0
        rest = itertools.islice(reversed(self.tensors.items()), len(self.tensors) - known)
        return self.cache, list(self.shared), [(name, tensor.shape) for name, tensor in rest]

    def must_be_finite(self, name: str) -> bool:
        """Other buffers and values may well hold an infinity, in a mask say."""
        statistics = name.endswith((".running_mean", ".running_var"))
        return statistics or name in self.weights or name in self.owned

    def may_be_infinite(self, name: str) -> bool:
        """A mask may, and so may an optimizer's copy of it, which is known only by its shape."""
        if name in self.weights or not self.masks:
            return name in self.masks
        return self.tensors[name].shape in self.masks.values()

    def copy(self, names: set[str], spare: "FlatState | None") -> None:
        """Replaces these live tensors by copies, reusing the memory of ``spare`` where it fits."""
        with torch.no_grad():
            for name in names - self.copied:
                live = self.live[name] = self.tensors[name]
                old = spare.tensors.get(name) if spare and name in spare.copied else None
                if old is not None and _interchangeable(old, live):
                    self.tensors[name] = old.copy_(live)
                else:
                    self.tensors[name] = live.detach().clone()
        self.copied |= names

    def outdated(self, live: "FlatState") -> set[str]:
        """The names of the copied tensors whose live originals have changed."""
        kept = self.copied & live.tensors.keys()
        return self.copied - {n for n in kept if tensors.equal(self.tensors[n], live.tensors[n])}

    def values(self, saved: dict[str, Field]) -> dict[str, Any]:
        """Decodes fields for loading. The result shares no memory with the private copies."""
        made: dict[str, torch.Tensor] = {}

        def get(name: str, _device: str) -> torch.Tensor:
            if name not in made:
                tensor = self.tensors[name].detach()
                made[name] = tensor.clone() if name in self.copied else tensor
            return made[name]

        return codec.decode_fields(saved, get)


class ModuleCache(NamedTuple):
    """A module's state dict and weights, valid as long as its ``tables`` have the same entries."""

    module: torch.nn.Module
    state: Any
    weights: list[Any]
    signature: object
    tables: list[dict[Any, Any]] | None
    keys: list[Any]
    entries: list[Any]


@dataclass(eq=False)
class LayoutCache:
    """A flat state of only the modules and the optimizers' moments.

    Those are nearly all the tensors, and they are the same objects in every step, so each later
    flat state starts from this one.
    """

    signature: object  # It holds the ids of tensors, which ``flat`` keeps alive.
    flat: FlatState
    trees: dict[str, Any] = field(default_factory=dict)


def _interchangeable(one: torch.Tensor, other: torch.Tensor) -> bool:
    if tensors.is_sharded(one) or tensors.is_sharded(other):
        return False
    return one.shape == other.shape and one.dtype == other.dtype and one.device == other.device
