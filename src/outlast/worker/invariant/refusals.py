"""Finds what would make an invariant job depend on its number of workers, and refuses it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from outlast.errors import StateError
from outlast.worker.fields import codec, kinds
from outlast.worker.invariant.parameters import Parameters
from outlast.worker.pytorch import checksums, tensors, torch_private
from outlast.worker.state.state_fields import StateFields

LEFT_EARLY = (
    "the loop left step.batches early. With Data(invariant=True) the gradient is added up when that"
    " loop ends, so it must run to its end"
)
OUTSIDE = (
    "this step's backward passes all ran outside the loop over step.batches. With"
    " Data(invariant=True) only that loop adds up the ranks' gradients"
)
STEPPED_INSIDE = (
    "an optimizer steps or the State is committed inside the loop over step.batches. With"
    " Data(invariant=True) the gradient is complete only after that loop"
)
COLLECTIVE = (
    "a collective runs inside the loop over step.batches. With Data(invariant=True) a micro-batch"
    " cannot depend on what other ranks compute at that moment"
)
UNLIKE_GRADIENTS = (
    "the ranks have different gradients before the loop over step.batches, which"
    " Data(invariant=True) does not add up. Compute them inside that loop, or resume from a step"
    " that ended with an update"
)


def refuse(what: str, advice: str) -> StateError:
    return StateError(f"{what}, so Data(invariant=True) cannot give the same bits. {advice}")


def check_fields(state_fields: StateFields, named: dict[torch.Tensor, str]) -> None:
    whole = "It needs the whole model on every worker"
    for name, value in state_fields.values.items():
        if name in state_fields.data_meshes() and not value._outlast_invariant:
            raise refuse(f"State field {name!r} is a Data without that option", "Give it to all")
        own = name in state_fields.per_rank or name in state_fields.differing
        if own and isinstance(value, torch.nn.Module):
            raise refuse(f"State field {name!r} differs between the ranks", whole)
    for tensor, name in named.items():
        if tensors.is_sharded(tensor):
            raise refuse(f"{name} is sharded", whole)
        if torch.nn.parameter.is_lazy(tensor):
            raise refuse(f"{name} is not initialized", "Call the model once before training")
    if state_fields.partition.stages > 1:
        raise refuse("the ranks hold different parts of the model", whole)


def check_device(parameters: Parameters, numbers: Iterable[int], device: torch.device) -> None:
    for number in numbers:
        if (found := parameters.tensors[number].device) != device:
            what = f"{parameters.names[number]} is on {found}, and the model on {device}"
            raise refuse(what, "Train on one device in each worker")


class ChangeCheck:
    """A field that a micro-batch changes would depend on which ones the rank has computed."""

    def __init__(self, state_fields: StateFields, parameters: Parameters) -> None:
        self._fields, self._parameters = state_fields, parameters
        self._buffers = list(_persistent_buffers(state_fields))
        self._before: dict[str, object] = {}
        self._versions: list[int] = []
        self._earlier: dict[int, torch.Tensor] = {}
        self._thorough = False

    def begin(self, earlier: dict[int, torch.Tensor], *, thorough: bool) -> None:
        """``earlier`` are the gradients that were set aside, to which a CUDA graph would write.

        ``thorough`` also reads objects, and every byte of the tensors that are no weights.
        """
        self._earlier, self._thorough = earlier, thorough
        self._before = self._marks()
        self._versions = torch_private.versions(self._parameters.tensors)

    def end(self) -> None:
        versions = torch_private.versions(self._parameters.tensors)
        now, self._earlier = self._marks(), {}
        if now == self._before and versions == self._versions:
            return
        weights = zip(self._parameters.names, versions, self._versions, strict=True)
        changed = [name for name, one, other in weights if one != other]
        changed += [name for name, mark in now.items() if mark != self._before.get(name)]
        for path, module, _, key in self._buffers:
            if path in changed and key in ("running_mean", "num_batches_tracked"):
                raise refuse(
                    f"{path.rpartition('.')[0]} is a {type(module).__name__} whose statistics"
                    " depend on which samples a rank has seen",
                    "Use GroupNorm or LayerNorm, eval mode, or track_running_stats=False",
                )
        if changed:
            raise refuse(
                f"{changed[0]} changes inside the loop over step.batches",
                "Change it after that loop, where step.totals has the sums of step.record",
            )

    def _marks(self) -> dict[str, object]:
        marks: dict[str, object] = {
            path: self._mark(path, table[key])
            for path, _, table, key in self._buffers
            if table.get(key) is not None
        }
        for number, gradient in self._earlier.items() if self._thorough else ():
            path = f"the earlier gradient of {self._parameters.names[number]}"
            marks[path] = self._mark(path, gradient)
        for name, value in self._fields.values.items():
            kind = kinds.kind_of(value)
            if name not in self._fields.per_rank and (
                kind == "value" or (kind == "object" and self._thorough)
            ):
                marks[name] = codec.encode(kinds.read(name, value, kind), name, self._mark)
        return marks

    def _mark(self, _path: str, tensor: torch.Tensor) -> str:
        if self._thorough and tensor.layout == torch.strided:
            return checksums.read(checksums.checksum(tensor)).hex()
        return f"{id(tensor)} {torch_private.version(tensor)}"


def _persistent_buffers(
    state_fields: StateFields,
) -> Iterator[tuple[str, torch.nn.Module, dict[str, Any], str]]:
    for name, value in state_fields.values.items():
        if isinstance(value, torch.nn.Module):
            for path, module in torch_private.unwrap(value).named_modules(prefix=name):
                table, transient = torch_private.buffers(module)
                yield from ((f"{path}.{k}", module, table, k) for k in table if k not in transient)
