"""How the nodes meet: at the job's endpoint, with the job's handshake.

The node that would be the coordinator becomes the head. A doctor knocks before the handshake, and
an agent does not. So a coordinator hangs up on a doctor, and a head on an agent, which tries again:
neither can join or turn away the other.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from outlast.agent.endpoint import open_endpoint
from outlast.agent.launch import Launch
from outlast.checkpoints.journal.records import Leader
from outlast.coordinator.acceptor import HANDSHAKE_TIMEOUT_S
from outlast.coordinator.election.etcd_lease import EtcdLease
from outlast.doctor.messages import Answer, Request, Verdict
from outlast.doctor.redaction import explain
from outlast.errors import OutlastError, UsageError
from outlast.net import endpoints, handshake
from outlast.net.endpoints import Endpoint, Listener
from outlast.net.links import SocketLink
from outlast.protocol.addresses import is_loopback
from outlast.protocol.framing import WireError, frame
from outlast.protocol.values import Message
from outlast.system.executor import SerialExecutor

_QUIET_S = 2.0  # A wait shorter than this is not worth a line.
_SPARES_S = 2.0  # For nodes beyond the maximum.


class Knock(Message):
    pass


class NoMeeting(OutlastError):
    """Its text says what was waited for, and what to change."""


@dataclass(frozen=True, slots=True)
class Hosting:
    listener: Listener
    address: str


class Meeting:
    def __init__(self, launch: Launch, timeout_s: float, say: Callable[[str], None]) -> None:
        self._rendezvous, self._settings = launch.rendezvous, launch.settings
        self._timeout_s = timeout_s
        self._say = say
        self._loop = asyncio.get_running_loop()
        self._executor = SerialExecutor("outlast-meeting")
        self._etcd: EtcdLease | None = None
        self._problem = "no answer"
        self.token = b""
        self.refused: list[str] = []

    async def find_head(self) -> Hosting | SocketLink:
        """Returns a ``Hosting`` if this node is the head, and else its link to the head."""
        rendezvous, began, told = self._rendezvous, self._loop.time(), False
        assert rendezvous.endpoint is not None
        try:
            async with asyncio.timeout(self._timeout_s):
                self.token = await self._executor.run(handshake.find_token)
                while (found := await self._try_once(rendezvous.endpoint)) is None:
                    waited_s = self._loop.time() - began
                    if waited_s > _QUIET_S and not told:
                        self._say(f"waiting for the head at {rendezvous.endpoint}: {self._problem}")
                        told = True
                    await asyncio.sleep(min(0.05 + waited_s / 10, 1))
                return found
        except UsageError as error:
            raise NoMeeting(explain(error)) from None
        except TimeoutError:
            raise NoMeeting(
                f"found no head at {rendezvous.endpoint} in {self._timeout_s:g} s: {self._problem}"
            ) from None

    async def gather(self, listener: Listener) -> list[SocketLink]:
        """For the head. Waits for the other nodes as a job does, and closes the port."""
        settings, began = self._settings, self._loop.time()
        links: list[SocketLink] = []
        arrival = asyncio.Event()

        async def await_nodes(nodes: int, limit_s: float) -> bool:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limit_s):
                    while 1 + len(links) + len(self.refused) < nodes:
                        arrival.clear()
                        await arrival.wait()
                    return True
            return False

        async def admit(connection: socket.socket) -> None:
            if link := await self._admit(connection):
                links.append(link)
            arrival.set()

        admissions: set[asyncio.Task[None]] = set()

        async def accept() -> None:
            while True:
                try:
                    connection, _ = await self._loop.sock_accept(listener.socket)
                    admissions.add(task := asyncio.create_task(admit(connection)))
                    task.add_done_callback(admissions.discard)
                except OSError:  # Out of descriptors, or it has hung up already.
                    await asyncio.sleep(0.05)

        listener.listen()
        accepting = asyncio.create_task(accept())
        try:
            if not await await_nodes(settings.min_nodes, min(_QUIET_S, self._timeout_s)):
                self._say(f"waiting up to {self._timeout_s:g} s for {settings.min_nodes} nodes")
            if await await_nodes(settings.min_nodes, began + self._timeout_s - self._loop.time()):
                await await_nodes(settings.max_nodes, min(settings.last_call_s, self._timeout_s))
                if self._rendezvous.node_rank is None:
                    await asyncio.sleep(_SPARES_S)
        finally:
            for task in (tasks := [accepting, *admissions]):
                task.cancel()
            await asyncio.wait(tasks)
            listener.close()
            if self._etcd is not None:
                await asyncio.wait([self._executor.run(self._etcd.resign)], timeout=self._timeout_s)
        return links

    async def _try_once(self, endpoint: Endpoint) -> Hosting | SocketLink | None:
        link = None
        try:
            place = await self._executor.run(lambda: self._locate(endpoint))
            if not isinstance(place, Endpoint):
                return place
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                _, link = await self._loop.create_connection(
                    lambda: SocketLink(handshake.COORDINATOR_MESSAGES), place.host, place.port
                )
                link.send(Knock())
                await handshake.introduce(link, self.token, socket.gethostname(), self._settings)
        except BaseException as error:
            if link is not None:
                link.abort()
            if not isinstance(error, OSError | UnicodeError | WireError):
                raise
            self._problem = _why(error, connected=link is not None)
            return None
        link.trust(Request | Verdict, self._settings.node_timeout_s)
        return link

    def _locate(self, endpoint: Endpoint) -> Hosting | Endpoint | None:
        """Blocks."""
        rendezvous, settings = self._rendezvous, self._settings
        if not rendezvous.etcd:
            opened = open_endpoint(rendezvous, first=True)
            if opened is None:
                return endpoint
            return Hosting(opened.listener, rendezvous.local_address or opened.address)
        # The key is not the job's. It is never renewed, and outlasts the wait for the nodes.
        lease_s = 2 * self._timeout_s + _SPARES_S
        etcd = EtcdLease(endpoint, f"{settings.rdzv_id}/doctor", rendezvous.options, lease_s)
        if head := etcd.observe():
            return Endpoint(head.address, head.port)
        address = rendezvous.local_address or endpoints.address_towards(endpoint)
        with contextlib.ExitStack() as stack:
            listener = Listener(address if is_loopback(address) else "", 0)
            stack.callback(listener.close)
            head = Leader(
                run_id="",
                node="",
                host=socket.gethostname(),
                pid=os.getpid(),
                machine="",
                job="",
                address=address,
                port=listener.port,
                lease_s=lease_s,
            )
            if not etcd.acquire(head):
                return None
            stack.pop_all()
        self._etcd = etcd
        return Hosting(listener, address)

    async def _admit(self, connection: socket.socket) -> SocketLink | None:
        knock, link = frame(Knock()), None
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                if await self._loop.sock_recv(connection, len(knock)) != knock:
                    raise ConnectionError
                _, link = await self._loop.connect_accepted_socket(
                    lambda: SocketLink(handshake.AGENT_MESSAGES), connection
                )
                welcome = handshake.Welcome("", "", 0, "")
                host = await handshake.accept(link, self.token, self._settings, welcome)
        except BaseException as error:
            link.abort() if link else connection.close()
            if not isinstance(error, OSError | WireError | msgspec.MsgspecError):
                raise
            return None
        if host is None:
            self.refused.append(link.remote_address)
            link.close()
            return None
        link.trust(Answer, self._settings.node_timeout_s)
        return link


def _why(error: Exception, *, connected: bool) -> str:
    if connected:
        return "what listens there does not answer as outlast doctor does"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    return "no answer" if isinstance(error, TimeoutError) else explain(error)
