"""Accepts connections, and passes on only those that prove the token and agree with the job."""

import asyncio
from collections.abc import Callable

import msgspec

from outlast.coordinator import handshake
from outlast.coordinator.links import SocketLink
from outlast.coordinator.network import Listener
from outlast.core.messages import NodeMessage
from outlast.core.values import Settings
from outlast.wire import WireError

GREETING_TIMEOUT_S = 10.0
_SPARE_GREETINGS = 256


class Reception:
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
        self._strangers: dict[SocketLink, asyncio.Task[None]] = {}
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: SocketLink(handshake.AGENT_GREETINGS, self._on_connection),
            sock=self._listener.socket,
            backlog=4096,
        )

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._listener.close()
        for link in self._strangers:
            link.abort()

    def _on_connection(self, link: SocketLink) -> None:
        if len(self._strangers) >= self._settings.max_nodes + _SPARE_GREETINGS:
            oldest = next(iter(self._strangers))
            self._strangers.pop(oldest).cancel()
            oldest.abort()
        self._strangers[link] = asyncio.create_task(self._greet(link))

    async def _greet(self, link: SocketLink) -> None:
        try:
            async with asyncio.timeout(GREETING_TIMEOUT_S):
                node = await handshake.examine(link, self._token, self._settings, self._welcome)
        except (OSError, WireError, msgspec.MsgspecError):
            link.abort()
            return
        finally:
            self._strangers.pop(link, None)
        if node is None:
            link.close()
        else:
            link.trust(NodeMessage, self._settings.node_timeout_s)
            self._admit(node, link)
