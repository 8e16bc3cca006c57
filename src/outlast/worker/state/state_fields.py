"""The fields of a ``State``, and what Outlast knows about them."""

import os
from typing import Any, NamedTuple

import torch

from outlast.checkpoints.shards import Resize
from outlast.worker.fields import kinds
from outlast.worker.fields.attributes import Attributes
from outlast.worker.fields.declaration import Declaration
from outlast.worker.state.flat_state import FlatState
from outlast.worker.state.partition import Partition


class InitialDigest(NamedTuple):
    """Checksums of a field as one rank's script built it."""

    identity: int  # If this differs between ranks, they are not replicas.
    values: int
    random_state: int  # Of torch's generator, once the script had built the state.
    is_module: bool
    meshes: int = 0  # Of the ranks that its DTensors lie on.


class StateFields:
    """Kept apart from ``State``, so that these attributes cannot clash with users' field names."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        self.step = 0
        # The values that ``State()`` was given. A load writes into these tensors in place.
        self.originals: dict[str, Any] = {}
        self.declared: dict[str, Declaration] = {}
        self.declared_weights: set[str] = set()
        self.masks: dict[str, torch.Size] = {}  # The weights that were built with an infinity.
        self.initial_digests: dict[str, InitialDigest] = {}
        # Modules whose first weights differed between ranks although the ranks were seeded alike.
        self.built_by_rank: set[str] = set()
        self.unlike: set[str] = set()  # Modules whose parameters differ between ranks of a stage.
        self.partition = Partition()
        # A copy of the whole state as the script built it, while the first step may be made again.
        self.as_built: FlatState | None = None
        # A copy of the PerRank fields that hold no weights, as the script built them.
        self.initial_per_rank: FlatState | None = None
        # Fields that were found to differ between ranks. The control thread updates this, so it is
        # always replaced as a whole, and never changed in place.
        self.differing: dict[str, Resize] = {}
        self.reduced: set[int] = set()  # The ids of the weights that DDP keeps alike in the stage.
        # States that were loaded into a data loader which shows them only once it is iterated.
        self.unapplied: dict[str, Any] = {}
        self.exported = False  # The code after the loop has changed the state's structure.

    def attributes(self) -> list[Attributes]:
        return [each.attributes for each in self.declared.values() if each.attributes is not None]

    def data_meshes(self) -> dict[str, Any]:
        """The ``mesh`` of each field that is a ``Data``, or None where it has none."""
        found = {name: v for name, v in self.values.items() if hasattr(type(v), "_outlast_mesh")}
        return {name: value._outlast_mesh for name, value in found.items()}

    @property
    def is_invariant(self) -> bool:
        """Whether a field is a ``Data(invariant=True)``."""
        return any(self.values[name]._outlast_invariant for name in self.data_meshes())

    def device(self) -> torch.device:
        """The modules' device. Without modules, this rank's GPU if it has one."""
        found = [
            tensor.device
            for value in self.values.values()
            for tensor in kinds.parameters(value, kinds.kind_of(value))
        ]
        if found:
            return next((device for device in found if device.type == "cuda"), found[0])
        return default_device()


def default_device() -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.is_available() and local_rank < torch.cuda.device_count():
        return torch.device("cuda", local_rank)
    return torch.device("cpu")
