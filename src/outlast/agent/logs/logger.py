"""The console of a job, which never blocks: the workers' output, and Outlast's own lines.

Standard output and error share a writer if they lead to the same file, which keeps their order.
Otherwise each has its own, so that one that is blocked does not hold up the other.
"""

import io
import os
import threading
import time
from collections.abc import Callable

from outlast.agent.logs import console
from outlast.agent.logs.writer import NonBlockingWriter
from outlast.wording import size

STALL_TIMEOUT_S = 5.0  # How long the exit waits for a reader that reads nothing.
_FINAL_WRITE_S = 1.0


class _Console:
    def __init__(self) -> None:
        self.logs = "the run folder's logs/"
        self.errors = NonBlockingWriter(2, self.notice)
        self.output = (
            self.errors if os.path.sameopenfile(1, 2) else NonBlockingWriter(1, self.notice)
        )
        # As under `| tee`: what goes into the pipe is likely to come out on the same screen.
        self.one_screen = self.output.is_pipe and os.isatty(2)
        self.output_in_line = False
        self.given_up: set[NonBlockingWriter] = set()

    def notice(self, size_bytes: int, what: str = "output here") -> bytes:
        return console.line(
            f"WARNING: the console did not keep up, and misses {size(size_bytes)} of {what}."
            f" All that the workers wrote is in {self.logs}"
        )


_consoles: dict[int, _Console] = {}  # By pid: a fork has none of its parent's threads.
_opening = threading.Lock()


def _console() -> _Console:
    if (pid := os.getpid()) not in _consoles:
        with _opening:
            if pid not in _consoles:
                _consoles[pid] = _Console()
    return _consoles[pid]


def set_log_folder(logs: str) -> None:
    """Names the folder that warnings about dropped output point to."""
    _console().logs = logs


def forward(fd: int, data: bytes) -> None:
    """Queues a worker's or a library's output for standard output (1) or error (2)."""
    ours = _console()
    if fd == 1:
        ours.output_in_line = not data.endswith(b"\n")
    (ours.output if fd == 1 else ours.errors).post(data)


def throttle(fd: int) -> None:
    """For a thread that may carry a flood of output. See ``NonBlockingWriter.throttle``."""
    (_console().output if fd == 1 else _console().errors).throttle()


def say(text: str) -> None:
    """One of Outlast's own lines. It never continues a progress bar's."""
    ours = _console()
    apart = ours.one_screen and ours.output_in_line and not ours.errors.in_line
    ours.output_in_line = False
    ours.errors.post(b"\n" * apart + console.line(text), own=True)


class Errors(io.TextIOBase):
    """Stands in for ``sys.stderr``, where libraries write their logs and warnings."""

    def write(self, text: str) -> int:
        if text:
            forward(2, text.encode(errors="backslashreplace"))
        return len(text)


def drain(cut_short: Callable[[float], bool] = lambda _: False) -> None:
    """Before the exit: waits for as long as the readers keep reading.

    ``cut_short`` is asked with the seconds waited. A reader that is left behind is handed the end
    of the output, as far as it can take that at once.
    """
    ours, began = _consoles.get(os.getpid()), time.monotonic()
    if ours is None:
        return
    for writer in dict.fromkeys([ours.output, ours.errors]):
        if writer in ours.given_up and not writer.idle:
            continue
        await_reader(writer, lambda: cut_short(time.monotonic() - began))
        if not writer.idle:
            ours.given_up.add(writer)
            writer.cut()
            deadline = time.monotonic() + _FINAL_WRITE_S
            while not writer.idle and time.monotonic() < deadline:
                time.sleep(0.002)
        if writer is not ours.errors and (writer.missed_bytes or not writer.idle):
            missed_bytes, writer.missed_bytes = writer.missed_bytes + writer.unwritten_bytes, 0
            ours.errors.post(ours.notice(missed_bytes, "standard output"), own=True)


def await_reader(writer: NonBlockingWriter, cut_short: Callable[[], bool]) -> None:
    """Returns when all is written, or the reader has taken nothing for ``PATIENCE_S``."""
    progress, moved_at = writer.progress, time.monotonic()
    while not writer.idle and not cut_short() and time.monotonic() < moved_at + STALL_TIMEOUT_S:
        time.sleep(0.002)
        if (now := writer.progress) != progress:
            progress, moved_at = now, time.monotonic()
