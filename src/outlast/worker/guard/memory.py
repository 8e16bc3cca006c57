"""Recognises that a step has run out of memory, and frees what can be freed."""

import gc

import torch

# torch's CPU allocator and the libraries that allocate for themselves raise a plain RuntimeError.
_PHRASES = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
_MAX_CAUSES = 16


def is_out_of_memory(error: BaseException | None) -> bool:
    """It follows explicit causes, since pipelines and the compiler wrap a step's errors."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES):
            return True
        error = error.__cause__
    return False


def halved(micro_batch_size: int, splits: int) -> int:
    """Rounds up, so it ends at one sample."""
    return -(-micro_batch_size >> splits)


def release() -> None:
    """Call it once the error is gone, whose traceback keeps the step's activations alive."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
