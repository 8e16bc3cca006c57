"""Runs the core for one term: feeds it events and the time, and carries out its actions."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Callable
from typing import assert_never

import msgspec

from outlast.checkpoints.journal import Fenced, Finished, Resigned, RunFolderGone
from outlast.checkpoints.store import CheckpointStore
from outlast.coordinator import folder_watcher
from outlast.coordinator.acceptor import Acceptor
from outlast.coordinator.election.leader import Election
from outlast.coordinator.event_log import EventLog
from outlast.coordinator.inbox import Inbox
from outlast.coordinator.mailbox import Request, Stacks, reply
from outlast.coordinator.time_limit import Scheduler, TimeLimitWatcher
from outlast.core import actions as a
from outlast.core.context import JobResult
from outlast.core.job import Job
from outlast.core.membership.rendezvous import Succession
from outlast.core.telemetry.narration import narrate
from outlast.errors import UsageError, describe
from outlast.net.endpoints import Listener
from outlast.net.handshake import Welcome
from outlast.net.links import Link, LocalLink, SocketLink
from outlast.protocol import records
from outlast.protocol.messages import Dismiss, Say
from outlast.protocol.values import ExitCode, Settings
from outlast.system.executor import SerialExecutor

RENEWALS_PER_LEASE = 6
CLOSING_TIMEOUT_S = 60.0
TICK_S = 0.5
ASLEEP_AFTER_S = 2.0  # With no event for this long, in spite of the ticks, we were suspended.
_EVENTS_PATIENCE_S = 5.0
_NARRATE_TO_NODES = 32  # In a larger job only the coordinator's console tells the story.


class Coordinator:
    """Made by the node that has just won the election."""

    def __init__(
        self,
        election: Election,
        settings: Settings,
        node: str,
        say: Callable[[str], None],
        scheduler: Scheduler | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._election = election
        self._settings = settings
        self._node = node
        self._say = say
        self._scheduler = scheduler
        self._tenure: TimeLimitWatcher | None = None
        journal = election.journal
        assert journal.leader is not None
        self._welcome = Welcome(journal.storage.location, journal.leader.run_id, journal.term, node)
        self._ledger = CheckpointStore(journal)
        self._storage_errands = SerialExecutor("outlast-ledger")
        self._lease_errands = SerialExecutor("outlast-lease")
        self._events = EventLog(journal)
        self._links: dict[str, Link] = {}
        # Lost nodes, which may be alive and watching the lease: until when.
        self._missing: dict[str, float] = {}
        self._dismissed: set[str] = set()
        self._gone: RunFolderGone | None = None
        self._handled_at = self._loop.time()
        self._reception: Acceptor | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._renewing = asyncio.create_task(self._keep_lease())
        self._inbox = Inbox(journal.storage, journal.leader.launch)
        self._watches: list[asyncio.Task[None]] = []
        self._watcher = None
        if settings.checkpoint_dir is not None:  # Others need not wait for the formats' import.
            from outlast.coordinator.checkpoint_watcher import CheckpointWatcher

            self._watcher = CheckpointWatcher(settings, self._handle, say)
        self._farewell: Dismiss | None = None
        self._closing: asyncio.Task[None] | None = None
        self.closed = asyncio.Event()

    async def open(self, succession: Succession, listener: Listener | None, token: bytes) -> Link:
        """Recovers the catalog and begins to serve. Returns the link of its own node."""
        welcome, settings, journal = self._welcome, self._settings, self._election.journal
        try:
            catalog = await self._storage_errands.run(self._ledger.recover)
        except OSError as error:
            if self._election.waits_for_storage:
                raise
            raise UsageError(f"--run-dir: cannot use {describe(error)}") from None
        self._job = Job(
            settings,
            catalog,
            run_id=welcome.run_id,
            term=welcome.term,
            own_node=self._node,
            succession=succession,
            now=self._loop.time(),
        )
        host, takeover = socket.gethostname(), succession != "none"
        if succession == "crash":
            former = [node for term, node in journal.leaders.items() if term != journal.term]
            self._miss(former[-1] if former else "the former leader")
        run = welcome.run_id, welcome.term, host, welcome.run_dir
        self._log(records.RunStarted(*run, takeover, settings.score))
        for problem in journal.damage:
            self._log(records.JournalDamaged(problem))
        for remark in [*self._ledger.remarks, *self._election.remarks]:
            self._warn(remark)
        ours, theirs = LocalLink.pair()
        self._handled_at = self._loop.time()
        self._admit(self._node, ours)
        serving = self._inbox.serve(lambda: self._job.takes_requests, self._obey)
        self._watches.append(asyncio.create_task(serving))
        self._watches.append(asyncio.create_task(folder_watcher.watch(journal, self._on_gone)))
        if self._watcher is not None:
            self._watches.append(asyncio.create_task(self._watcher.serve()))
        for watch in self._watches:  # Raises a bug of theirs in the loop, which ends the node.
            watch.add_done_callback(lambda task: task.cancelled() or task.result())
        if self._scheduler is not None:
            self._tenure = TimeLimitWatcher(
                self._scheduler, self._job, self._say, takeover=takeover
            )
            self._watches.append(asyncio.create_task(self._tenure.watch(self._handle)))
        if listener is not None:
            self._reception = Acceptor(listener, token, settings, welcome, self._admit)
            self._reception.lend_port(None)
        return theirs

    @property
    def closing(self) -> bool:
        return self._closing is not None

    def close(self, code: ExitCode | None, *, resign: bool = True) -> None:
        """Ends the term. With no exit code, the other nodes go on and elect a successor."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(code, resign))
            if self._timer is not None:
                self._timer.cancel()
            if self._reception is not None:
                self._reception.close()
            for watch in self._watches:
                watch.cancel()

    async def _close(self, code: ExitCode | None, resign: bool) -> None:
        if resign:  # Before the links close, so that the others find the seat empty.
            resigned = Resigned(code)
            if self._farewell is not None:
                job, text = self._job, self._farewell.text
                resigned = Resigned(code, text, job.furthest_step, job.keeps_checkpoints)
            await self._events.flush(_EVENTS_PATIENCE_S)  # Who sees the end can read its story.
            self._storage_errands.run(lambda: self._election.resign(resigned))
            if not await self._storage_errands.finish(CLOSING_TIMEOUT_S):
                self._say(
                    f"gave up waiting for {self._welcome.run_dir} after {CLOSING_TIMEOUT_S:g} s"
                )
            elif self._tenure is not None and code is ExitCode.STOPPED:
                # Before the farewell: a scheduler may kill all nodes once the first has exited.
                await self._tenure.conclude()
        self._renewing.cancel()
        for link in self._links.values():
            if self._farewell is not None:
                link.send(self._farewell)
            link.close()
        await self._events.close(CLOSING_TIMEOUT_S if resign else 0)
        await self._storage_errands.finish(0 if resign else CLOSING_TIMEOUT_S)
        await self._lease_errands.finish(0)
        for link in self._links.values():
            if isinstance(link, SocketLink) and resign:
                await link.gone.wait()
        self.closed.set()

    def _step_down(self, why: str) -> None:
        if self._closing is None:
            self._say(f"this node is no longer the coordinator: {why}")
            self.close(None, resign=False)

    async def _keep_lease(self) -> None:
        interval_s = self._settings.node_timeout_s / RENEWALS_PER_LEASE
        while True:
            await asyncio.sleep(interval_s)
            if self._closing is not None and self._election.journal.resigned:
                return
            renewal = self._lease_errands.run(self._election.renew)
            while not (await asyncio.wait([renewal], timeout=interval_s))[0]:
                self._check_lease()
            if not renewal.result():
                self._step_down("another has taken over")
            self._check_lease()

    def _check_lease(self, *, slept: bool = False) -> None:
        """While every node is with us, none will take over: storage may be away for a while."""
        if self._election.leading():
            return
        now = self._loop.time()
        if slept or any(now < until for until in self._missing.values()):
            self._step_down(f"it could not renew its lease in {self._welcome.run_dir} in time")

    def _miss(self, node: str) -> None:
        """A node that is cut off notices that, looks for a leader, and in the end gives up."""
        patience_s = 2 * self._settings.node_timeout_s + self._settings.join_timeout_s
        self._missing[node] = self._loop.time() + patience_s

    def _on_gone(self, gone: RunFolderGone) -> None:
        """Workers read and report checkpoints by the old path, so a job that has any must end."""
        if self._closing is not None:
            return
        context, news = self._job.context, str(gone) != str(self._gone)
        self._gone = gone
        over = context.ending_is_bad or context.ending_is(ExitCode.FINISHED)
        ends = self._job.keeps_checkpoints and not over
        if news:
            self._warn(f"{gone}{': ending the job' * ends}")
        if ends:
            context.end(JobResult(ExitCode.FAILED, str(gone)))
            self._handle(a.Tick())

    def _admit(self, node: str, link: Link) -> None:
        if self._closing is not None:
            link.close()
            return
        if node in self._links:  # It noticed before we did that its connection is dead.
            self._links[node].close()
            self._on_lost(node, "it connected anew")
        self._links[node] = link
        self._missing.pop(node, None)
        self._dismissed.discard(node)
        link.start(
            lambda message: self._handle(a.Received(node, message)),
            lambda reason: self._on_lost(node, reason),
        )

    def _on_lost(self, node: str, reason: str) -> None:
        if self._closing is None:
            del self._links[node]
            if node not in self._dismissed:
                self._miss(node)
            self._handle(a.NodeLost(node, reason))

    def _handle(self, event: a.Event) -> None:
        now = self._loop.time()
        idle_s, self._handled_at = now - self._handled_at, now
        self._check_lease(slept=idle_s > ASLEEP_AFTER_S)  # Before anything else.
        if self._closing is not None:
            return
        if self._tenure is not None:
            self._tenure.note(event)
        actions = self._job.handle(a.Slept(idle_s), now) if idle_s > ASLEEP_AFTER_S else []
        actions += self._job.handle(event, now)
        if self._reception is not None:
            self._reception.lend_port(self._job.store_port)
        # What frees the workers goes out before what is only said.
        for action in sorted(actions, key=_urgency):
            self._perform(action)
        deadline = min(self._job.deadline or math.inf, now + TICK_S)
        if self._timer is None or deadline < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._on_timer)

    def _obey(self, request: Request) -> None:
        if isinstance(request, Stacks):
            self._handle(a.StacksAsked(request.name))
        else:
            self._handle(a.StopAsked(request.signal, request.host, request.kill))

    def _on_timer(self) -> None:
        self._timer = None
        self._handle(a.Tick())

    def _perform(self, action: a.Action) -> None:
        ledger = self._ledger
        match action:
            case a.Send():
                if link := self._links.get(action.node):
                    link.send(action.command)
                    if isinstance(action.command, Dismiss):
                        self._dismissed.add(action.node)
            case a.Log():
                self._log(action.record)
            case a.Stage() | a.Reserve():
                find = ledger.stage if isinstance(action, a.Stage) else self._reserve
                self._store(
                    lambda: a.StagingReady(action.stamp, find(action.name)),
                    lambda problem: a.StagingReady(action.stamp, problem=problem),
                )
            case a.Commit():
                self._store(
                    lambda: self._commit(action),
                    lambda problem: a.CommitFinished(action.stamp, problem),
                )
            case a.Discard():
                self._store(lambda: ledger.discard(action.folder))
            case a.Amend():
                self._store(lambda: ledger.amend(action.entry))
            case a.Delete():
                self._store(lambda: ledger.delete(action.entry))
            case a.Reply():
                storage = self._election.journal.storage
                self._store(lambda: reply(storage, action.request, action.stacks))
            case a.MarkFinished():
                self._store(lambda: self._election.journal.append(Finished()))
            case a.VerifyScriptCheckpoints():
                assert self._watcher is not None
                self._watcher.ask(action)
            case a.Close():
                self._farewell = action.farewell and self._last_words(action.farewell)
                self.close(action.code)
            case _:
                assert_never(action)

    def _last_words(self, farewell: Dismiss) -> Dismiss:
        if self._gone is None or not self._job.keeps_checkpoints or not farewell.code:
            return farewell
        latest = self._job.saves.catalog.latest()
        text = folder_watcher.last_words(self._gone, farewell.text, latest.name if latest else None)
        return msgspec.structs.replace(farewell, text=text)

    def _reserve(self, name: str) -> str:
        folder_watcher.require_in_place(self._election.journal)  # The workers are about to write.
        return self._ledger.reserve(name)

    def _commit(self, commit: a.Commit) -> a.CommitFinished:
        try:
            self._ledger.commit(commit.folder, commit.entry, commit.files, commit.rejected)
        except OSError:
            with contextlib.suppress(OSError):
                self._ledger.discard(commit.folder)
            raise
        return a.CommitFinished(commit.stamp)

    def _store(
        self, call: Callable[[], a.Event | None], failed: Callable[[str], a.Event] | None = None
    ) -> None:
        def done(future: "asyncio.Future[a.Event | None]") -> None:
            try:
                event = future.result()
            except Fenced as error:
                self._step_down(str(error))
                return
            except OSError as error:
                if isinstance(error, RunFolderGone):
                    self._on_gone(error)
                event = failed(describe(error)) if failed else None
                if event is None and not isinstance(error, RunFolderGone):
                    self._say(f"WARNING: {describe(error)}")
            if event is not None:
                self._handle(event)

        self._storage_errands.run(call).add_done_callback(done)

    def _warn(self, text: str) -> None:
        self._log(records.Warned(text.encode(errors="backslashreplace").decode()))

    def _log(self, record: records.Record) -> None:
        self._events.append(record)
        if isinstance(record, records.StopRequested) and self._watcher is not None:
            self._watcher.note_stop()
        text = narrate(record, several_nodes=self._settings.max_nodes > 1)
        if text is None:
            return
        self._say(text)
        one_console = self._settings.max_workers is not None  # A trainer's shows every node.
        if len(self._links) <= _NARRATE_TO_NODES and not one_console:
            for node, link in self._links.items():
                if node != self._node:
                    link.send(Say(text))


def _urgency(action: a.Action) -> int:
    if isinstance(action, a.Log):
        return 1
    last = isinstance(action, a.Close) or (
        isinstance(action, a.Send) and isinstance(action.command, Dismiss)
    )
    return 2 if last else 0
