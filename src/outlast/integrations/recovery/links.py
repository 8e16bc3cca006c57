"""An all-gather of a few bytes between the ranks, cheap enough for every step.

It takes log2(ranks) rounds on plain sockets (Bruck et al., 1997). gloo's takes a round for each
rank, and passes each through two more threads, which wait for a time slice when all cores are busy.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import psutil

_LENGTH = struct.Struct("<Q")
_CONNECT_S = 120.0
_GREETING_S = 5.0
_BLOCKS = msgspec.msgpack.Decoder(list[bytes])


class RankLinks:
    """In the round of a distance, each rank sends to the one that is so far ahead of it."""

    def __init__(self, rank: int, world_size: int, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks call it. ``gather`` carries their addresses, and the secrets that they ask."""
        self._rank, self._world_size = rank, world_size
        self._sockets = contextlib.ExitStack()
        self._ahead: dict[int, socket.socket] = {}  # Both by distance.
        self._behind: dict[int, socket.socket] = {}
        if world_size > 1:
            self._connect(gather)

    def gather(self, data: bytes, patience_s: float | None = None) -> list[bytes]:
        """Returns every rank's, by rank. After a ``TimeoutError``, the links serve no more."""
        blocks = [data]  # Of this rank, the one behind it, and so on.
        for distance in self._ahead:
            wanted = msgspec.msgpack.encode(blocks[: self._world_size - distance])
            blocks += _BLOCKS.decode(self._swap(distance, wanted, patience_s))
        return blocks[self._rank :: -1] + blocks[: self._rank : -1]

    def close(self) -> None:
        """A ``gather`` on another thread then raises."""
        for link in [*self._ahead.values(), *self._behind.values()]:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        self._sockets.close()

    def _connect(self, gather: Callable[[Any], list[Any]]) -> None:
        distances = [2**power for power in range((self._world_size - 1).bit_length())]
        family, host = _own_address(self._world_size)
        secret = secrets.token_hex(16)
        with socket.create_server((host, 0), family=family) as listener:
            peers = gather((host, listener.getsockname()[1], secret))
            for distance in distances:
                host, port, theirs = peers[(self._rank + distance) % self._world_size]
                link = self._sockets.enter_context(
                    socket.create_connection((host, port), _CONNECT_S)
                )
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.sendall(_greeting(theirs, distance))
                self._ahead[distance] = link
            listener.settimeout(_CONNECT_S)
            while len(self._behind) < len(distances):
                self._admit(listener.accept()[0], {_greeting(secret, n): n for n in distances})
        for link in [*self._ahead.values(), *self._behind.values()]:
            link.setblocking(False)

    def _admit(self, link: socket.socket, expected: dict[bytes, int]) -> None:
        link.settimeout(_GREETING_S)
        with contextlib.suppress(OSError):
            said = link.recv(len(next(iter(expected))))
            for greeting, distance in expected.items():
                if secrets.compare_digest(said, greeting):
                    self._behind[distance] = self._sockets.enter_context(link)
                    return
        link.close()

    def _swap(self, distance: int, data: bytes, patience_s: float | None) -> bytearray:
        """Sends and receives at once, since two ranks with full buffers would wait for ever."""
        ahead, behind = self._ahead[distance], self._behind[distance]
        unsent = memoryview(_LENGTH.pack(len(data)) + data)
        received, end = bytearray(), _LENGTH.size
        while unsent or len(received) < end:
            try:
                if unsent:
                    with contextlib.suppress(BlockingIOError):
                        unsent = unsent[ahead.send(unsent, socket.MSG_NOSIGNAL) :]
                if len(received) < end:
                    received += _receive(behind, end - len(received))
                    if len(received) == end == _LENGTH.size:
                        end += _LENGTH.unpack(received)[0]
                    continue
            except BlockingIOError:
                pass
            except OSError as error:
                # The coordinator knows a victim by these words.
                raise ConnectionError(f"Connection closed by peer: {error}") from None
            waiting = select.poll()
            if unsent:
                waiting.register(ahead, select.POLLOUT)
            if len(received) < end:
                waiting.register(behind, select.POLLIN)
            if (unsent or len(received) < end) and not waiting.poll(
                patience_s and patience_s * 1e3
            ):
                raise TimeoutError
        return received[_LENGTH.size :]


def _receive(link: socket.socket, limit: int) -> bytes:
    if not (data := link.recv(limit)):
        raise ConnectionError("another rank has left")
    return data


def _greeting(secret: str, distance: int) -> bytes:
    return secret.encode() + _LENGTH.pack(distance)


def _own_address(world_size: int) -> tuple[socket.AddressFamily, str]:
    """The one that gloo would use. On several nodes, the agent names its interface for gloo."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        return socket.AF_INET, "127.0.0.1"
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    for entry in psutil.net_if_addrs().get(interface, []):
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address:
            return entry.family, entry.address
    family, *_, address = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)[0]
    return family, str(address[0])
