"""The workers of this node: starting them, relaying for them, and reporting how they end."""

import asyncio
import functools
import os
import secrets
import socket
import struct
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from outlast.agent.launch import Launch
from outlast.agent.memory import OomDetector
from outlast.agent.run_paths import RunPaths
from outlast.agent.snapshots.store import SnapshotStore
from outlast.agent.workers.child import ChildProcess, until
from outlast.agent.workers.fork_client import ForkServer
from outlast.agent.workers.framework_preload import FrameworkPreloader
from outlast.core.snapshots import rescue
from outlast.errors import describe
from outlast.forkserver.protocol import ATTACH_VARIABLE, RECORD_VARIABLE
from outlast.net.endpoints import interface_of
from outlast.net.links import SocketLink
from outlast.protocol import agent_messages as am
from outlast.protocol import local_messages as lm
from outlast.protocol import messages as m
from outlast.protocol.framing import WireError
from outlast.protocol.report_messages import Registered
from outlast.system.processes import Process

_CREDENTIALS = struct.Struct("iII")


class WorkerManager:
    def __init__(
        self,
        launch: Launch,
        forks: ForkServer,
        preloader: FrameworkPreloader,
        snapshots: SnapshotStore,
        *,
        report: Callable[[am.NodeMessage], None],
        on_signal: Callable[[str], None],
        say: Callable[[str], None],
        run: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        """``run`` starts a task, and ends the agent if that task fails."""
        self._launch = launch
        self._forks = forks
        self._preloader = preloader
        self._snapshots = snapshots
        self._report = report
        self._on_signal = on_signal
        self._say = say
        self._run = run
        self._address = f"outlast-{secrets.token_hex(16)}"  # An abstract socket leaves no file.
        self._server: asyncio.Server | None = None
        self._changed = asyncio.Event()
        self._last_outputs: list[ChildProcess] = []
        self._last_holder: ChildProcess | None = None
        self.oom = OomDetector()
        self.children: dict[str, ChildProcess] = {}
        self.elastic = False
        self.reporting = False
        self.state_bytes = 0  # Of the whole job, as the latest part that was staged here suggests.
        self.address = "127.0.0.1"

    async def open(self) -> None:
        self._server = await asyncio.get_running_loop().create_unix_server(
            lambda: SocketLink(lm.Attach, lambda link: self._run(self._authenticate(link))),
            f"\0{self._address}",
        )

    async def close(self, timeout_s: float) -> None:
        """Waits for the remaining output. Call it once every process has exited."""
        if self._server is not None:
            self._server.close()
        outputs = [c.output for c in [*self._last_outputs, *self.children.values()] if c.output]
        outputs.append(self._forks.output)
        await until(lambda: all(output.ended for output in outputs), timeout_s)

    async def wait_until_gone(self, condition: Callable[[ChildProcess], bool]) -> None:
        """Returns once no child that meets the condition is left."""
        while any(map(condition, self.children.values())):
            self._changed.clear()
            await self._changed.wait()

    def spawn(self, spawn: am.Spawn, paths: RunPaths) -> None:
        self.paths = paths
        self.address = spawn.address
        self.elastic |= spawn.elastic
        forks = self._preloader.ready_server or self._forks
        child = ChildProcess(spawn.worker, forks, spawn.local_rank, spawn.rank)
        self.children[child.id] = child
        self._run(self._supervise(child, spawn))

    def send(self, child: ChildProcess, command: m.WorkerCommand) -> None:
        if isinstance(command, m.InitGroup):
            child.member, child.quiesced, child.rank = True, None, command.rank
            if child.output is not None:
                child.output.log_path, child.output.rank = (
                    self.paths.log(command.rank),
                    command.rank,
                )
            command = msgspec.structs.replace(command, interface=self._interface())
        if isinstance(command, m.InitGroup | m.Restore) and isinstance(
            command.source, m.FromMemory
        ):
            command = msgspec.structs.replace(
                command, buffers=self._snapshots.paths(command.source.version)
            )
        child.released |= isinstance(command, m.Release) and not child.takes_snapshots
        child.send(command)

    async def dump_stack(self, child: ChildProcess, *, kill: bool) -> None:
        self._report(am.StackDumped(child.id, await child.stack(), kill))
        if kill:
            child.end(None, 0)

    def on_coordinator_lost(self) -> None:
        """Stops training. If this is a partition, the other side may be about to train on."""
        grace_s = self._launch.settings.failure_grace_s
        # Workers that restart would lose their state. So one of them first leaves it with us.
        holders = (c for c in self.children.values() if c.takes_snapshots and not c.dying)
        self._last_holder = next(holders, None)
        for child in self.children.values():
            if child.released:
                continue
            if child is self._last_holder:
                child.send(lm.StageAlone())
                child.end(None, max(grace_s, rescue.LIMIT_S))
            elif not self.elastic:
                child.end("SIGTERM", grace_s)
            elif child.member:
                child.send(m.Interrupt())

    def report_survivors(self, survivors: list[Process]) -> None:
        for process in survivors:
            self._say(process.survival_warning())

    async def _supervise(self, child: ChildProcess, spawn: am.Spawn) -> None:
        # Wait until dead workers' descendants are gone: they may hold a GPU or a port.
        await self.wait_until_gone(lambda other: other is not child and other.status.done())
        if not child.status.done():
            self._start(child, spawn)
        exit_status = await child.wait_for_exit(self.oom.claim)
        self._snapshots.on_exit(child.id)
        if digests := child.last_digests():  # They tell whether a peer's state can replace its own.
            self._report(am.FromWorker(child.id, m.DigestsReported(digests)))
        # Report a crash at once, because its peers are blocked until the coordinator hears of it.
        # Report a worker that we stopped only once its process tree is gone.
        early = not child.stop_requested or (child.member and self.elastic)
        if early:
            self._report(am.Exited(child.id, exit_status))
        self.report_survivors(await child.kill_descendants())
        del self.children[child.id]
        self._last_outputs = [
            c for c in [*self._last_outputs, child] if c.output and not c.output.ended
        ]
        if child.killed_after_grace:
            self._say(f"rank {child.rank} had not exited after its grace time, and was killed")
        if not early:
            self._report(am.Exited(child.id, exit_status))
        self._changed.set()

    def _start(self, child: ChildProcess, spawn: am.Spawn) -> None:
        launch, paths = self._launch, self.paths
        try:
            plan = launch.launcher.plan(spawn, paths.logs)
        except OSError as error:
            self._say(f"cannot start rank {spawn.rank}: {describe(error)}")
            child.status.set_result(1)
            return
        several = launch.settings.max_nodes > 1 and spawn.nodes > 1
        given = os.environ | launch.launcher.environment
        if several and "GLOO_SOCKET_IFNAME" not in given and launch.launcher.ranked:
            # gloo would go by the host's name, which often stands for loopback.
            plan.environment["GLOO_SOCKET_IFNAME"] = self._interface()
        self._preloader.worker_variables.update(plan.environment)
        if launch.attach:
            plan.environment[ATTACH_VARIABLE] = "1"
        if self._preloader.is_recording:
            plan.environment[RECORD_VARIABLE] = "1"
        address = self._address if launch.launcher.ranked else None
        child.start(launch.program, plan, paths.log(spawn.rank), address)

    def _interface(self) -> str | None:
        return interface_of(self.address if self._launch.settings.max_nodes > 1 else "127.0.0.1")

    async def _authenticate(self, link: SocketLink) -> None:
        credentials = link.socket.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        try:
            async with asyncio.timeout(60 if uid == os.geteuid() else 0):
                secret = (await link.receive_handshake()).secret.encode()
        except (OSError, WireError):
            secret = b""
        for child in self.children.values():
            free = child.link is None or child.link.gone.is_set()
            if (
                free
                and not child.status.done()
                and secrets.compare_digest(child.secret.encode(), secret)
            ):
                child.attach(link, pid)
                link.trust(lm.FromOwnWorker, None)
                validates = self._launch.validator is not None
                link.send(lm.Attached(self.paths.run_dir, child.page_path, validates))
                link.start(functools.partial(self._on_message, child), lambda _: None)
                return
        link.abort()

    def _on_message(self, child: ChildProcess, message: lm.FromOwnWorker) -> None:
        match message:
            case lm.Attach():
                return
            case lm.Signalled():
                if not child.signalled:  # Otherwise we sent the signal ourselves.
                    self._on_signal(message.signal)
                return
            case lm.AcquireBuffer():
                self.state_bytes = message.size_bytes * message.parts
                self._run(self._grant_buffer(child, message))
                return
            case lm.PrepareBuffers():
                paths = self._snapshots.buffers.prepare(child.local_rank, message.size_bytes)
                child.send(lm.BuffersPrepared(paths))
                return
            case lm.Imported():
                self._preloader.on_imported(message)
                return
            case m.Heartbeat():
                child.has_stepped |= message.step > 0
                if child.local_rank == 0 and not message.waiting:
                    self._preloader.on_heartbeat(message)
            case m.SnapshotStaged():
                message = msgspec.structs.replace(message, state_bytes=self.state_bytes)
                self._snapshots.on_staged(message)
                if child is self._last_holder and message.version.copy == lm.ALONE:
                    if message.problem is None:
                        self._snapshots.keep(message.version, {child.local_rank})
                    child.end("SIGTERM", self._launch.settings.failure_grace_s)
            case m.RequestRestore():
                child.takes_snapshots = True
            case m.Quiesced():
                self.elastic, child.member, child.quiesced = True, False, message
            case Registered():
                self.reporting = True
            case m.WorkerRaised():
                child.note_error(message.error)
                child.member, child.quiesced = False, None
        self._report(am.FromWorker(child.id, message))

    async def _grant_buffer(self, child: ChildProcess, request: lm.AcquireBuffer) -> None:
        child.send(
            await self._snapshots.acquire(child.id, child.local_rank, request, self.paths.spill)
        )
        if child.status.done():
            self._snapshots.on_exit(child.id)
