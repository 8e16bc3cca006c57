"""How a background thread uses a GPU without waiting for training, or getting in its way."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import Literal

import torch

Marks = dict[torch.device, torch.cuda.Event]

# torch deals streams out in turn from a small pool for each priority, so two may be the same one.
# NCCL, FSDP and graph capture take the other priorities.
_PRIORITY = -2
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE

_pinned: dict[int, int] = {}  # By address: the device in whose context it was pinned.


def mark(tensors: Iterable[torch.Tensor]) -> Marks:
    """The point in each GPU's queue at which these are complete."""
    if not torch.cuda.is_initialized():
        return {}
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return {device: torch.cuda.current_stream(device).record_event() for device in devices}


def reached(marks: Marks) -> bool:
    return all(event.query() for event in marks.values())


@contextlib.contextmanager
def side_stream(marks: Marks, purpose: Literal["snapshot", "metrics"]) -> Iterator[None]:
    """Work inside waits for the marks and for nothing later, and is complete on leaving.

    Training's own stream may stand behind a collective whose peer never comes.
    """
    with contextlib.ExitStack() as stack:
        for device, event in marks.items():
            torch.cuda.set_device(device)  # A new thread would open a context on GPU 0.
            stream = _stream(device, purpose)
            stream.wait_event(event)
            stack.enter_context(torch.cuda.stream(stream))
            stack.callback(stream.synchronize)
        yield


def allow_graph_capture() -> None:
    """By default, a wait or a query on this thread ruins a CUDA graph that another is capturing."""
    if torch.cuda.is_initialized() and (driver := _driver()) is not None:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def pin(buffer: torch.Tensor) -> None:
    """Inside ``beside``. If it fails, copies are merely slower.

    It asks the driver: the runtime would keep the error for torch's next call to raise.
    """
    if (driver := _driver()) is not None and buffer.data_ptr() not in _pinned:
        address, size = ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(len(buffer))
        if driver.cuMemHostRegister_v2(address, size, _PORTABLE) == 0:
            _pinned[buffer.data_ptr()] = torch.cuda.current_device()


def unpin(buffer: torch.Tensor) -> None:
    if buffer.data_ptr() in _pinned:
        with torch.cuda.device(_pinned.pop(buffer.data_ptr())):
            torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


@functools.cache
def _stream(device: torch.device, _purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, _PRIORITY)


@functools.cache
def _driver() -> ctypes.CDLL | None:
    return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None
