"""Computes the part of a ``Fingerprint`` that covers tensors."""

import math
import zlib
from collections.abc import Callable

import torch

from outlast.worker.pytorch import meshes, tensors

BUCKETS = 61  # A prime, so that no usual row length lines up with it.
_CHUNK = BUCKETS * 2**16


def memory(tensor: torch.Tensor) -> memoryview:
    return tensors.as_memory(tensors.local(tensor).cpu())


def sketch(
    named: dict[str, torch.Tensor], rank: int, digest: Callable[[memoryview], None]
) -> tuple[list[float], float, bool]:
    """The buckets, the sum of squares, and whether they cover only this rank's shards."""
    sharded = any(map(tensors.is_sharded, named.values()))
    buckets, squares = torch.zeros(BUCKETS, dtype=torch.float64), 0.0
    for name, tensor in named.items():
        digest(memory(tensor))
        if sharded and (meshes.holders(tensor)[:1] if tensors.is_sharded(tensor) else [0]) != [
            rank
        ]:
            continue
        piece = tensors.piece_of(name, tensor) if tensors.is_sharded(tensor) else None
        start = piece.origin[0] * math.prod(piece.full_shape[1:]) if piece else 0
        shift = (start + zlib.crc32(ascii(name).encode())) % BUCKETS
        for chunk in tensors.local(tensor).flatten().split(_CHUNK):
            wide = torch.nn.functional.pad(chunk.double(), (0, -len(chunk) % BUCKETS))
            wide = wide.nan_to_num(1e30, 2e30, -2e30)  # A mask's infinities must cancel out.
            buckets += wide.view(-1, BUCKETS).sum(0).cpu().roll(shift)
            squares += wide.square().sum().item()
    return buckets.tolist(), squares, sharded
