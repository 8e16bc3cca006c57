"""Any picklable tree with tensors as a snapshot, for workers that have no ``State``.

Such a snapshot only passes from a job's workers to their successors, and is never stored.
"""

import io
import pickle
from collections.abc import Collection
from typing import Any

import torch

from outlast.checkpoints.shards import Field
from outlast.protocol.messages import FromMemory
from outlast.worker.fields import codec
from outlast.worker.pytorch import tensors, torch_private
from outlast.worker.snapshot import load_plan
from outlast.worker.snapshot.peer_transfer import Exchange
from outlast.worker.snapshot.restore import SnapshotReader
from outlast.worker.state.flat_state import FlatState

_LABEL, _TREE = "label", "tree"


def flatten(
    tree: Any,
    label: int,
    step: int,
    rank: int,
    trained: Collection[int],
    copied: Collection[torch.Size],
) -> FlatState:
    """It copies no tensor. ``trained`` has the storage ids of those that all ranks have alike.

    The ranks share those out among their parts, and they must be finite. Part 0 has all the rest,
    of which those with a shape in ``copied`` are taken for copies of weights, which must be finite.
    """
    flat = FlatState(step, rank, compared=False)
    found: list[torch.Tensor] = []
    numbers: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple[int, bool] | None:
            if type(value) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(value):
                return None
            if id(value) not in numbers:
                numbers[id(value)] = len(found)
                found.append(value)
            return numbers[id(value)], isinstance(value, torch.nn.Parameter)

    def put(_path: str, tensor: torch.Tensor) -> str:
        # Ranks may differ in their other tensors, which so must not shift the shared ones' names.
        shared = torch_private.storage_id(tensor) in trained
        name = f"trained.{len(flat.owned)}" if shared else f"other.{len(flat.tensors)}"
        flat.tensors[name], flat.field_of[name] = tensor.detach(), _TREE
        if shared:
            flat.owned.add(name)
        elif tensor.shape in copied and tensor.numel() > 1:
            flat.weights.add(name)
            flat.private.add(name)
        return name

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(tree)
    skeleton = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
    flat.shared[_LABEL] = Field("value", label)
    flat.shared[_TREE] = Field("value", codec.encode([*found, skeleton], _TREE, put))
    return flat


def restore(source: FromMemory, buffers: dict[int, str], label: int) -> Any:
    """Returns the tree with its tensors on the CPU, or None if it has another label.

    Every rank of the default process group calls it at the same time.
    """
    reader = SnapshotReader(Exchange(), source, buffers)
    saved = reader.layouts[0].contents.shared
    if saved[_LABEL].tree != label:
        return None
    plan = load_plan.LoadPlan(reader.layouts, lambda piece, _: load_plan.new_tensor(piece, ""), {})
    *found, skeleton = plan.decode(saved)[_TREE]
    reader.fetch(plan.reads)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: tuple[int, bool]) -> torch.Tensor:
            tensor: torch.Tensor = found[key[0]]
            return torch.nn.Parameter(tensor, tensor.is_floating_point()) if key[1] else tensor

    return Unpickler(io.BytesIO(skeleton.numpy())).load()


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return plain and tensors.can_hold(tensor.dtype)
