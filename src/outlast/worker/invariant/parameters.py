"""The parameters of the ``State``, from which each micro-batch's gradient is taken."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash

from outlast.errors import StateError
from outlast.worker.pytorch import checksums, torch_private
from outlast.worker.state.state_fields import StateFields

# A gradient, by the number of each parameter that has one. The tensors are flat and real.
Gradient = dict[int, torch.Tensor]


class Form(NamedTuple):
    """How a parameter's gradient lies in memory. A norm's last bits depend on that."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def length(self) -> int:
        return self.shape.numel() * (1 + self.dtype.is_complex)

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.dtype).as_strided(self.shape, self.strides).detach()


class Parameters:
    """Frozen ones are among them, since a loop may unfreeze one at any moment."""

    def __init__(self, named: dict[torch.Tensor, str], on_gradient: Callable[[int], None]) -> None:
        """``on_gradient`` gets a parameter's number, once a backward pass has added to it."""
        self.tensors, self.names = list(named), list(named.values())
        self.forms = list(map(_form, self.tensors))
        self.arrivals = [0] * len(named)  # How often autograd has added to each, since ``take``.
        self._on_gradient = on_gradient
        self._hooks: dict[int, Any] = {}
        self._made: dict[int, torch.Tensor | None] = {}  # By autograd, and so nobody else's.

    def watch(self) -> None:
        for number, tensor in enumerate(self.tensors):
            if tensor.requires_grad and tensor.is_leaf and number not in self._hooks:
                hook = functools.partial(self._on_accumulated, number)
                self._hooks[number] = tensor.register_post_accumulate_grad_hook(hook)

    def release(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def set_aside(self) -> dict[int, torch.Tensor]:
        """Removes the gradients that the parameters have, and returns them as they are."""
        found = {n: grad for n, t in enumerate(self.tensors) if (grad := t.grad) is not None}
        for number in found:
            self.tensors[number].grad = None
        self.arrivals, self._made = [0] * len(self.tensors), {}
        return found

    def take(self) -> Gradient:
        """Removes a micro-batch's gradient. The caller may write to it."""
        made = self._made
        return {
            number: self.flat(number, gradient, copy=gradient is not made.get(number))
            for number, gradient in self.set_aside().items()
        }

    def flat(self, number: int, gradient: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
        form = self.forms[number]
        if gradient.layout != torch.strided:
            raise StateError(
                f"{self.names[number]} has a sparse gradient, which Data(invariant=True) cannot add"
                " up. Build its layer with sparse=False"
            )
        gradient = gradient.detach()
        if copy or gradient.stride() != form.strides or gradient.is_conj():
            gradient = gradient.new_empty_strided(form.shape, form.strides).copy_(gradient)
        flat = gradient.as_strided((gradient.numel(),), (1,))
        return flat.view(form.dtype.to_real()) if form.dtype.is_complex else flat

    def give(self, total: Gradient, earlier: dict[int, torch.Tensor]) -> None:
        """Adds the total to the gradients that were set aside, as a backward pass would."""
        for number, gradient in earlier.items():
            self.tensors[number].grad = gradient
        with torch.no_grad():
            for number, flat in total.items():
                if number in earlier:
                    earlier[number].add_(self.forms[number].shaped(flat))
                else:
                    self.tensors[number].grad = self.forms[number].shaped(flat)

    def _on_accumulated(self, number: int, tensor: torch.Tensor) -> None:
        self.arrivals[number] += 1
        self._made[number] = tensor.grad
        self._on_gradient(number)


def named_parameters(state_fields: StateFields) -> dict[torch.Tensor, str]:
    """In the same order on all ranks."""
    found: dict[torch.Tensor, str] = {}
    for tensor, name in _parameters(state_fields):
        found.setdefault(tensor, name)
    return {t: name for t, name in found.items() if t.is_floating_point() or t.is_complex()}


def add(left: Gradient, right: Gradient) -> Gradient:
    """Uses both up."""
    if both := left.keys() & right.keys():
        torch_private.add_each([left[n] for n in both], [right[n] for n in both])
    return right | left


def checksum(gradient: Gradient) -> int:
    """It waits for the GPU. There each tensor counts as one row, so that little is read back."""
    digest = xxhash.xxh3_64()
    rows = ((number, each.to_dense().flatten()[None]) for number, each in gradient.items())
    for number, pending in [(number, checksums.checksum(row)) for number, row in rows]:
        digest.update(number.to_bytes(4) + checksums.read(pending))
    return digest.intdigest()


def _parameters(state_fields: StateFields) -> Iterator[tuple[torch.Tensor, str]]:
    fields = sorted(state_fields.values.items())
    for name, value in fields:
        if isinstance(value, torch.nn.Module):
            named = torch_private.unwrap(value).named_parameters(name)
            yield from ((tensor, path) for path, tensor in named)
        elif isinstance(value, torch.Tensor) and value.requires_grad:
            yield value, name
    for name, value in fields:
        if (declared := state_fields.declared.get(name)) is not None:
            yield from ((tensor, f"a parameter of {name}") for tensor in declared.trained(value))


def _form(parameter: torch.Tensor) -> Form:
    strides = torch.empty_like(parameter, device="meta").stride()
    dtype = getattr(parameter, "grad_dtype", None) if parameter.is_leaf else None
    return Form(parameter.shape, strides, dtype or parameter.dtype)
