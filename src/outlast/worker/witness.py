"""Notices that weights which are not copied have changed. It can only add suspicion."""

import ctypes

import torch

from outlast.worker import tensors, torch_private

_SAMPLE_BYTES = 128


class Witness:
    """Remembers each tensor's version counter, its address, and a few of its bytes.

    The bytes are for writes that move no counter: those through ``.data``, and a CUDA graph's.
    """

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self._weights = weights
        self._marks = list(map(_mark, weights))
        self._on_gpu = [weight for weight in weights if weight.is_cuda]
        self._gpu_samples = _gpu_samples(self._on_gpu)

    def changed(self, *, wait_for_gpu: bool) -> list[torch.Tensor]:
        marks = zip(self._weights, self._marks, strict=True)
        found = [weight for weight, mark in marks if _mark(weight) != mark]
        if self._on_gpu and wait_for_gpu and not found:
            before, now = self._gpu_samples.cpu(), _gpu_samples(self._on_gpu).cpu()
            sizes = [_window(weight).nbytes for weight in self._on_gpu]
            differences = zip(self._on_gpu, (before != now).split(sizes), strict=True)
            found = [weight for weight, difference in differences if difference.any()]
        return found


def _mark(weight: torch.Tensor) -> tuple[int, int, bytes]:
    data = _data(weight)
    address, size, sample = data.data_ptr(), data.nbytes, b""
    if address and data.is_cpu and data.is_contiguous():
        start = max(size - _SAMPLE_BYTES, 0) // 2
        sample = ctypes.string_at(address + start, min(size, _SAMPLE_BYTES))
    # FSDP2 may move a shard, in its first forward pass, without changing it.
    return torch_private.version(weight), address if data is weight else 0, sample


def _window(weight: torch.Tensor) -> torch.Tensor:
    data = _data(weight)
    size = data.numel() if data.is_contiguous() else 0
    count = min(size, _SAMPLE_BYTES // data.itemsize)
    return data.as_strided((count,), (1,), data.storage_offset() + (size - count) // 2)


def _data(weight: torch.Tensor) -> torch.Tensor:
    return weight if type(weight) is torch.nn.Parameter else tensors.local(weight)


def _gpu_samples(weights: list[torch.Tensor]) -> torch.Tensor:
    if not weights:
        return _NOTHING
    with torch.no_grad():
        windows = list(map(_window, weights))
        if len({(window.dtype, window.get_device()) for window in windows}) > 1:
            windows = [window.view(torch.uint8).to(windows[0].device) for window in windows]
        return torch.cat(windows).view(torch.uint8)


_NOTHING = torch.empty(0)
