"""The agent: ``run`` is ``outlast run``, from the parsed command line to the exit code."""

import asyncio
import contextlib
import errno
import math
import os
import resource
import secrets
import signal
import socket
import threading
from collections.abc import Awaitable, Coroutine
from typing import Any, assert_never

from outlast.agent import scanner
from outlast.agent.coordinator_client import Connection, CoordinatorClient
from outlast.agent.discovery import DiscoveryFile, DiscoveryRecord
from outlast.agent.launch import Launch
from outlast.agent.logs import logger
from outlast.agent.run_paths import RunPaths
from outlast.agent.snapshots import SnapshotStore
from outlast.agent.workers import preload
from outlast.agent.workers.fork_client import ForkServer
from outlast.agent.workers.manager import WorkerManager
from outlast.agent.workers.validator import Validator
from outlast.coordinator.election.leader import Over
from outlast.errors import OutlastError, UsageError, describe
from outlast.forkserver.protocol import Preload, search_path
from outlast.net.endpoints import Endpoint, reserve_port
from outlast.net.links import Link
from outlast.protocol import messages as m
from outlast.protocol.report_messages import Scan, Validate
from outlast.protocol.values import ExitCode
from outlast.system.executor import SerialExecutor

_FLUSH_S = 30.0
_STOP_CONSOLE_S = 30.0  # A stop's exit waits no longer for a console that is slow.


def run(launch: Launch) -> m.Dismiss:
    """When it returns, no process that it started is left, and this one has only to exit."""

    async def main() -> m.Dismiss:
        with contextlib.ExitStack() as stack:
            ports = [launch.store_port, *launch.worker_ports]
            outcome = await Agent(launch, [_reserve(stack, launch, port) for port in ports]).run()
        _settle_exit(launch, outcome.code)
        return outcome

    try:
        with contextlib.redirect_stderr(logger.Errors()):
            return asyncio.run(main())
    except Exception as error:
        if not isinstance(error, OutlastError):  # Its traceback may wait for the console.
            _exit_at_the_latest(ExitCode.FAILED)
        raise


def _settle_exit(launch: Launch, code: int) -> None:
    """Neither a late stop signal nor a thread that hangs on storage may change how this ends."""
    for number in _stop_signals(launch):
        asyncio.get_running_loop().remove_signal_handler(number)
        signal.signal(number, signal.SIG_IGN)
    _exit_at_the_latest(code)


def _exit_at_the_latest(code: int) -> None:
    deadline = threading.Timer(_FLUSH_S, os._exit, [code])
    deadline.daemon = True
    deadline.start()


def _stop_signals(launch: Launch) -> set[signal.Signals]:
    return {signal.Signals[name] for name in (*launch.stop_signals, "SIGUSR1")}


def _reserve(stack: contextlib.ExitStack, launch: Launch, port: int) -> int:
    try:
        return int(stack.enter_context(reserve_port(port)).getsockname()[1])
    except OSError as error:
        why = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used: {error.strerror}"
        )
        raise UsageError(f"{launch.store_port_flag}: port {port} {why}") from None


