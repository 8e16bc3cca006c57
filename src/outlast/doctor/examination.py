"""One node's ``outlast doctor``, from the parsed flags to the exit code."""

import asyncio
import contextlib
import os
import signal
import socket
import tempfile
from collections.abc import Callable

from outlast.agent.agent import allow_many_connections
from outlast.agent.launch import Launch
from outlast.coordinator.election.config import DEFAULT_ROOT, may_use_default_root
from outlast.doctor.findings import judgement
from outlast.doctor.head import Head
from outlast.doctor.meeting import Hosting, Meeting, NoMeeting
from outlast.doctor.messages import Verdict
from outlast.doctor.node import Blocking, Node
from outlast.doctor.probes import folder
from outlast.doctor.record import Finding, FolderRecord, Record
from outlast.doctor.redaction import explain, redact
from outlast.errors import OutlastError
from outlast.net.links import LocalLink, SocketLink
from outlast.storage.factory import open_storage

_FAREWELL_S = 3.0


class Examination:
    def __init__(
        self,
        launch: Launch,
        *,
        state_bytes: int | None,
        timeout_s: float,
        say: Callable[[str], None],
        show: Callable[[Record, list[Finding]], None],
    ) -> None:
        """``show`` is called on the head, and on a node that has found no head."""
        self._launch = launch
        self._state_bytes = state_bytes
        self._timeout_s = timeout_s
        self._say, self._show = say, show
        chosen = launch.rendezvous.run_dir or launch.rendezvous.default_run_dir
        default = DEFAULT_ROOT if may_use_default_root() else tempfile.gettempdir()
        self._storage = open_storage(chosen or default)
        self._record = Record(
            FolderRecord(redact(self._storage.location), chosen=bool(chosen)),
            cannot_save=launch.cannot_save,
        )

    def run(self) -> int:
        os.environ.update(self._launch.launcher.environment)
        allow_many_connections()
        try:
            return asyncio.run(self._examine())
        except asyncio.CancelledError:
            raise OutlastError("a signal has ended the examination") from None

    async def _examine(self) -> int:
        task, record = asyncio.current_task(), self._record
        assert task is not None
        for number in (signal.SIGTERM, signal.SIGHUP):  # The scratch folder is still removed.
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await self._look_for_live_run()
        if self._launch.rendezvous.endpoint is None or record.folder.live_run:
            return await self._lead(b"", "127.0.0.1", [])
        meeting = Meeting(self._launch, self._timeout_s, self._say)
        try:
            found = await meeting.find_head()
        except NoMeeting as error:
            record.meeting_problem = str(error)
            return await self._lead(b"", "127.0.0.1", [])
        if not isinstance(found, Hosting):
            return await self._follow(meeting.token, found)
        links = await meeting.gather(found.listener)
        record.tried_peers, record.refused = True, meeting.refused
        return await self._lead(meeting.token, found.address, links)

    async def _look_for_live_run(self) -> None:
        record = self._record.folder
        # A run that has crashed on another machine shows as such after three of its leases.
        blocking = Blocking(self._timeout_s + 3 * self._launch.settings.node_timeout_s)
        try:
            record.live_run, record.quarantine = await blocking.run(
                "the search for a live run", lambda: folder.find_run(self._storage)
            )
        except folder.ERRORS as error:
            record.problem = explain(error)

    async def _lead(self, token: bytes, address: str, links: list[SocketLink]) -> int:
        record = self._record
        ours, theirs = LocalLink.pair()
        node = Node(self._launch, token, address, "", self._timeout_s)
        head = Head([ours, *links], record, self._timeout_s)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(node.serve(theirs))
            await head.describe_nodes()
            if not record.folder.live_run:
                if not record.folder.problem:
                    await head.try_folder(self._storage, self._launch.settings.node_timeout_s)
                await head.try_network()
                await head.try_torch()
            findings = judgement.judge(record, self._launch.settings, self._state_bytes)
            # The report comes first: a scheduler may end the head once another node has exited.
            self._show(record, findings)
            code = 0 if judgement.can_run(findings) else 1
            text = f"{judgement.summary(findings)} The report is on {socket.gethostname()}."
            head.dismiss(Verdict(code, text))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                for link in links:
                    await link.gone.wait()
        return code

    async def _follow(self, token: bytes, link: SocketLink) -> int:
        address = self._launch.rendezvous.local_address or link.local_address
        node = Node(self._launch, token, address, link.remote_address, self._timeout_s)
        head = link.remote_address
        try:
            verdict = await node.serve(link)
        except ConnectionError as error:
            await node.remove_scratch()
            raise OutlastError(f"the head at {head} was lost: {error}") from None
        self._say(verdict.text)
        return verdict.code
