"""One node's part: it answers the head's requests until the verdict comes."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar, assert_never

import msgspec

from outlast.agent.launch import Launch
from outlast.doctor import messages as m
from outlast.doctor.probes import folder, health, machine, trials
from outlast.doctor.probes.reach import ReachProbe
from outlast.doctor.redaction import explain, redact
from outlast.net.endpoints import reserve_port
from outlast.net.links import Link
from outlast.protocol.addresses import is_loopback
from outlast.storage.factory import open_storage
from outlast.system.executor import SerialExecutor

T = TypeVar("T")
_CONNECT_S = 10.0


class Blocking:
    """Runs calls in turn, on a thread that is left behind if one of them hangs."""

    def __init__(self, timeout_s: float) -> None:
        self._executor = SerialExecutor("outlast-doctor")
        self._timeout_s = timeout_s

    async def run(self, what: str, call: Callable[[], T]) -> T:
        running = self._executor.run(call)
        try:
            await asyncio.wait([running], timeout=self._timeout_s)
            if not running.done():
                raise TimeoutError(f"{what} had not ended after {self._timeout_s:g} s")
            return running.result()
        finally:
            running.cancel()


class Node:
    def __init__(
        self, launch: Launch, token: bytes, address: str, via: str, timeout_s: float
    ) -> None:
        self._launch = launch
        self._address, self._via = address, via
        self._timeout_s = timeout_s
        self._blocking = Blocking(timeout_s)
        self._scratch: folder.Scratch | None = None
        # As a job does, it listens on all addresses only if other hosts may come.
        endpoint = launch.rendezvous.endpoint
        host = "127.0.0.1" if endpoint is None else address if is_loopback(endpoint.host) else ""
        self._reach = ReachProbe(host, token, min(_CONNECT_S, timeout_s))
        self._store_socket = reserve_port()

    async def serve(self, link: Link) -> m.Verdict:
        """Raises ``ConnectionError`` if the head is lost."""
        requests: asyncio.Queue[m.Request] = asyncio.Queue()
        end: asyncio.Future[m.Verdict | str] = asyncio.get_running_loop().create_future()

        def receive(message: m.Request | m.Verdict | str) -> None:
            if not isinstance(message, m.Verdict | str):
                requests.put_nowait(message)
            elif not end.done():
                end.set_result(message)

        async def answer() -> None:
            while True:
                link.send(await self._answer(await requests.get()))

        link.start(receive, receive)
        with self._store_socket:
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(work) for work in (answer(), self._reach.serve())]
                outcome = await end
                for task in running:
                    task.cancel()
        link.close()
        if isinstance(outcome, str):
            raise ConnectionError(outcome)
        return outcome

    async def remove_scratch(self) -> None:
        """For a node that leaves before the verdict. The head may have been killed."""
        if self._scratch is not None:
            with contextlib.suppress(*folder.ERRORS):
                await self._blocking.run("the removal", self._scratch.remove)

    async def _answer(self, request: m.Request) -> m.Answer:
        match request:
            case m.Describe():
                return await self._describe()
            case m.TryFolder():
                return await self._use_folder(request)
            case m.AwaitChange():
                return await self._await_change()
            case m.TryPeers():
                return await self._reach.try_peers(request.peers, self._timeout_s)
            case m.TryTorch():
                return await trials.try_torch(request, self._timeout_s)
            case _:
                assert_never(request)

    async def _describe(self) -> m.Machine:
        listed, problems = await health.check(self._launch, self._timeout_s)
        described = await SerialExecutor("outlast-describe").run(
            lambda: machine.describe(self._launch, self._address, listed)
        )
        return msgspec.structs.replace(
            described,
            via=self._via,
            port=self._reach.port,
            store_port=self._store_socket.getsockname()[1],
            health_problems=problems,
        )

    async def _use_folder(self, request: m.TryFolder) -> m.FolderUse:
        location = self._launch.rendezvous.run_dir or request.location
        try:
            scratch = self._scratch = folder.Scratch(open_storage(location), request.scratch)
            return await self._blocking.run("a write and a read", lambda: scratch.use(request.node))
        except folder.ERRORS as error:
            return m.FolderUse(location=redact(location), problem=explain(error))

    async def _await_change(self) -> m.ChangeSeen:
        scratch, limit_s = self._scratch, self._launch.settings.node_timeout_s
        assert scratch is not None
        try:  # A short --timeout must not cut the wait that a job would have.
            blocking = Blocking(self._timeout_s + limit_s)
            return await blocking.run("a read", lambda: scratch.await_change(limit_s))
        except folder.ERRORS:
            return m.ChangeSeen(None)
