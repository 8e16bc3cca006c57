"""``State``: everything that training must not lose."""

import os
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, Protocol

import torch

from outlast.core.failures.stragglers import STRAGGLER_BELOW
from outlast.errors import StateError
from outlast.protocol.messages import InitGroup
from outlast.worker.fields import codec, kinds
from outlast.worker.pytorch import tensors
from outlast.worker.state.state_fields import StateFields


class StepLoop(Protocol):
    """What a ``State`` needs from the generation that trains it. ``Steps`` implements it."""

    spec: InitGroup
    device: torch.device
    active: bool

    @property
    def relative_rate(self) -> float | None: ...

    def commit(
        self,
        metrics: Mapping[str, Any] | None,
        *,
        checkpoint: bool,
        rate: float | EllipsisType | None,
        regroup: bool,
    ) -> bool: ...


class PerRank:
    """Marks a field of a ``State`` whose value is each rank's own. It is read without the mark."""

    def __init__(self, value: Any) -> None:
        self.value = value


class State:
    """Everything that training must not lose, read and assigned as attributes.

    A field is a module, an optimizer, anything with ``state_dict`` and ``load_state_dict``, a
    tensor or a plain value.

    After a failure each rank has them as they were at its last ``commit``, but for modules'
    buffers and plain values, where rank 0's win unless they are wrapped in ``PerRank``.
    Read plain values through the state each time: a list or a dict is then a new object.
    """

    __slots__ = ("__weakref__", "_state_fields", "_steps")
    _state_fields: StateFields
    _steps: StepLoop | None

    def __init__(self, /, **fields: Any) -> None:
        object.__setattr__(self, "_state_fields", StateFields())
        bind(self, None)
        for name, value in fields.items():
            setattr(self, name, value)
            value = self._state_fields.originals[name] = self._state_fields.values[name]
            _check_plain(name, value)

    def __getattr__(self, name: str) -> Any:
        if name != "_state_fields" and name in self._state_fields.values:
            return self._state_fields.values[name]
        raise AttributeError(f"this State has no field {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._state_fields.values and (
            hasattr(State, name) or not name.isidentifier()
        ):
            raise StateError(f"a State cannot have a field named {name!r}")
        if isinstance(value, PerRank):
            self._state_fields.per_rank.add(name)
            value = value.value
        self._state_fields.values[name] = value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._state_fields.values]

    def __repr__(self) -> str:
        return f"State(step={self.step}, fields={list(self._state_fields.values)})"

    @property
    def step(self) -> int:
        """The number of commits so far."""
        return self._state_fields.step

    @property
    def rank(self) -> int:
        return int(os.environ.get("RANK", 0)) if self._steps is None else self._steps.spec.rank

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def world_size(self) -> int:
        if self._steps is None:
            return int(os.environ.get("WORLD_SIZE", 1))
        return self._steps.spec.world_size

    @property
    def device(self) -> torch.device:
        return self._state_fields.device() if self._steps is None else self._steps.device

    @property
    def run_id(self) -> str:
        """The same through all the resumes of a run."""
        return "" if self._steps is None else self._steps.spec.run_id

    @property
    def generation(self) -> int:
        """Rises each time the workers form a new group."""
        return 0 if self._steps is None else self._steps.spec.generation

    @property
    def relative_rate(self) -> float | None:
        """This rank's rate divided by the fastest, or None while it has no rate."""
        return None if self._steps is None else self._steps.relative_rate

    @property
    def is_straggler(self) -> bool:
        rate = self.relative_rate
        return rate is not None and rate < STRAGGLER_BELOW

    def commit(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        checkpoint: bool = False,
        rate: float | EllipsisType | None = ...,
        regroup: bool = False,
    ) -> bool:
        """Ends a step: all work that must last comes before it.

        With ``checkpoint``, it returns once this step is durable. If that save fails, training
        goes on, and the result is False. With ``regroup``, the workers form a new group before
        the next step. ``rate`` replaces the measured rate; None means that this rank has none.
        """
        if self._steps is None or not self._steps.active:
            self._state_fields.step += 1
            return not checkpoint
        return self._steps.commit(metrics, checkpoint=checkpoint, rate=rate, regroup=regroup)


def bind(state: State, training: StepLoop | None) -> None:
    object.__setattr__(state, "_steps", training)


def fields_of(state: State) -> StateFields:
    return state._state_fields


def _check_plain(name: str, value: Any) -> None:
    """Only plain values are checked here.

    Other kinds are checked when the function is entered, where their errors can be retried.
    """

    def put(path: str, tensor: torch.Tensor) -> str:
        tensors.check_savable(tensor, path)
        return path

    if kinds.kind_of(value) == "value":
        codec.encode(value, name, put)
