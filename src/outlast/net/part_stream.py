"""A connection on which one agent sends parts of a snapshot to another.

Both ends first prove the token. The receiver then names the parts, and the sender answers with
their sizes, and with each part's bytes followed by their XXH3-128.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Callable
from typing import TypeVar

import xxhash

from outlast.net import handshake
from outlast.protocol.framing import Frames, WireError, frame
from outlast.protocol.values import StateVersion, Value
from outlast.system.executor import SerialExecutor

T = TypeVar("T")

_NONCE_BYTES = _PROOF_BYTES = 32
_CHECKSUM_BYTES = 16
_CHUNK_BYTES = 2**20  # Small enough to be hashed while it is still in the CPU's cache.
_BULK_PRIORITY = 2  # Linux's TC_PRIO_BULK: a queue with priorities lets gradients go first.


class PartsWanted(Value):
    version: StateVersion
    parts: list[int]


class PartsOffered(Value):
    sizes: list[int]  # Empty if the sender no longer has them.


class PartStream:
    """Any trouble is an ``OSError``. The bytes move on a thread, and all else on the event loop."""

    def __init__(self, connection: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = connection
        self.is_cut_off = False
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, _BULK_PRIORITY)

    @classmethod
    async def connect(cls, address: str, port: int) -> "PartStream":
        loop = asyncio.get_running_loop()
        try:
            found = socket.getaddrinfo(address.encode(), port, flags=socket.AI_NUMERICHOST)
        except socket.gaierror:  # It is a name, whose look-up may block.
            found = await loop.getaddrinfo(address.encode(), port)
        family, *_, place = min(found, key=lambda item: item[0] != socket.AF_INET)
        stream = cls(socket.socket(family))
        try:
            await loop.sock_connect(stream._socket, place)
        except BaseException:
            stream.close()
            raise
        return stream

    def cut_off(self) -> None:
        """Ends whatever waits. No part that is being sent gets its checksum after this."""
        self.is_cut_off = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut_off()
        self._socket.close()

    # The handshake. The proofs cover the sender's id, so the agent of another job, which has the
    # same token and now has that port, cannot be taken for it.

    async def admit(self, token: bytes, sender: str) -> PartsWanted:
        challenge = secrets.token_bytes(_NONCE_BYTES)
        await self._loop.sock_sendall(self._socket, challenge)
        answer = await self._read(_NONCE_BYTES)
        await self._check(handshake.proof_of(token, _role("receiver", sender), challenge, answer))
        proof = handshake.proof_of(token, _role("sender", sender), challenge, answer)
        await self._loop.sock_sendall(self._socket, proof)
        return await self._read_message(PartsWanted)

    async def offer(self, sizes: list[int]) -> None:
        await self._loop.sock_sendall(self._socket, frame(PartsOffered(sizes)))

    async def ask(self, token: bytes, sender: str, wanted: PartsWanted) -> list[int]:
        """Returns the parts' sizes."""
        challenge, answer = await self._read(_NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
        proof = handshake.proof_of(token, _role("receiver", sender), challenge, answer)
        await self._loop.sock_sendall(self._socket, answer + proof)
        await self._check(handshake.proof_of(token, _role("sender", sender), challenge, answer))
        await self._loop.sock_sendall(self._socket, frame(wanted))
        sizes = (await self._read_message(PartsOffered)).sizes
        if len(sizes) != len(wanted.parts) or min(sizes) <= 0:
            raise ConnectionError("it no longer holds them")
        return sizes

    # The bytes.

    async def run(self, work: Callable[[], T], patience_s: float) -> T:
        """Runs ``work``, which sends or receives. It fails if no byte moves for ``patience_s``."""
        self._socket.setblocking(True)
        timeout = struct.pack("ll", *map(int, divmod(patience_s * 10**6, 10**6)))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeout)
        try:
            thread = SerialExecutor("outlast-copy")
        except RuntimeError as error:  # A limit on threads must cost a copy, and not the agent.
            raise OSError(str(error)) from None
        try:
            return await thread.run(work)
        except BlockingIOError:
            raise TimeoutError(f"no byte came through for {patience_s:g} s") from None
        except asyncio.CancelledError:
            self.cut_off()
            raise
        finally:
            await thread.finish(patience_s)

    def send(self, fd: int, data: memoryview, checksum: bytes | None) -> None:
        """Sends the start of a file, which is mapped as ``data``, with no copy in this process.

        The kernel reads the pages until the peer has them all, and the buffer may be reused as soon
        as this stream is cut off. So a checksum is sent only if no cut came before it was complete:
        it is then that of the true bytes, and the receiver rejects any others.
        """
        hasher, at = xxhash.xxh3_128(), 0
        while at < len(data):
            sent = os.sendfile(self._socket.fileno(), fd, at, min(len(data) - at, 4 * _CHUNK_BYTES))
            if not sent:
                raise ConnectionError("the part has ended early")
            if checksum is None:
                hasher.update(data[at : at + sent])
            at += sent
        if self.is_cut_off:
            raise ConnectionAbortedError
        self._socket.sendall(checksum or hasher.digest())

    def receive(self, data: memoryview, before_chunk: Callable[[int], None]) -> bytes:
        """Fills ``data``, and returns its checksum. ``before_chunk`` gets each offset."""
        hasher = xxhash.xxh3_128()
        for at in range(0, len(data), _CHUNK_BYTES):
            before_chunk(at)
            self._fill(chunk := data[at : at + _CHUNK_BYTES])
            hasher.update(chunk)
        self._fill(checksum := memoryview(bytearray(_CHECKSUM_BYTES)))
        if checksum != hasher.digest():
            raise ConnectionError("a part arrived with a wrong checksum")
        return hasher.digest()

    def _fill(self, data: memoryview) -> None:
        while data:
            received = self._socket.recv_into(data, 0, socket.MSG_WAITALL)
            if not received or self.is_cut_off:
                raise ConnectionError("the connection closed in the middle of a part")
            data = data[received:]

    async def _check(self, proof: bytes) -> None:
        if not hmac.compare_digest(await self._read(_PROOF_BYTES), proof):
            raise ConnectionError("it does not have this job's token")

    async def _read(self, size_bytes: int) -> bytes:
        data = b""
        while len(data) < size_bytes:
            if not (more := await self._loop.sock_recv(self._socket, size_bytes - len(data))):
                raise ConnectionError("it closed the connection")
            data += more
        return data

    async def _read_message(self, kind: type[T]) -> T:
        """It reads no further, since a part may follow."""
        frames: Frames[T] = Frames(kind, _CHUNK_BYTES)
        try:
            while (message := frames.pop()) is None:
                frames.feed(await self._read(frames.lacking_bytes))
        except WireError as error:
            raise ConnectionError(str(error)) from None
        return message


def _role(name: str, sender: str) -> bytes:
    return f"{name} of the parts of {sender}".encode()
