"""A worker's connection to its agent, and what the agent can read without the worker's help."""

import contextlib
import ctypes
import faulthandler
import mmap
import os
import signal
import socket
import struct
import threading
from collections.abc import Callable

import msgspec

from outlast.errors import UsageError
from outlast.protocol.framing import Frames, frame
from outlast.protocol.local_messages import Attach, Attached, FromOwnWorker, ToOwnWorker
from outlast.protocol.messages import Digests, WorkerRaised
from outlast.protocol.values import ExceptionInfo, StateVersion

AGENT_VARIABLE = "OUTLAST_AGENT"
# Set when a scheduler signals all of a job's processes at once. Its value may name a signal that
# workers should ignore.
SHIELD_VARIABLE = "OUTLAST_SHIELD"
# The worker shares a page of memory with its agent, which can read it even after the worker dies.
# The page starts with the step plus one, or 0 outside @elastic. Two slots follow, for the digests
# of the last two commits. Stack dumps are appended after the page.
STEP = struct.Struct("<q")
_SLOT = struct.Struct("<H4094s")
PAGE_BYTES = STEP.size + 2 * _SLOT.size
DUMP_SIGNAL = signal.SIGRTMIN + 9
# A stopped worker must be woken to dump its stack. After this signal it pauses again at once, and
# so runs none of the script.
DUMP_AND_PAUSE_SIGNAL = signal.SIGRTMIN + 10


def buffer_file(name: str) -> str:
    """The path in a buffer's name. The number after ``#`` only tells mappings apart."""
    return name.partition("#")[0]


def read_digests(page: int) -> list[tuple[StateVersion, Digests]]:
    """The digests in a worker's page. It skips a slot that is empty, half written or cut off."""
    found = []
    for length, data in _SLOT.iter_unpack(os.pread(page, 2 * _SLOT.size, STEP.size)):
        with contextlib.suppress(msgspec.DecodeError):
            found.append(msgspec.msgpack.decode(data[:length], type=tuple[StateVersion, Digests]))
    return found


class AgentLink:
    def __init__(self, address: str, secret: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect(f"\0{address}")
        self._lock = threading.Lock()
        self._frames: Frames[ToOwnWorker] = Frames(ToOwnWorker)
        self._left = False
        self._listening = False
        self.send(Attach(secret))
        attached = self._receive()
        if not isinstance(attached, Attached):
            self._socket.close()
            raise ConnectionRefusedError("the agent does not know this process")
        self.run_dir = attached.run_dir
        self.validates = attached.validates
        page = os.open(attached.page, os.O_RDWR | os.O_APPEND)
        self._page = mmap.mmap(page, PAGE_BYTES)
        # These handlers are written in C, so they work while another thread holds the GIL.
        libc = ctypes.CDLL(None)
        libc.signal(int(DUMP_SIGNAL), libc.getpid)  # A no-op, for after Python removes its own.
        libc.signal(int(DUMP_AND_PAUSE_SIGNAL), libc.pause)
        faulthandler.register(DUMP_SIGNAL, page, all_threads=False)
        faulthandler.register(DUMP_AND_PAUSE_SIGNAL, page, all_threads=False, chain=True)

    def send(self, message: FromOwnWorker) -> None:
        data = frame(message)
        # If the agent has died, this worker is about to be killed too.
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def leave(self, error: ExceptionInfo) -> None:
        """Reports the exception that ends this worker. Only the first call has an effect."""
        if not self._left:
            self._left = True
            self.send(WorkerRaised(error))

    def publish_step(self, step: int) -> None:
        STEP.pack_into(self._page, 0, step + 1)

    def publish_digests(self, version: StateVersion, digests: Digests) -> None:
        data = msgspec.msgpack.encode((version, digests))
        _SLOT.pack_into(
            self._page, STEP.size + version.step % 2 * _SLOT.size, len(data) % 2**16, data
        )

    def listen(self, handler: Callable[[ToOwnWorker], None]) -> None:
        """Starts the control thread, which calls ``handler`` for each message."""
        if self._listening:
            raise UsageError("a script uses either @elastic or outlast.train, and not both")
        self._listening = True

        def serve() -> None:
            while message := self._receive():
                handler(message)

        threading.Thread(target=serve, name="outlast-control", daemon=True).start()

    def abandon(self) -> None:
        """Closes the connection in a forked child, which is not the worker."""
        self._lock = threading.Lock()
        self._socket.close()

    def _receive(self) -> ToOwnWorker | None:
        while (message := self._frames.pop()) is None:
            try:
                data = self._socket.recv(2**16)
            except OSError:
                return None
            if not data:
                return None
            self._frames.feed(data)
        return message


_link: AgentLink | None = None


def attach() -> AgentLink | None:
    """The link of this process, or None if it was not started by ``outlast run``."""
    global _link
    if address := os.environ.pop(AGENT_VARIABLE, None):  # Children must not attach.
        _link = AgentLink(*address.split("/", 1))
        os.register_at_fork(after_in_child=_forget)
    return _link


def _forget() -> None:
    global _link
    if _link is not None:
        _link.abandon()
        _link = None
