"""Serves this node's snapshot parts to other agents, and fetches theirs, as the coordinator says.

``core/snapshots/copies/copier.py`` decides, and ``net/part_stream.py`` is the protocol.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

from outlast import wording
from outlast.agent import memory
from outlast.agent.snapshots.buffers import Buffer, ShortOfMemory
from outlast.agent.snapshots.store import Part, SnapshotStore
from outlast.errors import describe
from outlast.net.endpoints import Listener, PortTaken
from outlast.net.part_stream import PartStream, PartsWanted
from outlast.protocol.agent_messages import CopiesFetched, CopyPortOpened, FetchCopies, MemoryShort

_CONNECT_S = 4.0  # Enough for two lost packets.
_MAX_STRANGERS = 256  # Connections that have yet to prove the token.
_MEMORY_CHECK_BYTES = 32 * 2**20


class CopyService:
    def __init__(
        self,
        store: SnapshotStore,
        node: str,
        token: bytes,
        patience_s: float,
        run: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        """``run`` starts a task, and ends the agent if that task fails."""
        self._store = store
        self._node = node
        self._token = token
        self._patience_s = patience_s
        self._run = run
        self._listener: Listener | None = None
        self._strangers: dict[PartStream, None] = {}
        self._receiving: dict[PartStream, asyncio.Event] = {}  # Set once its buffers are free.

    def open_port(self, host: str) -> CopyPortOpened:
        """``host`` is empty for all addresses."""
        if self._listener is None:
            try:
                self._listener = Listener(host, 0)
            except PortTaken:
                return CopyPortOpened(problem="all ports are in use")
            except OSError as error:
                return CopyPortOpened(problem=describe(error))
            self._run(self._accept(self._listener))
        return CopyPortOpened(self._listener.port)

    async def fetch(self, command: FetchCopies) -> CopiesFetched:
        wanted, problem, short = command.wanted, None, False
        began = time.monotonic()
        try:
            async with asyncio.timeout(min(_CONNECT_S, self._patience_s)):
                stream = await PartStream.connect(command.address, command.port)
            with (
                contextlib.closing(stream),
                self._store.transferring(wanted.version, stream.cut_off),
            ):
                await self._receive(stream, command)
        except ShortOfMemory as error:
            problem, short = str(error), True
            self._store.buffers.close_free_copies()
        except OSError as error:
            problem = _why(error)
        seconds = time.monotonic() - began
        return CopiesFetched(wanted.version, command.source, wanted.parts, problem, short, seconds)

    def check_memory(self) -> MemoryShort | None:
        """Call it once a second."""
        if (problem := self._store.buffers.shortage()) is None:
            return None
        self._store.buffers.close_free_copies()
        return MemoryShort(problem, self._store.held_copies())

    async def _receive(self, stream: PartStream, command: FetchCopies) -> None:
        store, wanted = self._store, command.wanted
        async with asyncio.timeout(self._patience_s):
            request = PartsWanted(wanted.version, wanted.parts)
            sizes = await stream.ask(self._token, command.source, request)
        # A copy that was cut off holds its buffers until its thread has noticed.
        for freed in [freed for other, freed in self._receiving.items() if other.is_cut_off]:
            await freed.wait()
        if not store.is_kept(wanted.version):
            raise ConnectionAbortedError("they are no longer needed")
        buffers = store.buffers.for_copies(sizes)
        self._receiving[stream] = asyncio.Event()
        try:
            parts = await stream.run(
                lambda: [_fill(stream, *each) for each in zip(buffers, sizes, strict=True)],
                self._patience_s,
            )
            if stream.is_cut_off:
                raise ConnectionAbortedError("they are no longer needed")
        except BaseException:
            for buffer in buffers:
                buffer.free()
            raise
        finally:
            self._receiving.pop(stream).set()
        store.add_copies(wanted, dict(zip(wanted.parts, parts, strict=True)))

    async def _accept(self, listener: Listener) -> None:
        listener.listen()
        with contextlib.closing(listener):
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener.socket)
                except OSError:  # Out of descriptors, or it has hung up already.
                    await asyncio.sleep(0.05)
                else:
                    self._run(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        """It reports no trouble, since the other end does."""
        with connection, contextlib.suppress(OSError):
            stream = PartStream(connection)
            wanted = await self._admit(stream)
            held = self._store.parts(wanted.version) if self._store.is_kept(wanted.version) else {}
            if not held.keys() >= set(wanted.parts):
                await stream.offer([])
                return
            parts = [held[number] for number in wanted.parts]
            views = [part.buffer.view()[: part.size_bytes] for part in parts]

            def send_all() -> None:
                for part, view in zip(parts, views, strict=True):
                    stream.send(part.buffer.fd, view, part.checksum)

            with self._store.transferring(wanted.version, stream.cut_off):
                await stream.offer([part.size_bytes for part in parts])
                await stream.run(send_all, self._patience_s)

    async def _admit(self, stream: PartStream) -> PartsWanted:
        if len(self._strangers) >= _MAX_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cut_off()
        self._strangers[stream] = None
        try:
            async with asyncio.timeout(self._patience_s):
                return await stream.admit(self._token, self._node)
        finally:
            self._strangers.pop(stream, None)


def _fill(stream: PartStream, buffer: Buffer, size_bytes: int) -> Part:
    is_new = buffer.untouched_bytes > _MEMORY_CHECK_BYTES

    def check_memory(at: int) -> None:
        """The room was there at the start, but other agents on this machine saw the same room."""
        if is_new and at % _MEMORY_CHECK_BYTES == 0:
            left_bytes, reserve_bytes = memory.available_bytes(), memory.reserve_bytes()
            if left_bytes < reserve_bytes:
                raise ShortOfMemory(
                    f"memory fell to {wording.size(left_bytes)} while a part of"
                    f" {wording.size(size_bytes)} came in, and {wording.size(reserve_bytes)} must"
                    " stay free"
                )

    data = buffer.view(writable=True)[:size_bytes]
    return Part(buffer, size_bytes, stream.receive(data, check_memory))


def _why(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return "no answer" if isinstance(error, TimeoutError) and not error.args else describe(error)
