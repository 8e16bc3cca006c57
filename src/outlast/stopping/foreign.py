"""Stops another launcher's job. Only the workers are signalled, so that they have time to save.

A launcher such as torchrun that gets the signal itself kills its workers after a short grace.
"""

import signal
import time
from dataclasses import replace

from outlast.errors import UsageError
from outlast.stopping import agents
from outlast.stopping.agents import RunningAgent
from outlast.stopping.checkpoint_check import CheckpointCheck, after_kill, with_survivors
from outlast.stopping.options import POLL_S, StopOptions, StopOutcome, StopResult, WaitTimer, result
from outlast.stopping.process_tree import ProcessTree, describe_all, identity
from outlast.stopping.worker_search import SETTLED_S, WorkerSearch, WorkerSet
from outlast.system.processes import Process
from outlast.wording import count

_STEADY_S = 0.5  # A launcher starts its workers within this of each other.
_LINGER_S = 10.0  # torch's loaders take 5 s to notice that their worker is gone.


class ForeignJob:
    def __init__(self, root: Process, options: StopOptions, *, is_container: bool) -> None:
        self._root = root
        self._options = options
        self._number = signal.Signals[options.signal]
        self._tree = ProcessTree([root], whole_namespace=is_container)
        self._signalled: dict[tuple[int, int], int] = {}  # To pids in the user's namespace.
        # The workers last seen, and since when they have been the same.
        self._last_seen: tuple[list[tuple[int, int]], float] = [], 0.0

    def discover(self) -> WorkerSet | list[RunningAgent] | StopResult:
        """Waits for the workers, or for Outlast's own agents if the job turns out to be ours."""
        options, tree = self._options, self._tree
        timer = WaitTimer(
            replace(options, timeout_s=options.discovery_timeout_s, kill_after_s=None)
        )
        while True:
            members = tree.refresh()
            if not self._root.is_running():
                text = "it exited before its workers were ready; nothing was signalled"
                return result(StopOutcome.EXITED_EARLY, text)
            if ours := agents.among(members):
                if all(agent.record.run_dir for agent in ours):
                    return ours
                state, hopeless = "outlast run has not joined its job", False
            else:
                job = WorkerSearch(members, options.match).find()
                self._check_rights(job.workers or [self._root])
                state, hopeless = self._why_not_ready(job, timed_out=timer.expired)
                if not state:
                    return job
            if hopeless or timer.expired:
                text = f"{state}; nothing was signalled. The processes are:\n{tree.describe()}"
                return result(StopOutcome.WRONG_WORKERS, text)
            timer.report(state)
            time.sleep(POLL_S)

    def stop(self, job: WorkerSet, folder: str | None) -> StopResult:
        options = self._options
        check = CheckpointCheck(folder, options)
        launched = ProcessTree(job.launchers)
        self._signal(job)
        timer = WaitTimer(options)
        exited = self._wait(job, launched, timer, check)
        if exited:
            self._wait_for_rest(timer, launched)
        if not exited and options.kill_after_s is None:
            saving = any(identity(process) in self._signalled for process in launched.members)
            who = "it has not exited" if saving else "its workers have exited, but not its launcher"
            text = (
                f"after {timer.limit_s:g} s {who}{check.progress_note(now=True)}."
                " A save may be under way, so nothing was killed; only --kill-after kills."
            )
            found = result(StopOutcome.TIMED_OUT, text)
        elif options.kill_after_s is not None and self._tree.refresh():
            options.say(f"the time is up: killing {describe_all(self._tree.members)}")
            survivors = self._tree.kill()
            found = check.conclude()
            found = replace(found, killed=True) if exited else after_kill(found, options)
            found = with_survivors(found, survivors, "have survived SIGKILL")
        else:
            left = launched.refresh()
            if not left and self._root.is_running():
                options.say(
                    f"the launcher has exited, but {describe_all([self._root])} above it runs on"
                )
            why = "have outlived their launcher, and only --kill-after would end them"
            found = with_survivors(check.conclude(), left, why)
        return replace(found, signalled=tuple(self._signalled.values()))

    def _why_not_ready(self, job: WorkerSet, *, timed_out: bool) -> tuple[str, bool]:
        """Returns why the workers are not ready, or "", and whether more waiting is useless."""
        options, workers = self._options, job.workers
        identities = sorted(map(identity, workers))
        if identities != self._last_seen[0]:
            self._last_seen = identities, time.monotonic()
        steady = time.monotonic() - self._last_seen[1] >= _STEADY_S or timed_out
        steady |= all(worker.age_s() >= SETTLED_S for worker in workers)
        wanted = options.workers or (None if options.match else job.expected_count)
        found = f"found {count(len(workers), 'worker')}"
        if wanted is not None and len(workers) != wanted:
            return f"{found}, and there should be {wanted}", steady and len(workers) > wanted
        if not workers:
            return f"{found} (--match says which processes they are)", False
        if len(job.launchers) > 1 and wanted is None and options.match is None:
            return (f"{found} of {len(job.launchers)} launchers; confirm with --workers", steady)
        unready = [w for w in workers if not w.handles(self._number) and w.age_s() < SETTLED_S]
        if not steady or (unready and not timed_out and not options.no_checkpoint):
            return f"{found}, still starting", False
        return "", False

    def _check_rights(self, targets: list[Process]) -> None:
        if forbidden := [process for process in targets if not process.is_ours_to_signal()]:
            raise UsageError(
                f"you may not signal {describe_all(forbidden)}: run this as the job's user, or"
                " with sudo"
            )

    def _signal(self, job: WorkerSet) -> None:
        options, workers = self._options, job.workers
        unhandled = [worker for worker in workers if not worker.handles(self._number)]
        if unhandled and not options.no_checkpoint:
            options.say(
                f"WARNING: no handler for {options.signal} is set in {describe_all(unhandled)}"
            )
        self._signalled |= {identity(worker): worker.inner_pid() for worker in workers}
        for worker in workers:
            worker.signal(self._number)
        for worker in workers:
            if worker.state == "T":
                worker.signal(signal.SIGCONT)
        options.say(
            f"sent {options.signal} to {count(len(workers), 'worker')}: {describe_all(workers)}"
        )

    def _wait(
        self, job: WorkerSet, launched: ProcessTree, timer: WaitTimer, check: CheckpointCheck
    ) -> bool:
        """Returns whether the launchers and their workers have exited in time."""
        while True:
            self._tree.refresh()
            members = launched.refresh()
            working = [worker for worker in job.workers if worker.is_running()]
            if not working and not any(launcher.is_running() for launcher in job.launchers):
                return True
            if timer.expired:
                return False
            state = f"{len(working)} of {count(len(job.workers), 'worker')} left"
            timer.report(state + check.progress_note())
            if not working:
                fresh = WorkerSearch(members, self._options.match).find()
                launchers = set(map(identity, fresh.launchers))
                again = launchers == set(map(identity, job.launchers)) and not any(
                    identity(worker) in launchers for worker in fresh.workers
                )
                if again and not self._why_not_ready(fresh, timed_out=False)[0]:
                    self._options.say("the launcher has started new workers")
                    self._signal(job := fresh)
            time.sleep(POLL_S)

    def _wait_for_rest(self, timer: WaitTimer, launched: ProcessTree) -> None:
        """Waits for the launcher's other processes to exit: up to ``--kill-after``, if given."""
        deadline = time.monotonic() + _LINGER_S
        while (left := self._tree.refresh()) and not timer.expired:
            launched.refresh()
            if self._options.kill_after_s is None and time.monotonic() > deadline:
                return
            timer.report(f"the launcher has exited; {describe_all(left)} not yet")
            time.sleep(POLL_S)
