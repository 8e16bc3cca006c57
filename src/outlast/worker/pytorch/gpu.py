"""How a background thread uses a GPU without waiting for training, or getting in its way."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import Literal

import torch
import torch.distributed as dist

Marks = dict[torch.device, torch.cuda.Event]

# torch hands out streams in turn from a small pool for each priority, so two streams of one
# priority may be the same. NCCL, FSDP and graph capture use other priorities than this one.
_PRIORITY = -2
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE

_pinned: dict[int, int] = {}  # By address: the device in whose context it was pinned.


def group_uses_nccl() -> bool:
    """For the default group. Its backend's name is "undefined" if the script gave none."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """This thread's stream on that GPU, or on the current one if ``device`` is no GPU."""
    return torch.cuda.current_stream(device if device.type == "cuda" else None)


def mark(tensors: Iterable[torch.Tensor]) -> Marks:
    """Records an event on each GPU's stream, which is reached once these tensors are complete."""
    if not torch.cuda.is_initialized():
        return {}
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return {device: torch.cuda.current_stream(device).record_event() for device in devices}


def reached(marks: Marks) -> bool:
    return all(event.query() for event in marks.values())


@contextlib.contextmanager
def side_stream(marks: Marks, purpose: Literal["snapshot", "metrics"]) -> Iterator[None]:
    """Runs GPU work on a separate stream, after the marks, and waits for it at the end.

    The training's own stream may be blocked by a collective whose peer never arrives.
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
    """Keeps this thread's CUDA calls from ruining a graph that another thread is capturing."""
    if torch.cuda.is_initialized() and (driver := _driver()) is not None:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def pin(buffer: torch.Tensor) -> None:
    """Pins a buffer; call it inside ``side_stream``. If that fails, copies are only slower.

    It calls the driver, because the runtime would keep the error for torch's next call to raise.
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
