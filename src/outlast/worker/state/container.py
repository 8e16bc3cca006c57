"""``State``: everything that training must not lose."""

import os
from collections.abc import Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import torch

from outlast.core.failures.stragglers import STRAGGLER_BELOW
from outlast.errors import StateError
from outlast.worker.comm import tensors
from outlast.worker.state import codec, fields

if TYPE_CHECKING:
    from outlast.checkpoints.shards import Resize
    from outlast.worker.checks.declarations import Declaration
    from outlast.worker.state.attributes import Attributes
    from outlast.worker.state.flat_state import FlatState
    from outlast.worker.state.per_rank import FirstLook
    from outlast.worker.steps import Steps


class PerRank:
    """Marks a field of a ``State`` whose value is each rank's own. It is read without the mark."""

    def __init__(self, value: Any) -> None:
        self.value = value


class StateFields:
    """What a ``State`` holds, apart from it so that users' field names have the room."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        # What the script declared: these tensors stay in place.
        self.originals: dict[str, Any] = {}
        self.declared: dict[str, Declaration] = {}
        self.declared_weights: set[str] = set()
        self.first_look: dict[str, FirstLook] = {}
        self.first_own: FlatState | None = (
            None  # The PerRank fields that hold no weights, as declared.
        )
        # Fields that were found to differ between ranks. Another thread replaces this dict.
        self.differing: dict[str, Resize] = {}
        self.reduced: set[int] = set()  # The ids of the weights that a DDP of all ranks reduces.
        self.unapplied: dict[str, Any] = {}  # Loaded states that their loader does not show yet.
        self.exported = False  # The code after the loop has rebuilt it.
        self.step = 0
        self.steps: Steps | None = None

    def attributes(self) -> "list[Attributes]":
        return [each.attributes for each in self.declared.values() if each.attributes is not None]

    def device(self) -> torch.device:
        """Where the modules are; with none, this rank's GPU if it can have one."""
        found = [
            tensor.device
            for value in self.values.values()
            for tensor in fields.parameters(value, fields.kind_of(value))
        ]
        if found:
            return next((device for device in found if device.type == "cuda"), found[0])
        return default_device()


def default_device() -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.is_available() and local_rank < torch.cuda.device_count():
        return torch.device("cuda", local_rank)
    return torch.device("cpu")


class State:
    """Modules, optimizers, anything with ``state_dict`` and ``load_state_dict``, tensors and plain
    values, read and assigned as attributes.

    After a failure each rank has them as they were at its last ``commit``, but for modules'
    buffers and plain values, where rank 0's win unless they are wrapped in ``PerRank``.
    Read plain values through the state each
    time: a list or a dict is then a new object.
    """

    __slots__ = ("__weakref__", "_state_fields")
    _state_fields: StateFields

    def __init__(self, /, **fields: Any) -> None:
        object.__setattr__(self, "_state_fields", StateFields())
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
        return int(os.environ.get("RANK", 0)) if self._steps is None else self._steps.form.rank

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def world_size(self) -> int:
        if self._steps is None:
            return int(os.environ.get("WORLD_SIZE", 1))
        return self._steps.form.world_size

    @property
    def device(self) -> torch.device:
        return self._state_fields.device() if self._steps is None else self._steps.device

    @property
    def run_id(self) -> str:
        """The same through all the resumes of a run."""
        return "" if self._steps is None else self._steps.form.run_id

    @property
    def generation(self) -> int:
        """Rises each time the workers form a new group."""
        return 0 if self._steps is None else self._steps.form.generation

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
        """Ends a step: all work that must last comes before it. It waits for no other rank.

        With ``checkpoint``, it returns once this step is durable. If that save fails, training
        goes on, and the result is False. With ``regroup``, the workers form a new group before
        the next step. ``rate`` replaces the measured rate; None means that this rank has none.
        """
        if self._steps is None or not self._steps.active:
            self._state_fields.step += 1
            return not checkpoint
        return self._steps.commit(metrics, checkpoint=checkpoint, rate=rate, regroup=regroup)

    @property
    def _steps(self) -> "Steps | None":
        return self._state_fields.steps


def holdings_of(state: State) -> StateFields:
    return state._state_fields


def _check_plain(name: str, value: Any) -> None:
    """Other kinds are checked on entering the function, where their errors can be retried."""

    def put(path: str, tensor: torch.Tensor) -> str:
        tensors.check_savable(tensor, path)
        return path

    if fields.kind_of(value) == "value":
        codec.encode(value, name, put)
