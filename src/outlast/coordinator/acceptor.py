"""Accepts connections, and passes on only those that prove the token and agree with the job."""

import asyncio
import socket
from collections.abc import Callable

import msgspec

from outlast.net import handshake
from outlast.net.endpoints import Listener
from outlast.net.links import SocketLink
from outlast.protocol.agent_messages import NodeMessage
from outlast.protocol.framing import WireError
from outlast.protocol.values import Settings

HANDSHAKE_TIMEOUT_S = 10.0
_EXTRA_HANDSHAKES = 256


class Acceptor:
    def __init__(
        self,
        listener: Listener,
        token: bytes,
        settings: Settings,
        welcome: handshake.Welcome,
        admit: Callable[[str, SocketLink], None],
    ) -> None:
        self._listener = listener
        self._token = token
        self._settings = settings
        self._welcome = welcome
        self._admit = admit
        self._unauthenticated: dict[SocketLink, asyncio.Task[None]] = {}
        self._serving: asyncio.Task[None] | None = None

    def yield_port(self, port: int | None) -> None:
        """Stops listening while ``port`` is ours, and otherwise listens.

        As under torchrun, rank 0 serves its store on --master-port, which is also our port.
        Existing connections stay, and no node can join a job of fixed size meanwhile anyway.
        """
        if port == self._listener.port:
            self._stop_listening()
        elif self._serving is None and self._listener.listen():
            self._serving = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener.socket)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.connect_accepted_socket(
                    lambda: SocketLink(handshake.AGENT_MESSAGES, self._on_connection), connection
                )
            except OSError:  # Out of descriptors, or it has hung up already.
                await asyncio.sleep(0.05)

    def _stop_listening(self) -> None:
        if self._serving is not None:
            self._serving.cancel()
            asyncio.get_running_loop().remove_reader(self._listener.socket)
            self._serving = None
        self._listener.socket.close()

    def close(self) -> None:
        self._stop_listening()
        self._listener.close()
        for link in self._unauthenticated:
            link.abort()

    def _on_connection(self, link: SocketLink) -> None:
        if len(self._unauthenticated) >= self._settings.max_nodes + _EXTRA_HANDSHAKES:
            oldest = next(iter(self._unauthenticated))
            self._unauthenticated.pop(oldest).cancel()
            oldest.abort()
        self._unauthenticated[link] = asyncio.create_task(self._authenticate(link))

    async def _authenticate(self, link: SocketLink) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                node = await handshake.accept(link, self._token, self._settings, self._welcome)
        except (OSError, WireError, msgspec.MsgspecError):
            link.abort()
            return
        finally:
            self._unauthenticated.pop(link, None)
        if node is None:
            link.close()
        else:
            link.trust(NodeMessage, self._settings.node_timeout_s)
            self._admit(node, link)
