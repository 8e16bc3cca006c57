"""Converts between tensors and the pieces and bytes that shards are made of."""

import sys
import weakref
from typing import Any

import torch

from outlast.checkpoints.shards import Piece
from outlast.errors import StateError
from outlast.worker.pytorch import torch_private

_TORCH_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16",
    "U32": "uint32", "I32": "int32", "U64": "uint64", "I64": "int64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items()}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
# A key takes as long as its mesh has ranks, and is needed for every tensor. They are kept by id,
# since a mesh equals that of an earlier group in which this process had another rank.
_mesh_keys: dict[int, int] = {}


def is_sharded(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def can_hold(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def check_savable(tensor: torch.Tensor, path: str) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        problem = "is not initialized yet: run a lazy module once first"
    elif tensor.dtype not in _CODES:
        problem = f"is of {tensor.dtype}, which safetensors cannot hold"
    elif tensor.layout != torch.strided or tensor.is_nested:
        problem = "is not dense"
    elif tensor.is_meta:
        problem = "is on the meta device, and has no data"
    elif is_sharded(tensor) and any(p.is_partial() for p in _placements(tensor)):
        problem = "is a DTensor with a pending sum"
    else:
        return
    raise StateError(f"State field {path.partition('.')[0]!r} cannot be saved: {path} {problem}")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's data, as a detached view."""
    return (torch_private.local_tensor(tensor) if is_sharded(tensor) else tensor).detach()


def piece_of(name: str, tensor: torch.Tensor) -> Piece:
    full_shape = tuple(tensor.shape)
    shape, origin = full_shape, (0,) * len(full_shape)
    if is_sharded(tensor):
        shape, origin = torch_private.local_box(tensor)
    return Piece(name, _CODES[tensor.dtype], shape, origin, full_shape)


def mesh_key(mesh: Any) -> int:
    """Equal for meshes with the same ranks in the same places, in any process."""
    if id(mesh) not in _mesh_keys:
        _mesh_keys[id(mesh)] = hash((tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist())))
        weakref.finalize(mesh, _mesh_keys.pop, id(mesh), None)
    return _mesh_keys[id(mesh)]


def outline(tensor: Any) -> tuple[object, ...]:
    """The properties that a tensor must have on all ranks, to count as the same tensor."""
    mesh = mesh_key(tensor.device_mesh) if is_sharded(tensor) else None
    return tuple(tensor.shape), tensor.dtype, mesh


def equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares this rank's data bit for bit."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    ours = as_bytes(local(one))
    return torch.equal(ours, as_bytes(local(other)).to(ours.device))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor, or of a contiguous copy of any other."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def as_memory(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


def typed(data: torch.Tensor, piece: Piece) -> torch.Tensor:
    """Views flat bytes with the dtype and shape of ``piece``."""
    if data.numel() == 0:
        return torch.empty(piece.shape, dtype=DTYPES[piece.dtype], device=data.device)
    return data.view(DTYPES[piece.dtype]).view(piece.shape)


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0 or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif tensor.element_size() == 1:
        tensor = tensor.float()
    # A sum is the cheapest pass, but it can overflow.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def is_sound(tensor: torch.Tensor, *, may_be_infinite: bool) -> bool:
    return is_finite(tensor) or (may_be_infinite and not tensor.isnan().any())


def _placements(tensor: Any) -> Any:
    return tensor.placements