class Agent:
    def __init__(self, launch: Launch, ports: list[int]) -> None:
        self._loop = asyncio.get_running_loop()
        self._launch = launch
        self._ports = ports
        self._id = secrets.token_hex(6)
        self._uplink = CoordinatorClient(launch.rendezvous, launch.settings, self._id, self._say)
        self._tasks: set[asyncio.Task[None]] = set()
        self._outcome: asyncio.Future[m.Dismiss] = self._loop.create_future()
        self._link: Link | None = None
        self._places: RunPaths | None = None
        self._standing = m.FailoverState()
        self._drain: m.Drain | None = None
        self._interrupts = 0
        self._signals = 0
        self._killed = asyncio.Event()
        self._handle_signals()  # Before any child exists.
        self._beacon = DiscoveryFile()  # Likewise, or `outlast stop` would take that for a worker.
        program = launch.program
        self._forks = ForkServer(launch.launcher.environment, program.argv)
        self._forks.on_death = self._on_fork_server_death
        self._snapshots = SnapshotStore(self._say)
        self._manager = WorkerManager(
            launch,
            self._forks,
            self._snapshots,
            report=self._report,
            on_signal=self._request_stop,
            say=self._say,
            run=self._start_task,
        )
        path = search_path(program.kind, program.argv[0])
        self._outlook = (
            preload.look_at(program, path)
            if launch.modules is None
            else preload.PreloadPlan(launch.modules, elastic=False)
        )
        self._validator = (
            Validator(launch.validator, self._forks, self._say) if launch.validator else None
        )
        self._scans = SerialExecutor("outlast-scan")
        if launch.preload and self._outlook.modules:
            self._forks.send(Preload(self._outlook.modules, path))
        if launch.settings.hang_timeout_s and not launch.launcher.ranked:
            self._say("WARNING: --hang-timeout has no effect with --bare")
        elif launch.settings.hang_timeout_s and program.kind == "command":
            self._say("WARNING: --hang-timeout sees inside a program only once it uses @elastic")
        _allow_many_connections()

    async def run(self) -> m.Dismiss:
        try:
            await self._manager.open()
            if self._launch.metrics_at is not None:
                self._export_metrics(*self._launch.metrics_at)
            self._start_task(self._stay_connected())
            self._start_task(self._watch_memory())
            outcome = await self._outcome
            await self._wind_down(outcome)
        finally:
            for task in self._tasks:
                task.cancel()
            self._manager.report_survivors(self._forks.close())
            await self._manager.close(_FLUSH_S)
            if self._uplink.coordinator is not None:  # With no other node, nobody takes over.
                self._uplink.coordinator.close(None)
                await self._uplink.coordinator.closed.wait()
            if self._places is not None:
                await asyncio.wait(
                    [SerialExecutor("upload").run(self._places.upload_logs)], timeout=_FLUSH_S
                )
            if (
                self._outcome.done()
                and not self._outcome.exception()
                and self._outcome.result().text
            ):
                self._say(self._outcome.result().text)
            await self._drain_console()
            self._beacon.close()
        if outcome.death is not None:
            self._launch.launcher.record_failure(outcome.death)
        return outcome

    def _say(self, text: str) -> None:
        logger.say(self._launch.reword(text))

    async def _drain_console(self) -> None:
        """A reader that is behind may catch up, unless someone wants this process gone."""
        outcome, signals = self._outcome, self._signals
        limit_s = math.inf
        if self._interrupts >= self._launch.interrupts_to_kill:
            limit_s = 0
        elif outcome.done() and not outcome.exception():
            limit_s = _STOP_CONSOLE_S if outcome.result().code == ExitCode.STOPPED else limit_s
        await SerialExecutor("outlast-drain").run(
            lambda: logger.drain(lambda waited_s: waited_s >= limit_s or self._signals > signals)
        )

    async def _wind_down(self, outcome: m.Dismiss) -> None:
        """Lets the last trees go in their own time, and a coordinator here serve the others on."""

        async def patiently() -> None:
            for child in self._manager.children.values():
                if not child.dying:
                    child.end("SIGTERM", self._launch.settings.failure_grace_s)
            await self._manager.settled(lambda _: True)
            coordinator = self._uplink.coordinator
            if coordinator is not None and not coordinator.closing and self._drain is None:
                self._say("this node has no workers left, and stays as the job's coordinator")
                await coordinator.closed.wait()

        waits = [asyncio.create_task(patiently()), asyncio.create_task(self._killed.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)

    def _fail(self, error: BaseException) -> None:
        self._killed.set()
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _finish(self, outcome: m.Dismiss) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    async def _watch_memory(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._manager.oom.sample()

    def _export_metrics(self, host: str, port: int) -> None:
        """The server's threads end with the process."""
        try:
            from outlast.agent.exporter import Exporter

            port = Exporter(host, port, lambda: self._places.storage if self._places else None).port
        except ImportError:
            raise UsageError("--metrics-port needs Outlast's `metrics` extra") from None
        except OSError as error:
            raise UsageError(f"--metrics-port: {Endpoint(host, port)}: {describe(error)}") from None
        self._say(f"metrics: http://{Endpoint(host, port)}/metrics")

    # Signals.

    def _handle_signals(self) -> None:
        for number in _stop_signals(self._launch):
            if signal.getsignal(number) != signal.SIG_IGN:
                self._loop.add_signal_handler(number, self._on_signal, number.name)
        self._loop.add_signal_handler(signal.SIGCHLD, lambda: self._forks.reap_orphans())
        # A broken invariant in a callback ends the node. asyncio would log it and go on.
        self._loop.set_exception_handler(self._on_loop_error)

    def _on_loop_error(self, _loop: object, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is not None and not isinstance(error, OSError):
            self._fail(error)

    def _on_signal(self, name: str) -> None:
        self._signals += 1
        self._interrupts += name == "SIGINT"
        if self._interrupts >= self._launch.interrupts_to_kill:
            self._killed.set()
            which = "a second" if self._interrupts > 1 else "an"
            self._finish(
                m.Dismiss(ExitCode.STOPPED, f"killed by {which} interrupt, without saving")
            )
            return
        if self._interrupts == 1 and name == "SIGINT" and self._manager.children:
            self._say("a second Ctrl-C kills")
        self._request_stop(name)

    def _request_stop(self, name: str) -> None:
        whole_job = name == "SIGUSR1" or self._launch.indispensable
        if self._drain is None or whole_job > self._drain.whole_job:
            self._drain = m.Drain(name, whole_job)
            self._report(self._drain)
        if self._outcome.done() and self._uplink.coordinator is not None:
            self._uplink.coordinator.close(None)
        elif self._link is None:
            self._leave_unless_reconnected()

    def _leave_unless_reconnected(self) -> None:
        if self._drain is None:
            return
        settings, text = self._launch.settings, f"stopped on request ({self._drain.signal})"
        if not self._manager.children:
            self._finish(m.Dismiss(ExitCode.STOPPED, text))
            return
        wait_s = min(settings.shutdown_timeout_s, 3 * settings.node_timeout_s)
        self._say(f"{self._drain.signal} received: waiting up to {wait_s:g} s for a coordinator")

        def give_up() -> None:
            if self._link is None:
                self._killed.set()
                self._finish(m.Dismiss(ExitCode.STOPPED, f"{text}, cut off and with no checkpoint"))

        self._loop.call_later(wait_s, give_up)

    def _on_fork_server_death(self) -> None:
        self._killed.set()
        text = "the fork server has died, so all workers of this node are being killed"
        self._finish(m.Dismiss(ExitCode.FAILED, text))

    # The coordinator.

    async def _stay_connected(self) -> None:
        manager = self._manager
        while True:
            connection = await self._uplink.connect()
            if isinstance(connection, Over):
                self._finish(m.Dismiss(connection.code, connection.text))
                return
            # Those that are ending would be news to a new coordinator, and could confuse its ranks.
            await manager.settled(lambda child: child.dying)
            lost: asyncio.Future[str] = self._loop.create_future()
            self._join(connection)
            connection.link.start(self._on_command, lost.set_result)
            reason = await asyncio.shield(lost)
            self._link = None
            if self._outcome.done():
                return
            self._say(f"lost the coordinator: {reason}")
            self._snapshots.forget_pending()
            manager.on_coordinator_lost()
            if self._validator is not None:
                self._validator.cancel()
            await manager.settled(lambda child: child.released)
            self._leave_unless_reconnected()

    def _join(self, connection: Connection) -> None:
        launch, election = self._launch, self._uplink.election
        if self._places is None or self._places.storage is not election.journal.storage:
            self._places = RunPaths(election.journal.storage, self._id)
            logger.point_to(self._places.logs)
        self._beacon.show(DiscoveryRecord(self._places.run_dir, election.sees_folder))
        self._link = connection.link
        self._report(
            m.Join(
                host=socket.gethostname(),
                address=connection.address,
                workers=launch.workers,
                store_port=self._store_port(),
                node_rank=launch.rendezvous.node_rank,
                worker_ports=self._ports[1:],
                via=connection.via,
                sees_folder=election.sees_folder,
                cannot_save=launch.cannot_save,
                stands_by=launch.rendezvous.replaced,
                declared=self._outlook.elastic or self._manager.elastic,
                reporting=self._manager.reporting,
                probed=launch.program.kind != "command" and launch.launcher.ranked,
                survivors=[child.survivor for child in self._manager.children.values()],
                held=self._snapshots.held(),
                standing=self._standing,
            )
        )
        if self._drain is not None:
            self._report(self._drain)

    def _store_port(self) -> int:
        """Rank 0 of a plain script gets the very port that the user named, as under torchrun."""
        rendezvous = self._launch.rendezvous
        named = rendezvous.node_rank == 0 and not rendezvous.etcd and not self._launch.worker_ports
        if rendezvous.endpoint and rendezvous.lends_port and named and not self._outlook.elastic:
            return rendezvous.endpoint.port
        return self._ports[0]

    def _report(self, message: m.NodeMessage) -> None:
        if self._link is not None:
            self._link.send(message)
        elif isinstance(message, m.FromWorker) and isinstance(message.report, m.SnapshotStaged):
            self._snapshots.drop(message.report.stamp)

    def _on_command(self, command: m.AgentCommand) -> None:
        manager, snapshots, places = self._manager, self._snapshots, self._places
        assert places is not None
        match command:
            case m.Spawn():
                manager.spawn(command, places)
            case m.StopWorker() | m.DumpStack() | m.ToWorker():
                self._command_child(command)
            case m.FailoverState():
                self._standing = command
                manager.address = self._uplink.address = command.address
            case m.KeepSnapshot():
                snapshots.keep(command.stamp, {c.local_rank for c in manager.children.values()})
            case m.DropSnapshot():
                snapshots.drop(command.stamp)
            case m.PinSnapshot() | m.UnpinSnapshot():
                snapshots.pin(command.stamp, pinned=isinstance(command, m.PinSnapshot))
            case m.WriteSnapshot():
                self._answer(snapshots.write(command, places.storage))
            case Scan():
                self._answer(self._scans.run(lambda: scanner.scan(command, places.storage)))
            case Validate():
                assert self._validator is not None
                self._answer(self._validator.run(command, places))
            case m.Say():
                self._say(command.text)
            case m.Dismiss():
                self._finish(command)
            case _:
                assert_never(command)

    def _command_child(self, command: m.StopWorker | m.DumpStack | m.ToWorker) -> None:
        child = self._manager.children.get(command.worker)
        if child is None or child.status.done():
            return
        if isinstance(command, m.StopWorker):
            child.end(command.signal, command.grace_s)
        elif isinstance(command, m.DumpStack):
            self._start_task(self._manager.inspect(child, kill=command.kill))
        else:
            self._manager.tell(child, command.order)

    def _answer(self, work: Awaitable[m.NodeMessage]) -> None:
        async def answer(link: Link | None) -> None:
            message = await work
            if link is self._link:  # A later coordinator knows nothing of this order.
                self._report(message)

        self._start_task(answer(self._link))


def _allow_many_connections() -> None:
    """After the fork server has started, so that the workers keep the user's limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
