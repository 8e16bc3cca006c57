"""A pipe, terminal or file that is written without waiting for its reader, in bounded memory.

The descriptor is shared with the user's shell, so it stays blocking, and a thread writes to it.
"""

import array
import contextlib
import fcntl
import os
import stat
import termios
import threading
from collections import deque
from collections.abc import Callable

from outlast.agent.logs import console

BACKLOG_BYTES = 32 * 2**20
_ITEM_BYTES = 128  # What Python spends on each item of the backlog, besides its data.
_OWN_LINES = 1000
_THROTTLE_S = 0.5
_BATCH_BYTES = 2**16  # A reader that is behind is told so at most once in this much.
_PAGE_BYTES = 2**12
_FILE_BYTES = 2**22
_PIPE_BYTES = 2**19  # Half of what any user may ask for. The other half is for ``cut``.


class NonBlockingWriter:
    """Beyond ``backlog_bytes``, the oldest output is dropped. Outlast's own lines are kept longer.

    ``notice`` makes the line that stands in for that many dropped bytes.
    """

    def __init__(
        self, fd: int, notice: Callable[[int], bytes], backlog_bytes: int = BACKLOG_BYTES
    ) -> None:
        self._fd = fd
        self._notice = notice
        self._backlog_bytes = backlog_bytes
        self._mode = os.fstat(fd).st_mode
        self._changed = threading.Condition()
        self._backlog: deque[tuple[bytes, bool]] = deque()  # With whether it is our own line.
        self._kept: deque[bytes] = deque()  # Our own lines from among what was dropped.
        self._held_bytes = 0
        self._gap_bytes = 0  # Dropped, and not yet reported.
        self._taken_bytes = self._written_bytes = 0
        self._rest = memoryview(b"")  # Of the batch that is being written.
        self._behind = False  # We waited for the reader once, and it did not catch up.
        self.missed_bytes = 0
        self.in_line = False  # What was written last does not end its line.
        threading.Thread(target=self._serve, name="outlast-console", daemon=True).start()

    @property
    def is_pipe(self) -> bool:
        return stat.S_ISFIFO(self._mode)

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._rest or self._has_work())

    @property
    def unwritten_bytes(self) -> int:
        with self._changed:
            return len(self._rest) + sum(len(data) for data, _ in self._backlog)

    @property
    def progress(self) -> tuple[int, int]:
        """Changes whenever the reader takes something."""
        return self._written_bytes, self._unread_bytes()

    def post(self, data: bytes, *, own: bool = False) -> None:
        """Never waits for the reader. An ``own`` line begins at the start of a line."""
        with self._changed:
            last, last_is_own = self._backlog[-1] if self._backlog else (b"", True)
            if own or last_is_own or len(last) + len(data) > _PAGE_BYTES:
                self._backlog.append((data, own))
                self._held_bytes += _ITEM_BYTES
            else:
                self._backlog[-1] = last + data, False
            self._held_bytes += len(data)
            self._drop_oldest(self._backlog_bytes)
            self._changed.notify_all()

    def throttle(self) -> None:
        """Call before ``post``: waits briefly for the writing thread if the backlog is half full.

        Several producers can outrun that thread, and even a file or a fast reader would then miss
        output. If the reader makes too little progress in ``_THROTTLE_S``, nobody waits for it
        again until it has caught up.
        """
        with self._changed:
            half_bytes = self._backlog_bytes // 2
            self._behind &= self._held_bytes > half_bytes // 2
            if not self._behind and self._held_bytes > half_bytes:
                goal_bytes = self._taken_bytes + half_bytes // 8
                if not self._changed.wait_for(lambda: self._taken_bytes >= goal_bytes, _THROTTLE_S):
                    self._behind = True

    def cut(self) -> None:
        """Keeps only the end of the backlog. A pipe then holds that for a reader who comes back."""
        with self._changed:
            room_bytes = self._widen(2 * _PIPE_BYTES) - self._unread_bytes() - len(self._rest)
            self._drop_oldest(max(room_bytes - 2 * _BATCH_BYTES, 2 * _BATCH_BYTES))

    def _has_work(self) -> bool:
        return bool(self._backlog or self._kept)

    def _pop(self) -> tuple[bytes, bool]:
        data, own = self._backlog.popleft()
        self._held_bytes -= len(data) + _ITEM_BYTES
        return data, own

    def _drop_oldest(self, limit_bytes: int) -> None:
        while self._held_bytes > limit_bytes and len(self._backlog) > 1:
            data, own = self._pop()
            if own:
                self._kept.append(data)
                data = self._kept.popleft() if len(self._kept) > _OWN_LINES else b""
            self._count_dropped(len(data))

    def _count_dropped(self, size_bytes: int) -> None:
        self._gap_bytes += size_bytes
        self.missed_bytes += size_bytes

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._has_work)
                wanted_bytes = self._held_bytes
            size_bytes = max(self._room(wanted_bytes), _BATCH_BYTES)
            with self._changed:
                gap_bytes, self._rest = self._gap_bytes, memoryview(self._take(size_bytes))
                self._taken_bytes += len(self._rest)
                self._changed.notify_all()
            try:
                while rest := self._rest:
                    # A write that must wait is small, so that a slow reader's progress shows.
                    piece = rest[: max(self._room(len(rest)), _PAGE_BYTES)]
                    console.write_all(self._fd, piece)
                    self._written_bytes += len(piece)
                    self._rest = rest[len(piece) :]
            except BrokenPipeError:
                pass  # The reader has all that it wants, as `head` does.
            except OSError:  # A full disk, say, which may have room again later.
                notice_bytes = len(self._notice(gap_bytes)) if gap_bytes else 0
                with self._changed:
                    self._gap_bytes += gap_bytes  # Its notice is taken to be lost too.
                    self._count_dropped(max(len(self._rest) - notice_bytes, 0))
            self._rest = memoryview(b"")

    def _take(self, size_bytes: int) -> bytes:
        batch = bytearray()

        def add(data: bytes, own: bool) -> None:
            batch.extend(b"\n" if own and self.in_line else b"")
            batch.extend(data)
            self.in_line = not data.endswith(b"\n")

        if self._gap_bytes:
            add(self._notice(self._gap_bytes), True)
            self._gap_bytes = 0
        while self._kept:
            add(self._kept.popleft(), True)
        while self._backlog and len(batch) < size_bytes:
            add(*self._pop())
        return bytes(batch)

    def _room(self, wanted_bytes: int) -> int:
        """About how much can be written at once, where that can be known."""
        if not self.is_pipe:
            return _FILE_BYTES if stat.S_ISREG(self._mode) else 0
        unread_bytes = self._unread_bytes()
        full = unread_bytes + wanted_bytes > _BATCH_BYTES // 2  # Its pages may be half empty.
        return self._widen(_PIPE_BYTES if full else 0) - unread_bytes

    def _widen(self, size_bytes: int) -> int:
        """Has a pipe hold that much, if the system allows it. Returns how much it holds."""
        if not self.is_pipe:
            return 0
        capacity_bytes = 0
        with contextlib.suppress(OSError):
            capacity_bytes = fcntl.fcntl(self._fd, fcntl.F_GETPIPE_SZ)
            if capacity_bytes < size_bytes:
                capacity_bytes = fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, size_bytes)
        return capacity_bytes

    def _unread_bytes(self) -> int:
        count = array.array("i", [0])
        if not stat.S_ISREG(self._mode):  # Asking would hang on a dead file server.
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._fd, termios.FIONREAD if self.is_pipe else termios.TIOCOUTQ, count)
        return count[0]
