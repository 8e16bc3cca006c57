"""Each field as the script declared it. A new process has only that to load a save into."""

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch

from outlast.errors import StateError
from outlast.worker.checks import leaves
from outlast.worker.comm import tensors, torch_private
from outlast.worker.state import fields, nested, objects, optimizers
from outlast.worker.state.attributes import Attributes
from outlast.worker.state.flat_state import GRADIENTS, FlatState
from outlast.worker.state.gradients import Gradients

if TYPE_CHECKING:
    from outlast.worker.state.container import StateFields

PARAMETERS = "(parameters)"  # Among an optimizer's settings: a checksum of their names.
_HOW = (
    "A new process could not load that, since it has the State as the script builds it."
    " Build the State with everything that training will use"
)


class Declaration:
    def __init__(self, name: str, value: Any, others: Collection[Any]) -> None:
        self.kind = fields.kind_of(value)
        self.type = _type_of(value)
        self.attributes = Attributes(value) if self.kind == "module" else None
        self.shapes = _shapes(name, value) if self.kind == "module" else {}
        self.blank = objects.blank(value) if self.kind == "object" else None
        self.members: optimizers.Members = []
        self.settings = self.current_settings(name, value)
        self.first_settings = self.settings  # Those that the run began with.
        self.overwritten = False  # Some rank's first weights were replaced by rank 0's.
        self.twins: dict[int, str] = {}  # By id: the weight that a master copy is a copy of.
        self.gradients: Gradients | None = None
        self._others = others  # All the fields, as they are at any time.
        self._searched: Any = None
        self._inner: dict[str, Any] = {}

    def inner(self, value: Any) -> dict[str, Any]:
        """By path: the optimizers inside the field that are no fields themselves."""
        if value is not self._searched and self.kind != "value":
            self._searched = value
            self._inner = {
                path: item
                for path, item in nested.inside(value, self._others)
                if fields.kind_of(item) == "optimizer"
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
        state = getattr(value, "_outlast_settings", None) or fields.read(name, value, self.kind)
        return leaves.settings(state, name)


def declare(state_fields: "StateFields") -> None:
    """Before a state is first loaded or trained."""
    values = state_fields.values
    for name, value in values.items():
        if torch_private.is_zero(value) and torch_private.zero_overlaps(value):
            raise StateError(
                f"State field {name!r} cannot be saved: with overlap_with_ddp=True it steps inside"
                " the backward pass, where no commit can be returned to. Leave that option out"
            )
    declared = {name: Declaration(name, v, values.values()) for name, v in values.items()}
    state_fields.declared = declared
    weights: dict[str, torch.Tensor] = {
        f"{name}.{key}": weight
        for name, value in values.items()
        if declared[name].kind == "module"
        for key, weight in torch_private.unwrap(value).named_parameters()
    }
    held = set(map(id, weights.values()))
    trained = {name: each.trained(values[name]) for name, each in declared.items()}
    for name, parameters in trained.items():
        declared[name].twins = _twins([p for p in parameters if id(p) not in held], weights)
    # Where no optimizer has a module's own weights, the script passes their gradients on.
    optimized = {id(parameter) for parameters in trained.values() for parameter in parameters}
    for name, each in declared.items():
        if trained[name]:
            each.gradients = Gradients(functools.partial(_trained, state_fields, name))
        elif each.kind == "module" and (not optimized or optimized - held):
            rest = [p for p in values[name].parameters() if id(p) not in optimized]
            each.gradients = Gradients(rest.copy)


def note_image(state_fields: "StateFields", image: FlatState) -> None:
    """``image`` is of the state that was just declared."""
    for name, item in image.fields.items():
        if item.kind == "optimizer":
            declared = state_fields.declared[name]
            declared.members = item.members
            declared.settings[PARAMETERS] = f"{optimizers.checksum(item.members):x}"
    state_fields.declared_weights = set(image.weights)
    small = {name: item for name, item in image.own.items() if item.kind in ("value", "object")}
    names = {name for name in image.tensors if image.field_of[name] in small}
    first = FlatState(
        0, image.rank, own=small, tensors={name: image.tensors[name] for name in names}
    )
    first.copy(names, None)
    state_fields.first_own = first


def check_kinds(state_fields: "StateFields") -> None:
    """Raises ``StateError`` if a field has become something that the script's could not load."""
    for name, value in state_fields.values.items():
        declared = state_fields.declared.get(name)
        if value is state_fields.originals.get(name, state_fields) and declared:
            continue
        was_plain = declared is None or declared.kind == "value"
        if (
            fields.kind_of(value) == "value"
            if was_plain
            else declared and _type_of(value) is declared.type
        ):
            continue
        was = "absent" if declared is None else f"a {declared.type.__name__}"
        now = _type_of(value).__name__
        raise StateError(f"State field {name!r} has become a {now}, and was {was} at first. {_HOW}")


def check_structure(state_fields: "StateFields", image: FlatState) -> None:
    """Likewise for a module's tensors and an optimizer's parameters."""
    for name, item in image.fields.items():
        if name == GRADIENTS or item.kind in ("value", "object"):
            continue
        declared = state_fields.declared[name]
        if item.kind == "module":
            shapes = _shapes(name, state_fields.values[name])
            for key in shapes | declared.shapes if shapes != declared.shapes else ():
                now, was = (each.get(key, "absent") for each in (shapes, declared.shapes))
                if now != was:
                    raise StateError(f"{name}.{key} is {now} now, and was {was} at first. {_HOW}")
        known = list(map(sorted, declared.members))
        for group in item.members:
            if sorted(group) not in known and not state_fields.declared_weights.issuperset(group):
                raise StateError(
                    f"State field {name!r} has been given a parameter that no field had at first."
                    f" {_HOW}"
                )


def _trained(state_fields: "StateFields", name: str) -> list[torch.Tensor]:
    return state_fields.declared[name].trained(state_fields.values[name])


def _type_of(value: Any) -> type:
    return type(torch_private.unwrap(value) if isinstance(value, torch.nn.Module) else value)


def _shapes(name: str, module: Any) -> dict[str, str]:
    return {
        key: f"of shape {list(tensor.shape)}"
        + f" and {tensor.dtype}" * isinstance(tensor, torch.nn.Parameter)
        for key, tensor in fields.read(name, module, "module").items()
        if isinstance(tensor, torch.Tensor)
        and not (torch.nn.parameter.is_lazy(tensor) or key.endswith("_extra_state"))
    }


def _twins(copies: list[torch.Tensor], weights: dict[str, torch.Tensor]) -> dict[int, str]:
    """A master copy has no name but that of the one weight which has its values."""

    def head(tensor: torch.Tensor, dtype: torch.dtype) -> object:
        return tensor.shape, dtype, repr(tensors.local(tensor).flatten()[:16].to(dtype).tolist())

    # By the weight's field. An average of the model, which has the same values, comes after it.
    by_head: dict[object, dict[str, list[str]]] = {}
    for name, weight in weights.items() if copies else ():
        by_field = by_head.setdefault(head(weight, weight.dtype), {})
        by_field.setdefault(name.partition(".")[0], []).append(name)
    twins = {}
    for copy in copies:
        for dtype in {weight.dtype for weight in weights.values()}:
            names = next(iter(by_head.get(head(copy, dtype), {}).values()), [])
            if len(names) == 1:
                twins[id(copy)] = names[0]
    return twins
