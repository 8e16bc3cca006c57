"""The norm of many tensors in one pass, which a GPU computes without being waited for."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from outlast.worker.pytorch import meshes, tensors, torch_private


class Norm:
    """The Euclidean norm of this rank's data. It is not finite if any element is not.

    Finite elements give an infinite norm only from about 1e19 on, where Adam overflows too.
    """

    def __init__(self, values: Iterable[torch.Tensor], *, whole: bool = False) -> None:
        """With ``whole``, DTensors count with all their shards, and all their ranks must call."""
        self._parts: list[torch.Tensor] = []
        self._events: list[torch.cuda.Event] = []
        groups: dict[object, list[torch.Tensor]] = defaultdict(list)
        spread: dict[object, Any] = {}
        for value in values:
            if type(value) is torch.Tensor and not value.is_sparse:
                groups[value.device, value.dtype].append(value)
            elif tensors.is_sharded(value):
                key = meshes.sharding(value), value.dtype
                spread[key] = value
                groups[key].append(torch_private.local_tensor(value))
            else:
                dense = value.coalesce().values() if value.is_sparse else value
                groups[dense.device, dense.dtype].append(dense)
        with torch.no_grad():
            for name, group in groups.items():
                part = _norm(group)
                self._add(_over_shards(part, spread[name]) if whole and name in spread else part)

    @property
    def ready(self) -> bool:
        return all(event.query() for event in self._events)

    def read(self) -> float:
        """Waits for the GPU, unless it is ``ready``."""
        for event in self._events:
            event.synchronize()
        return math.hypot(*map(torch.Tensor.item, self._parts))

    def _add(self, part: torch.Tensor) -> None:
        if part.is_cuda:
            stream = torch.cuda.current_stream(part.device)
            part = part.to("cpu", non_blocking=True)  # Into pinned memory.
            self._events.append(stream.record_event())
        self._parts.append(part)


def is_capturing() -> bool:
    """Whether GPU work is being recorded into a CUDA graph, which a ``Norm`` would ruin."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _norm(group: list[torch.Tensor]) -> torch.Tensor:
    first = group[0]
    if first.element_size() == 1:
        group = [each.float() for each in group]
    # bfloat16 has the range of float32, and on a CPU the conversion would triple the cost.
    narrow = first.dtype == torch.float16 or (first.dtype == torch.bfloat16 and first.is_cuda)
    each = torch_private.norms(group, torch.float32 if narrow else None)
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(each), dtype=torch.float64)
    return norm


def _over_shards(norm: torch.Tensor, like: Any) -> torch.Tensor:
    mesh, square = like.device_mesh, norm.square()
    if mesh.get_coordinate() is not None:
        for dimension, placement in enumerate(like.placements):
            if not placement.is_replicate() and mesh.size(dimension) > 1:
                dist.all_reduce(square, group=mesh.get_group(dimension))
    return square.sqrt()
