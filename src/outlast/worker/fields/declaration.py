"""A field as the script built it, which is all that a new process has to load a save into."""

from collections.abc import Collection
from typing import Any

import torch

from outlast.worker.fields import kinds, leaves, nested, objects, optimizers
from outlast.worker.fields.attributes import Attributes
from outlast.worker.fields.gradients import Gradients
from outlast.worker.pytorch import torch_private

PARAMETERS = "(parameters)"  # Among an optimizer's settings: a checksum of their names.


class Declaration:
    def __init__(self, name: str, value: Any, others: Collection[Any]) -> None:
        self.kind = kinds.kind_of(value)
        self.type = type_of(value)
        self.attributes = Attributes(value) if self.kind == "module" else None
        self.shapes = shapes_of(name, value) if self.kind == "module" else {}
        self.initial_vars = objects.initial_vars(value) if self.kind == "object" else None
        self.members: optimizers.Members = []
        self.settings = self.current_settings(name, value)
        self.original_settings = self.settings  # The settings of the run's first launch.
        self.overwritten = False  # Some rank's first weights were replaced by rank 0's.
        self.master_copies: dict[
            int, str
        ] = {}  # By id: the weight that a master copy is a copy of.
        self.gradients: Gradients | None = None
        self._others = others  # A live view of all the fields.
        self._searched: Any = None
        self._inner: dict[str, Any] = {}

    def inner(self, value: Any) -> dict[str, Any]:
        """The optimizers inside the field that are not fields themselves, by path."""
        if value is not self._searched and self.kind != "value":
            self._searched = value
            self._inner = {
                path: item
                for path, item in nested.inside(value, self._others)
                if kinds.kind_of(item) == "optimizer"
            }
        return self._inner

    def optimizers(self, value: Any) -> list[Any]:
        own = [value] if self.kind == "optimizer" else []
        return own + list(self.inner(value).values())

    def trained(self, value: Any) -> list[torch.Tensor]:
        if self.kind == "optimizer" and not self.inner(value):
            return optimizers.parameters(value)
        found = [
            p for optimizer in self.optimizers(value) for p in optimizers.parameters(optimizer)
        ]
        return list(dict.fromkeys(found))

    def current_settings(self, name: str, value: Any) -> dict[str, str]:
        if self.attributes is not None:
            self.attributes.read(value)
            return leaves.settings(self.attributes.settings(), name)
        if self.kind == "optimizer":
            groups = [
                {k: v for k, v in g.items() if "param" not in k} for g in optimizers.groups(value)
            ]
            return leaves.settings({"param_groups": dict(enumerate(groups))}, name)
        state = getattr(value, "_outlast_settings", None) or kinds.read(name, value, self.kind)
        return leaves.settings(state, name)


def type_of(value: Any) -> type:
    return type(torch_private.unwrap(value) if isinstance(value, torch.nn.Module) else value)


def shapes_of(name: str, module: Any) -> dict[str, str]:
    return {
        key: f"of shape {list(tensor.shape)}"
        + f" and {tensor.dtype}" * isinstance(tensor, torch.nn.Parameter)
        for key, tensor in kinds.read(name, module, "module").items()
        if isinstance(tensor, torch.Tensor)
        and not (torch.nn.parameter.is_lazy(tensor) or key.endswith("_extra_state"))
    }
