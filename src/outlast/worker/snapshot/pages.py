"""Faults a snapshot buffer in before its use. Every call releases the GIL, and may do nothing."""

import ctypes
import mmap
import os
from collections.abc import Callable

_HUGE_BYTES = 2 * 2**20
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def make_huge(path: str, cancelled: Callable[[], bool]) -> None:
    """Backs a memfd with huge pages, which a disk reads a third faster. Its contents stay."""
    with open(path, "r+b") as file:
        size = os.fstat(file.fileno()).st_size // _HUGE_BYTES * _HUGE_BYTES
        room = _libc.mmap(None, size + _HUGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        start = -(-room // _HUGE_BYTES) * _HUGE_BYTES  # Only an aligned mapping can be collapsed.
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(start, size, access, flags, file.fileno(), 0) == start:
            # One failure may come from a running copy. Many mean that the kernel refuses.
            failures = 0
            for address in range(start, start + size, _HUGE_BYTES):
                _libc.madvise(address, mmap.PAGESIZE, _MADV_POPULATE_WRITE)
                failed = _libc.madvise(address, _HUGE_BYTES, _MADV_COLLAPSE)
                failures = failures + 1 if failed else 0
                if cancelled() or failures > 16:
                    break
        _libc.munmap(room, size + _HUGE_BYTES)


def populate(address: int, size: int, cancelled: Callable[[], bool]) -> None:
    """Faults the pages in, a few at a time, since the kernel locks the address space meanwhile."""
    for start in range(0, size, _HUGE_BYTES):
        length = min(_HUGE_BYTES, size - start)
        if cancelled() or _libc.madvise(address + start, length, _MADV_POPULATE_WRITE):
            return
