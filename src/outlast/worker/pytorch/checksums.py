"""Checksums and samples of tensors. On a GPU they are only queued, and ``read`` waits later."""

import ctypes

import torch
import xxhash

from outlast.worker.pytorch import tensors

SAMPLE_BYTES = 128
_SMALL_BYTES = 2**16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Pending = bytes | torch.Tensor


def checksum(tensor: torch.Tensor) -> Pending:
    """A checksum of every byte of this rank's data."""
    data = tensors.local(tensor).contiguous()
    if not data.is_cpu:
        return row_sums(data)
    memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr())
    return xxhash.xxh3_64_digest(memoryview(memory))


def row_sums(data: torch.Tensor) -> torch.Tensor:
    """Sums of bit patterns, which wrap around: unlike a sum of floats, they round nothing away."""
    bits = data.view(_INTEGERS[data.itemsize])
    return bits.flatten(1).sum(1, dtype=bits.dtype) if bits.ndim > 1 else bits.clone()


def sample(tensor: torch.Tensor) -> Pending:
    """All of a small tensor, or a few elements from the middle. It must not be sharded."""
    data = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    is_small = data.nbytes <= _SMALL_BYTES
    if not data.is_cpu:
        return (data.detach() if is_small else window(data)).clone()
    size = data.nbytes if is_small else SAMPLE_BYTES
    start = (data.numel() - size // data.itemsize) // 2 * data.itemsize
    return ctypes.string_at(data.data_ptr() + start, size) if size else b""


def window(data: torch.Tensor) -> torch.Tensor:
    """A view of a few elements from the middle. It is empty unless the tensor is contiguous."""
    size = data.numel() if data.is_contiguous() else 0
    count = min(size, SAMPLE_BYTES // data.itemsize)
    return data.detach().as_strided((count,), (1,), data.storage_offset() + (size - count) // 2)


def read(pending: Pending) -> bytes:
    """Waits for the GPU, if the value is on one."""
    return pending if isinstance(pending, bytes) else bytes(tensors.as_memory(pending.cpu()))
