"""Blocking writes to the standard streams. A job must not block, and uses ``logger``."""

import contextlib
import os
import re
import select
import threading

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_locks = {1: threading.Lock(), 2: threading.Lock()}


def write(fd: int, data: bytes) -> None:
    """Blocks until all is written. Output that nobody reads any more is dropped."""
    with _locks[fd], contextlib.suppress(OSError):
        write_all(fd, memoryview(data))


def write_all(fd: int, view: memoryview) -> None:
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # Someone who shares the stream made it non-blocking.
            select.select([], [fd], [])


def plain(text: str) -> str:
    """Escapes control characters, so that text from outside cannot control the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def line(text: str) -> bytes:
    return f"outlast: {plain(text)}\n".encode(errors="backslashreplace")
