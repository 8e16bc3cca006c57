"""Records the structure of a state as the script built it, and refuses later changes to it."""

import functools

import torch

from outlast.errors import StateError
from outlast.worker.fields import kinds, optimizers
from outlast.worker.fields.declaration import PARAMETERS, Declaration, shapes_of, type_of
from outlast.worker.fields.gradients import Gradients
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.state.flat_state import GRADIENTS, FlatState
from outlast.worker.state.flattening import flatten
from outlast.worker.state.state_fields import StateFields

_HOW = (
    "A new process could not load that, since it has the State as the script builds it."
    " Build the State with everything that training will use"
)


def declare(state_fields: StateFields, rank: int) -> None:
    """Call it once, before the state is first loaded or trained."""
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
        declared[name].master_copies = _match_master_copies(
            [p for p in parameters if id(p) not in held], weights
        )
    # If no optimizer holds a module's own weights, the script copies their gradients to master
    # copies, so they are tracked with the module.
    optimized = {id(parameter) for parameters in trained.values() for parameter in parameters}
    for name, each in declared.items():
        if trained[name]:
            each.gradients = Gradients(functools.partial(_trained, state_fields, name))
        elif each.kind == "module" and (not optimized or optimized - held):
            rest = [p for p in values[name].parameters() if id(p) not in optimized]
            each.gradients = Gradients(rest.copy)
    _declare_tensors(state_fields, flatten(state_fields, 0, rank))


def _declare_tensors(state_fields: StateFields, flat: FlatState) -> None:
    for name, item in flat.fields.items():
        if item.kind == "optimizer":
            declared = state_fields.declared[name]
            declared.members = item.members
            declared.settings[PARAMETERS] = f"{optimizers.checksum(item.members):x}"
    state_fields.declared_weights = set(flat.weights)
    small = {name: item for name, item in flat.own.items() if item.kind in ("value", "object")}
    names = {name for name in flat.tensors if flat.field_of[name] in small}
    first = FlatState(0, flat.rank, own=small, tensors={name: flat.tensors[name] for name in names})
    first.copy(names, None)
    state_fields.initial_per_rank = first


def check_kinds(state_fields: StateFields) -> None:
    """Raises ``StateError`` if a field has become a type that a new process could not load."""
    for name, value in state_fields.values.items():
        declared = state_fields.declared.get(name)
        if value is state_fields.originals.get(name, state_fields) and declared:
            continue
        was_plain = declared is None or declared.kind == "value"
        if (
            kinds.kind_of(value) == "value"
            if was_plain
            else declared and type_of(value) is declared.type
        ):
            continue
        was = "absent" if declared is None else f"a {declared.type.__name__}"
        now = type_of(value).__name__
        raise StateError(f"State field {name!r} has become a {now}, and was {was} at first. {_HOW}")


def check_structure(state_fields: StateFields, flat: FlatState) -> None:
    """Raises ``StateError`` if a module or an optimizer has tensors that it lacked at first."""
    for name, item in flat.fields.items():
        if name == GRADIENTS or item.kind in ("value", "object"):
            continue
        declared = state_fields.declared[name]
        if item.kind == "module":
            shapes = shapes_of(name, state_fields.values[name])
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


def _trained(state_fields: StateFields, name: str) -> list[torch.Tensor]:
    return state_fields.declared[name].trained(state_fields.values[name])


def _match_master_copies(
    copies: list[torch.Tensor], weights: dict[str, torch.Tensor]
) -> dict[int, str]:
    """Names each master copy after the only weight that has the same values, if there is one."""

    def head(tensor: torch.Tensor, dtype: torch.dtype) -> object:
        return tensor.shape, dtype, repr(tensors.local(tensor).flatten()[:16].to(dtype).tolist())

    # Grouped by field, and the first field wins: an EMA of the model has the same values, and is
    # normally declared after it.
    by_head: dict[object, dict[str, list[str]]] = {}
    for name, weight in weights.items() if copies else ():
        by_field = by_head.setdefault(head(weight, weight.dtype), {})
        by_field.setdefault(name.partition(".")[0], []).append(name)
    master_copies = {}
    for copy in copies:
        for dtype in {weight.dtype for weight in weights.values()}:
            names = next(iter(by_head.get(head(copy, dtype), {}).values()), [])
            if len(names) == 1:
                master_copies[id(copy)] = names[0]
    return master_copies
