"""Carries out the coordinator's commands about snapshots."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, assert_never

from outlast.agent.launch import Launch
from outlast.agent.snapshots.buffers import Buffers
from outlast.agent.snapshots.copies import CopyService
from outlast.agent.snapshots.store import SnapshotStore
from outlast.protocol import agent_messages as am
from outlast.protocol.addresses import is_loopback
from outlast.storage.base import Storage


class SnapshotService:
    def __init__(
        self,
        launch: Launch,
        node: str,
        token: bytes,
        *,
        report: Callable[[am.NodeMessage], None],
        reply_with: Callable[[Awaitable[am.NodeMessage]], None],
        say: Callable[[str], None],
        run: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        """``reply_with`` reports a result, unless the coordinator has changed meanwhile."""
        paced = launch.settings.snapshot_every is None
        self.store = SnapshotStore(Buffers(say), report, paced=paced)
        self._copies = CopyService(self.store, node, token, launch.settings.node_timeout_s, run)
        self._endpoint = launch.rendezvous.endpoint
        self._report = report
        self._reply_with = reply_with

    def obey(self, command: am.SnapshotCommand, local_ranks: set[int], storage: Storage) -> None:
        store = self.store
        match command:
            case am.KeepSnapshot():
                store.keep(command.version, local_ranks, command.fallback)
            case am.ReleaseSnapshot():
                store.release(command.version)
            case am.DropSnapshot():
                store.drop(command.version)
            case am.PinSnapshot() | am.UnpinSnapshot():
                store.pin(command.version, pinned=isinstance(command, am.PinSnapshot))
            case am.WriteSnapshot():
                self._reply_with(store.write(command, storage))
            case am.OpenCopyPort():
                assert self._endpoint is not None
                only_here = is_loopback(self._endpoint.host) and is_loopback(command.address)
                self._report(self._copies.open_port(command.address if only_here else ""))
            case am.FetchCopies():
                store.keep_too(command.wanted.version)
                self._reply_with(self._copies.fetch(command))
            case am.DropCopies():
                store.drop_copies(command.version, command.parts)
            case _:
                assert_never(command)

    def check_memory(self) -> None:
        """Call it once a second."""
        if short := self._copies.check_memory():
            self._report(short)
