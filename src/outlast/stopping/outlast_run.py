"""Stops an Outlast run: posts a request in its folder, watches its journal, and verifies."""

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from outlast.checkpoints.journal.records import Resigned
from outlast.coordinator import mailbox
from outlast.coordinator.election.liveness import Liveness, RunObserver
from outlast.errors import UsageError, describe
from outlast.protocol.values import ExitCode
from outlast.stopping.checkpoint_check import CheckpointCheck, after_kill, result_of, with_survivors
from outlast.stopping.options import POLL_S, StopOptions, StopOutcome, StopResult, WaitTimer, result
from outlast.stopping.process_tree import ProcessTree
from outlast.storage.factory import open_storage
from outlast.system.processes import Process
from outlast.verification.api import examine

_EXIT_S = 10.0  # For an agent to exit once its run has ended.
_KILL_S = 30.0  # For a run to end once it has been told to kill its workers.


class OutlastRun:
    def __init__(self, folder: str, agents: list[Process], options: StopOptions) -> None:
        """``agents`` are those of the run that are on this machine, if any."""
        self._options = options
        self._storage = open_storage(folder)
        self._observer = RunObserver(self._storage)
        self._journal = self._observer.journal
        self._tree = ProcessTree(agents, groups=False)
        self._launch = ""
        self._requests: list[str] = []
        self._seen_live = False
        self._problem = ""

    def stop(self, resolve: Callable[[str], str]) -> StopResult:
        """``resolve`` turns a path as the run sees it into one that this process can open."""
        options, journal, where = self._options, self._journal, self._storage.location
        try:
            liveness = self._observer.look()
            if journal.leader is None:
                raise UsageError(f"{where} is not a run folder: no run has started in it")
            if liveness in (Liveness.ENDED, Liveness.CRASHED):
                return self._not_running()
            self._launch, self._seen_live = journal.leader.launch, liveness is Liveness.LIVE
            named = journal.leader.checkpoint_dir
            folder = options.checkpoint_dir or (named and resolve(named))
            check = CheckpointCheck(folder, options)
            committed = journal.last_commit
            self._post(kill=False)
        except OSError as error:
            raise UsageError(f"cannot ask the run to stop: {describe(error)}") from None
        options.say(f"asked the run in {where} to stop")
        timer = WaitTimer(options)
        ended = self._wait(timer, check)
        if not ended and options.kill_after_s is None:
            return self._timed_out(timer)
        killed = not ended
        if killed:
            ended = self._kill(check)
        survivors = self._wait_for_agents(timer)
        if not ended and not self._was_all_local():
            text = f"the run did not end even when told to kill its workers{self._problem}"
            return result(StopOutcome.SURVIVORS, text)
        for request in self._requests:
            mailbox.withdraw(self._storage, request)
        if not self._seen_live and self._launch not in journal.endings:
            # The launch that we asked had already crashed. If a new one is running, the user meant
            # that one.
            self._requests.clear()
            return self.stop(resolve) if self._relaunched else self._not_running()
        found = self._conclude(check, folder, saved=journal.last_commit is not committed)
        found = after_kill(found, options) if killed else found
        why = "still run" if options.kill_after_s is None else "have survived SIGKILL"
        return with_survivors(found, survivors, why)

    def _post(self, *, kill: bool) -> None:
        request = mailbox.StopRequest(self._options.signal, socket.gethostname(), kill)
        self._requests.append(mailbox.post(self._storage, self._launch, request))

    def _has_ended(self) -> bool:
        """Whether the launch that we asked is over. False while storage is unreachable."""
        try:
            liveness = self._observer.look()
        except OSError as error:
            self._problem = f"; {describe(error)}"
            return False
        self._problem = ""
        self._seen_live |= liveness is Liveness.LIVE and not self._relaunched
        return liveness in (Liveness.ENDED, Liveness.CRASHED) or self._relaunched

    @property
    def _relaunched(self) -> bool:
        leader = self._journal.leader
        return leader is not None and leader.launch != self._launch

    def _wait(self, timer: WaitTimer, check: CheckpointCheck) -> bool:
        journal, pause_s = self._journal, POLL_S if self._storage.is_local else 1
        while not self._has_ended():
            if timer.expired:
                return False
            self._tree.refresh()
            state = "the run is saving" if self._seen_live else "no sign of life from the run yet"
            if journal.last_commit is not None:
                state += f"; its latest checkpoint is {journal.last_commit.entry.name}"
            timer.report(state + check.progress_note() + self._problem)
            time.sleep(pause_s)
        return True

    def _kill(self, check: CheckpointCheck) -> bool:
        """Asks the coordinator first: it reaches every node, and can still write a snapshot."""
        self._options.say("the time is up: killing the workers")
        with contextlib.suppress(OSError):
            self._post(kill=True)
        if self._wait(WaitTimer(replace(self._options, kill_after_s=_KILL_S)), check):
            return True
        self._tree.kill()
        return self._has_ended()

    def _was_all_local(self) -> bool:
        """Whether the job had one node, whose processes we could see and kill."""
        leader = self._journal.leader
        return leader is not None and not leader.job and bool(self._tree.roots)

    def _wait_for_agents(self, timer: WaitTimer) -> list[Process]:
        """Waits for the local agents to exit, so that the job can be launched again at once.

        Returns the processes that survive.
        """
        deadline = time.monotonic() + _EXIT_S
        while self._tree.refresh() and (time.monotonic() < deadline or not timer.expired):
            timer.report("the run has ended, and its launcher has yet to exit")
            time.sleep(POLL_S / 2)
        return self._tree.members if self._options.kill_after_s is None else self._tree.kill()

    def _timed_out(self, timer: WaitTimer) -> StopResult:
        doubt = "A save may be under way" if self._seen_live else "It has shown no sign of life"
        text = (
            f"the run has not ended after {timer.limit_s:g} s{self._problem}. {doubt}; nothing was"
            " killed, and the request to stop stands."
        )
        return result(StopOutcome.TIMED_OUT, text)

    def _not_running(self) -> StopResult:
        resigned = self._journal.resigned
        how = (resigned.reason or "it was cut short") if resigned else "its launcher has vanished"
        text = f"the run in {self._storage.location} is not running: {how.splitlines()[0]}"
        return result(StopOutcome.NOT_RUNNING, text)

    def _conclude(self, check: CheckpointCheck, folder: str | None, *, saved: bool) -> StopResult:
        journal = self._journal
        end = journal.endings.get(self._launch) or Resigned(None)
        ours = saved or (folder is None and (end.keeps_checkpoints or bool(journal.entries)))
        if ours and not self._options.no_checkpoint:
            found = self._verify_commit(end, saved=saved)
        else:
            found = check.conclude()
        notes = [found.message]
        if end.exit_code is None:
            notes.append("The launcher was killed before the stop was complete.")
        elif end.exit_code == ExitCode.FINISHED:
            notes.append("The run finished before the stop took effect.")
        elif end.exit_code != ExitCode.STOPPED:
            notes.append(f"The run failed: {end.reason}")
        if self._relaunched:
            notes.append("The run has been started again since; that launch was not stopped.")
        return replace(found, message="\n  ".join(notes))

    def _verify_commit(self, end: Resigned, *, saved: bool) -> StopResult:
        """Verifies the newest commit. It need not be new if the run made no step after it."""
        orderly = end.exit_code in (ExitCode.STOPPED, ExitCode.FINISHED)
        newest = next(reversed(self._journal.entries.values()), None)
        if newest is None:
            if orderly and end.step == 0:
                text = "stopped before the first step: there was nothing to save"
                return result(StopOutcome.STOPPED, text)
            return result(StopOutcome.NO_NEW_CHECKPOINT, "it exited, and the run has no checkpoint")
        current = newest.kind == "state" and end.step is not None and end.step <= newest.step
        finished = end.exit_code == ExitCode.FINISHED  # Then it has saved all that it meant to.
        if not (current or finished or (saved and orderly)):
            text = f"it exited with no checkpoint of its last steps; the latest is {newest.name}"
            return result(StopOutcome.NO_NEW_CHECKPOINT, text)
        path = self._storage.locate(newest.folder)
        found = result_of(self._options.verify(lambda progress: examine(path, progress=progress)))
        notes = [found.message]
        if not newest.finite:
            notes.append("Its weights are not finite, so a resume will pass it over.")
        if end.step is not None and end.step > newest.step:
            notes.append(f"The run had reached step {end.step}; the steps since are made again.")
        return replace(found, message="\n  ".join(notes))
