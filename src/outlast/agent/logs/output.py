"""Carries a worker's output to the console and to its logs, in bounded memory."""

import contextlib
import fcntl
import os
import re
import select
import termios
import threading
import time
import tty

from outlast.agent.launch import Route
from outlast.agent.logs import logger

_CHUNK_BYTES = 2**16
_TAIL_BYTES = 2**13
_TAIL_LINES = 15
_LINE_WAIT_MS = 20  # print() writes the text and its newline apart; a prompt has no newline.
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class AppendFile:
    """A log. Failing to write it is no reason to disturb training."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._fd: int | None = None
        self.write(b"")

    def write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._fd is None:
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.write(self._fd, data)

    def close(self) -> None:
        with self._lock:
            fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)


class Output:
    """Both streams of one process. ``descriptors`` are the ends that it is to write to."""

    def __init__(self, log_path: str, stdout: Route, stderr: Route, rank: int = 0) -> None:
        self.log_path, self.rank = log_path, rank  # A regroup may change both.
        self._tail = b""
        self._tail_lock = threading.Lock()
        self._pumps = [_Pump(self, 1, stdout), _Pump(self, 2, stderr)]
        self.descriptors = [pump.write_end for pump in self._pumps]

    @property
    def drained(self) -> bool:
        """Whether all that has been written so far has been passed on."""
        return all(pump.drained for pump in self._pumps)

    @property
    def ended(self) -> bool:
        return not any(pump.is_alive() for pump in self._pumps)

    def tail(self) -> str:
        text = _ESCAPES.sub("", self._tail.decode(errors="replace"))
        lines = [line.rstrip("\r").rpartition("\r")[2][-500:] for line in text.split("\n")]
        return "\n".join([line for line in lines if line.strip()][-_TAIL_LINES:])

    def remember(self, data: bytes) -> None:
        with self._tail_lock:
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]


class _Pump(threading.Thread):
    def __init__(self, output: Output, console_fd: int, route: Route) -> None:
        super().__init__(name="outlast-output", daemon=True)
        self._output, self._console_fd, self._route = output, console_fd, route
        direct = route.console and route.file is None and not route.prefix
        self._fd, self.write_end = _terminal(console_fd) if direct else os.pipe()
        self._busy = False
        self._at_line_start = True
        self.start()

    @property
    def drained(self) -> bool:
        try:
            return not self.is_alive() or not (_readable(self._fd, 0) or self._busy)
        except OSError:
            return True

    def run(self) -> None:
        route = self._route
        log = AppendFile(self._output.log_path)
        files = [AppendFile(path) if path else None for path in (route.file, route.filtered)]
        held, held_since = b"", 0.0
        while True:
            if not held:
                self._busy = False
            ready = _readable(self._fd, _LINE_WAIT_MS if held else None)
            self._busy = True
            chunk = self._read() if ready else b""
            held_since = held_since if held else time.monotonic()
            data, held = held + chunk, b""
            patient = time.monotonic() - held_since < 0.1 and len(data) < _CHUNK_BYTES
            if chunk and (patient or b"\n" in chunk):
                cut = data.rfind(b"\n") + 1
                data, held = data[:cut], data[cut:]
                held_since = time.monotonic() if cut else held_since
            if log.path != self._output.log_path:
                log.close()
                log = AppendFile(self._output.log_path)
            if data:
                self._output.remember(data)
                log.write(data)
                self._forward(data, *files)
            if ready and not chunk:
                break
        for file in filter(None, (log, *files)):
            file.close()
        os.close(self._fd)

    def _read(self) -> bytes:
        try:
            return os.read(self._fd, _CHUNK_BYTES)
        except OSError:  # A pty raises EIO once all its writers have closed it.
            return b""

    def _forward(self, data: bytes, file: AppendFile | None, filtered: AppendFile | None) -> None:
        route = self._route
        if file is not None:
            file.write(data)
        if route.prefix:
            prefix, ends_line = os.fsencode(route.prefix(self._output.rank)), data.endswith(b"\n")
            body = data.removesuffix(b"\n").replace(b"\n", b"\n" + prefix)
            data = prefix * self._at_line_start + body + b"\n" * ends_line
            self._at_line_start = ends_line
        if filtered is not None:
            needles = [text.encode() for text in route.filters]
            lines = data.splitlines(keepends=True)
            filtered.write(b"".join(line for line in lines if any(n in line for n in needles)))
        if route.console:
            logger.throttle(self._console_fd)
            logger.forward(self._console_fd, data)


def _readable(fd: int, timeout_ms: int | None) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_ms))


def _terminal(console_fd: int) -> tuple[int, int]:
    """A terminal of the console's size if that is one, so that colours and progress bars work."""
    if not os.isatty(console_fd):
        return os.pipe()
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(theirs)  # The real terminal translates line ends.
    with contextlib.suppress(OSError):
        fcntl.ioctl(
            theirs, termios.TIOCSWINSZ, fcntl.ioctl(console_fd, termios.TIOCGWINSZ, bytes(8))
        )
    return ours, theirs
