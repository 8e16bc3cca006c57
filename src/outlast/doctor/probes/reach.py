"""Tries the way to other nodes, with the protocol that copies snapshots.

It listens on a port that the kernel chooses. So do the copies, gloo, NCCL, and a coordinator that
has taken over, so a firewall treats all of them alike.
"""

import asyncio
import contextlib
import os
import time

from outlast.agent.snapshots.buffers import Buffer
from outlast.doctor.messages import Peer, Reach, Reaches
from outlast.doctor.redaction import explain
from outlast.net.endpoints import Listener
from outlast.net.part_stream import PartStream, PartsWanted
from outlast.protocol.values import StateVersion

_SMALL_BYTES = 2**16  # Several packets, which a link with a wrong MTU drops.
_TIMED_BYTES = 16 * 2**20
_SENDER = "outlast doctor"


class ReachProbe:
    def __init__(self, host: str, token: bytes, patience_s: float) -> None:
        """``host`` is empty for all addresses."""
        self._token = token
        self._patience_s = patience_s
        self._listener = Listener(host, 0)
        self.port = self._listener.port
        self._buffer = Buffer()
        os.ftruncate(self._buffer.fd, _TIMED_BYTES)

    async def serve(self) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        self._listener.listen()
        with contextlib.closing(self._listener):
            async with asyncio.TaskGroup() as tasks:
                while True:
                    try:
                        connection, _ = await loop.sock_accept(self._listener.socket)
                        tasks.create_task(self._send(PartStream(connection)))
                    except OSError:  # Out of descriptors, or it has hung up already.
                        await asyncio.sleep(0.05)

    async def try_peers(self, peers: list[Peer], limit_s: float) -> Reaches:
        trials = (self._fetch(peer, peer is peers[0], limit_s) for peer in peers)
        return Reaches(await asyncio.gather(*trials))

    async def _send(self, stream: PartStream) -> None:
        with contextlib.closing(stream), contextlib.suppress(OSError):
            async with asyncio.timeout(self._patience_s):
                wanted = await stream.admit(self._token, _SENDER)
                data = self._buffer.view()[: _TIMED_BYTES if any(wanted.parts) else _SMALL_BYTES]
                await stream.offer([len(data)])
            await stream.run(lambda: stream.send(self._buffer.fd, data, None), self._patience_s)

    async def _fetch(self, peer: Peer, timed: bool, limit_s: float) -> Reach:
        waiting_s, waiting_for = self._patience_s, "answer"
        try:
            async with asyncio.timeout(waiting_s):
                stream = await PartStream.connect(peer.address, peer.port)
            with contextlib.closing(stream):
                waiting_for = "greeting"
                async with asyncio.timeout(waiting_s):
                    wanted = PartsWanted(StateVersion(0, 0, 0), [int(timed)])
                    await stream.ask(self._token, _SENDER, wanted)
                data = memoryview(bytearray(_TIMED_BYTES if timed else _SMALL_BYTES))
                waiting_s, waiting_for, began = limit_s, "end of the data", time.monotonic()
                async with asyncio.timeout(waiting_s):
                    await stream.run(lambda: stream.receive(data, lambda _: None), self._patience_s)
                return Reach(peer, "", timed * round(len(data) / (time.monotonic() - began)))
        except ConnectionRefusedError:
            return Reach(peer, "the connection was refused")
        except (OSError, UnicodeError) as error:
            silent = isinstance(error, TimeoutError) and not error.args
            return Reach(peer, f"no {waiting_for} in {waiting_s:g} s" if silent else explain(error))
