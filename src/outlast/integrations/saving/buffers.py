"""Host memory for the tensors of a save, which the next save uses again."""

import contextlib
import mmap
from collections import defaultdict

import torch

from outlast.agent.memory import available_bytes

_POOLED_FROM_BYTES = 2**16
_MADV_WIPEONFORK = 18


class MemoryShort(Exception):
    pass


class BufferPool:
    """Takes at most half of the memory that was available when it was empty.

    A training saves tensors of the same sizes each time, so buffers are kept by their exact size.
    Any thread may give one back.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._floor_bytes: int | None = None

    def copy(self, data: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU of flat bytes on any device. It may raise ``MemoryShort``."""
        size = data.numel()
        if size < _POOLED_FROM_BYTES:
            return data.to("cpu", copy=True)
        buffer = self._free[size].pop() if self._free[size] else self._allocate(size)
        return buffer.copy_(data)

    def give_back(self, buffer: torch.Tensor) -> None:
        if buffer.numel() >= _POOLED_FROM_BYTES:
            self._free[buffer.numel()].append(buffer)

    def clear(self) -> None:
        self._free.clear()
        self._floor_bytes = None

    def _allocate(self, size: int) -> torch.Tensor:
        available = available_bytes()  # Asked each time, since the node's other ranks save too.
        if self._floor_bytes is None:
            self._floor_bytes = available // 2
        if available - size < self._floor_bytes:
            raise MemoryShort
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            raise MemoryShort from None
        # Huge pages speed up the first copy. Without the other advice, each fork of a loader
        # process would make the next copy fault on every page.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            return torch.frombuffer(memory, dtype=torch.uint8)
