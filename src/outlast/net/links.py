"""The two kinds of link between an agent and the coordinator: a socket, or the same process."""

import asyncio
import fcntl
import termios
from collections.abc import Callable
from typing import Any, Protocol, cast

from outlast.protocol.framing import Frames, WireError, frame
from outlast.protocol.values import Message

HANDSHAKE_LIMIT_BYTES = 16 * 1024  # The largest message from a peer that is not trusted yet.
_BACKLOG_LIMIT_BYTES = 256 * 2**20
_PINGS_PER_TIMEOUT = 5


class Ping(Message):
    pass


class Link(Protocol):
    def start(self, on_message: Callable[[Any], None], on_lost: Callable[[str], None]) -> None: ...

    def send(self, message: Message) -> None: ...

    def close(self) -> None:
        """Delivers what was sent, then tells the other end. This end hears nothing more."""


class LocalLink:
    """One end of a link within an event loop."""

    def __init__(self) -> None:
        self._other = self
        self._inbox: list[Message | None] = []
        self._handlers: tuple[Callable[[Any], None], Callable[[str], None]] | None = None
        self._closed = False

    @classmethod
    def pair(cls) -> tuple["LocalLink", "LocalLink"]:
        one, other = cls(), cls()
        one._other, other._other = other, one
        return one, other

    def start(self, on_message: Callable[[Any], None], on_lost: Callable[[str], None]) -> None:
        self._handlers = on_message, on_lost
        asyncio.get_running_loop().call_soon(self._deliver)

    def send(self, message: Message | None) -> None:
        if not self._closed:
            self._other._inbox.append(message)
            if len(self._other._inbox) == 1:
                asyncio.get_running_loop().call_soon(self._other._deliver)

    def close(self) -> None:
        self.send(None)
        self._closed = True

    def _deliver(self) -> None:
        if self._handlers is None:
            return
        messages, self._inbox = self._inbox, []
        for message in messages:
            if self._closed:
                return
            if message is None:
                self._closed = True
                self._handlers[1]("it stepped down")
            else:
                self._handlers[0](message)


class SocketLink(asyncio.Protocol):
    """Handshake messages are awaited one by one. After ``start``, messages go to a callback."""

    def __init__(
        self, handshake_types: Any, on_connected: Callable[["SocketLink"], None] | None = None
    ):
        self._loop = asyncio.get_running_loop()
        self._frames: Frames[Any] = Frames(handshake_types, HANDSHAKE_LIMIT_BYTES)
        self._on_connected = on_connected
        self._handlers: tuple[Callable[[Any], None], Callable[[str], None]] | None = None
        self._arrival = asyncio.Event()
        self._outbox: list[bytes] = []
        self._heard_at = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None
        self._handshake_bytes = 0
        self._closing = False
        self._reason = "its connection closed"
        self.gone = asyncio.Event()

    @property
    def local_address(self) -> str:
        return _unmapped(self._transport.get_extra_info("sockname")[0])

    @property
    def remote_address(self) -> str:
        return _unmapped((self._transport.get_extra_info("peername") or [""])[0])

    @property
    def socket(self) -> Any:
        return self._transport.get_extra_info("socket")

    def has_read_all(self) -> bool:
        if self.gone.is_set() or self._transport.is_closing():
            return True
        return fcntl.ioctl(self.socket.fileno(), termios.FIONREAD, bytes(4)) == bytes(4)

    async def receive_handshake(self) -> Any:
        while (message := self._frames.pop()) is None:
            if self.gone.is_set():
                raise ConnectionResetError(self._reason)
            self._arrival.clear()
            await self._arrival.wait()
        return message

    def trust(self, kind: Any, timeout_s: float | None) -> None:
        """Accepts messages of ``kind`` from now on. Silence for ``timeout_s`` ends the link."""
        self._frames.expect(kind | Ping)
        self._handshake_bytes = -1
        if timeout_s is not None:
            self._watch(timeout_s)

    def start(self, on_message: Callable[[Any], None], on_lost: Callable[[str], None]) -> None:
        self._handlers = on_message, on_lost
        self._loop.call_soon(self._deliver)

    def send(self, message: Message) -> None:
        if self._closing or self.gone.is_set():
            return
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(frame(message))

    def close(self) -> None:
        # Only shut down our side. Closing a socket with unread input sends a reset, which can
        # destroy our last messages before the peer has read them.
        self._flush()
        self._handlers = None
        if not self._closing and not self._transport.is_closing():
            self._closing = True
            try:
                self._transport.write_eof()
            except OSError:
                self._transport.abort()
            self._loop.call_later(2, self._transport.abort)

    def abort(self, reason: str = "it was dropped") -> None:
        self._reason = reason
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._on_connected is not None:
            self._on_connected(self)

    def data_received(self, data: bytes) -> None:
        self._heard_at = self._loop.time()
        if self._handshake_bytes >= 0:
            self._handshake_bytes += len(data)
            if self._handshake_bytes > 4 * HANDSHAKE_LIMIT_BYTES:
                self.abort("it sent too much before it had proved itself")
                return
        if not self._closing:
            self._frames.feed(data)
            self._arrival.set()
            self._deliver()

    def connection_lost(self, error: Exception | None) -> None:
        self.gone.set()
        self._arrival.set()
        if self._timer is not None:
            self._timer.cancel()
        self._deliver()

    def _deliver(self) -> None:
        try:
            while self._handlers is not None and (message := self._frames.pop()) is not None:
                if not isinstance(message, Ping):
                    self._handlers[0](message)
        except WireError as error:
            self.abort(str(error))
        if self.gone.is_set() and self._handlers is not None:
            on_lost, self._handlers = self._handlers[1], None
            on_lost(self._reason)

    def _flush(self) -> None:
        data, self._outbox = b"".join(self._outbox), []
        if data and not self._transport.is_closing():
            self._transport.write(data)
            if self._transport.get_write_buffer_size() > _BACKLOG_LIMIT_BYTES:
                self.abort("it does not read what it is sent")

    def _watch(self, timeout_s: float) -> None:
        left_s = self._heard_at + timeout_s - self._loop.time()
        if left_s <= 0:
            self.abort(f"it was silent for {timeout_s:.3g} s")
        elif not self.gone.is_set():
            self.send(Ping())
            wait_s = min(timeout_s / _PINGS_PER_TIMEOUT, left_s)
            self._timer = self._loop.call_later(wait_s, self._watch, timeout_s)


def _unmapped(address: str) -> str:
    return address.removeprefix("::ffff:")
