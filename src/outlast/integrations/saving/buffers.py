"""Host memory for the tensors of a save, which the next save uses again."""

import contextlib
import ctypes
import mmap
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from outlast.agent.memory import available_bytes

_POOLED_FROM_BYTES = 2**16
_PIECE_BYTES = 64 * 2**20
_MAX_THREADS = 4  # One thread reaches only a part of the memory's bandwidth.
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
        self._allowance_bytes = 0  # What may be taken before the free memory is looked up again.
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, "outlast-copy")
        self._copies: list[Future[None]] = []

    def copy(self, data: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU of flat bytes on any device, which is whole after ``finish``.

        It may raise ``MemoryShort``.
        """
        size = data.numel()
        if size < _POOLED_FROM_BYTES:
            return data.to("cpu", copy=True)
        buffer = self._free[size].pop() if self._free[size] else self._allocate(size)
        if not data.is_cpu:
            return buffer.copy_(data)
        for start in range(0, size, _PIECE_BYTES):
            self._copies.append(self._threads.submit(_copy_piece, buffer, data, start))
        return buffer

    def reserve(self, sizes: Iterable[int]) -> list[torch.Tensor]:
        """Adds the buffers that copies of these sizes would need, if all fit, and returns them.

        They take no memory until they are faulted in.
        """
        lacking = Counter(size for size in sizes if size >= _POOLED_FROM_BYTES)
        lacking -= Counter({size: len(free) for size, free in self._free.items()})
        available = available_bytes()
        floor = available // 2 if self._floor_bytes is None else self._floor_bytes
        if available - sum(lacking.elements()) < floor:
            return []
        self._floor_bytes, added = floor, []
        with contextlib.suppress(MemoryShort):
            for size in lacking.elements():
                added.append(_map(size))
                self.give_back(added[-1])
        return added

    def finish(self) -> None:
        """Waits until the copies are whole. Only then may their sources change."""
        while self._copies:
            self._copies.pop().result()

    def give_back(self, buffer: torch.Tensor) -> None:
        if buffer.numel() >= _POOLED_FROM_BYTES:
            self._free[buffer.numel()].append(buffer)

    def clear(self) -> None:
        self._free.clear()
        self._floor_bytes, self._allowance_bytes = None, 0

    def _allocate(self, size: int) -> torch.Tensor:
        if size > self._allowance_bytes:
            self.finish()  # Memory counts as used only once it is written to.
            available = available_bytes()  # Asked often, since the node's other ranks save too.
            if self._floor_bytes is None:
                self._floor_bytes = available // 2
            if available - size < self._floor_bytes:
                raise MemoryShort
            self._allowance_bytes = min(available - self._floor_bytes, size + _PIECE_BYTES)
        self._allowance_bytes -= size
        return _map(size)


def _map(size: int) -> torch.Tensor:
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


def _copy_piece(target: torch.Tensor, source: torch.Tensor, start: int) -> None:
    """Unlike ``copy_``, this starts no pool of threads for the calling one."""
    length = min(_PIECE_BYTES, source.numel() - start)
    ctypes.memmove(target.data_ptr() + start, source.data_ptr() + start, length)
