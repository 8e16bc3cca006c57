"""Stopping a job by its process: signal the workers alone, and let their launcher wait for them."""

import signal
import time
from dataclasses import replace

from outlast.core.failures.root_cause import count
from outlast.errors import UsageError
from outlast.stopping import agents, proof
from outlast.stopping.agents import RunningAgent
from outlast.stopping.options import (
    LOOK_EVERY_S,
    StopOptions,
    StopOutcome,
    StopResult,
    StopWait,
    result,
)
from outlast.stopping.process_tree import ProcessTree, identity, name_all
from outlast.stopping.workers import SETTLED_S, Search, Staff
from outlast.system.processes import Process

_STEADY_S = 0.5  # A launcher starts its workers within this of each other.
_LINGER_S = 10.0  # torch's loaders take 5 s to notice that their worker is gone.


class ForeignJob:
    def __init__(self, root: Process, order: StopOptions, *, is_container: bool) -> None:
        self._root = root
        self._order = order
        self._number = signal.Signals[order.signal]
        self._family = ProcessTree([root], whole_namespace=is_container)
        self._signalled: dict[tuple[int, int], int] = {}  # With their pids as the user knows them.
        self._roll: tuple[list[tuple[int, int]], float] = [], 0.0  # The workers, and since when.

    def discover(self) -> Staff | list[RunningAgent] | StopResult:
        """Waits for the workers, or for Outlast's own agents if the job turns out to be ours."""
        order, family = self._order, self._family
        vigil = StopWait(replace(order, timeout_s=order.discovery_timeout_s, kill_after_s=None))
        while True:
            members = family.look()
            if not self._root.is_running():
                text = "it exited before its workers were ready; nothing was signalled"
                return result(StopOutcome.EXITED_EARLY, text)
            if ours := agents.among(members):
                if all(agent.sign.run_dir for agent in ours):
                    return ours
                state, hopeless = "outlast run has not joined its job", False
            else:
                staff = Search(members, order.match).staff()
                self._check_rights(staff.workers or [self._root])
                state, hopeless = self._shortfall(staff, impatient=vigil.over)
                if not state:
                    return staff
            if hopeless or vigil.over:
                text = f"{state}; nothing was signalled. The processes are:\n{family.tree()}"
                return result(StopOutcome.WRONG_WORKERS, text)
            vigil.tell(state)
            time.sleep(LOOK_EVERY_S)

    def stop(self, staff: Staff, folder: str | None) -> StopResult:
        order = self._order
        script = proof.Proof(folder, order)
        job = ProcessTree(staff.launchers)
        self._signal(staff)
        vigil = StopWait(order)
        exited = self._wait(staff, job, vigil, script)
        if exited:
            self._linger(vigil, job)
        if not exited and order.kill_after_s is None:
            saving = any(identity(process) in self._signalled for process in job.members)
            who = "it has not exited" if saving else "its workers have exited, but not its launcher"
            text = (
                f"after {vigil.limit_s:g} s {who}{script.glance(now=True)}."
                " A save may be under way, so nothing was killed; only --kill-after kills."
            )
            found = result(StopOutcome.TIMED_OUT, text)
        elif order.kill_after_s is not None and self._family.look():
            order.say(f"the time is up: killing {name_all(self._family.members)}")
            survivors = self._family.kill()
            found = script.conclude()
            found = replace(found, killed=True) if exited else proof.after_kill(found, order)
            found = proof.with_survivors(found, survivors, "have survived SIGKILL")
        else:
            left = job.look()
            if not left and self._root.is_running():
                order.say(f"the launcher has exited, but {name_all([self._root])} above it runs on")
            why = "have outlived their launcher, and only --kill-after would end them"
            found = proof.with_survivors(script.conclude(), left, why)
        return replace(found, signalled=tuple(self._signalled.values()))

    def _shortfall(self, staff: Staff, *, impatient: bool) -> tuple[str, bool]:
        """Why the workers are not ready, if so, and whether waiting is no use."""
        order, workers = self._order, staff.workers
        roll = sorted(map(identity, workers))
        if roll != self._roll[0]:
            self._roll = roll, time.monotonic()
        steady = time.monotonic() - self._roll[1] >= _STEADY_S or impatient
        steady |= all(worker.age_s() >= SETTLED_S for worker in workers)
        wanted = order.workers or (None if order.match else staff.promised)
        found = f"found {count(len(workers), 'worker')}"
        if wanted is not None and len(workers) != wanted:
            return f"{found}, and there should be {wanted}", steady and len(workers) > wanted
        if not workers:
            return f"{found} (--match says which processes they are)", False
        if len(staff.launchers) > 1 and wanted is None and order.match is None:
            return f"{found} of {len(staff.launchers)} launchers; confirm with --workers", steady
        unready = [w for w in workers if not w.handles(self._number) and w.age_s() < SETTLED_S]
        if not steady or (unready and not impatient and not order.no_checkpoint):
            return f"{found}, still starting", False
        return "", False

    def _check_rights(self, targets: list[Process]) -> None:
        if barred := [process for process in targets if not process.is_ours_to_signal()]:
            raise UsageError(
                f"you may not signal {name_all(barred)}: run this as the job's user, or with sudo"
            )

    def _signal(self, staff: Staff) -> None:
        order, workers = self._order, staff.workers
        deaf = [worker for worker in workers if not worker.handles(self._number)]
        if deaf and not order.no_checkpoint:
            order.say(f"WARNING: no handler for {order.signal} is set in {name_all(deaf)}")
        self._signalled |= {identity(worker): worker.inner_pid() for worker in workers}
        for worker in workers:
            worker.signal(self._number)
        for worker in workers:
            if worker.state == "T":
                worker.signal(signal.SIGCONT)
        order.say(f"sent {order.signal} to {count(len(workers), 'worker')}: {name_all(workers)}")

    def _wait(self, staff: Staff, job: ProcessTree, vigil: StopWait, script: proof.Proof) -> bool:
        """Returns whether the launchers and their workers have exited in time."""
        while True:
            self._family.look()
            members = job.look()
            working = [worker for worker in staff.workers if worker.is_running()]
            if not working and not any(launcher.is_running() for launcher in staff.launchers):
                return True
            if vigil.over:
                return False
            state = f"{len(working)} of {count(len(staff.workers), 'worker')} left"
            vigil.tell(state + script.glance())
            if not working:
                fresh = Search(members, self._order.match).staff()
                launchers = set(map(identity, fresh.launchers))
                again = launchers == set(map(identity, staff.launchers)) and not any(
                    identity(worker) in launchers for worker in fresh.workers
                )
                if again and not self._shortfall(fresh, impatient=False)[0]:
                    self._order.say("the launcher has started new workers")
                    self._signal(staff := fresh)
            time.sleep(LOOK_EVERY_S)

    def _linger(self, vigil: StopWait, job: ProcessTree) -> None:
        """Gives the rest time to follow: all of it, if they are to be killed otherwise."""
        deadline = time.monotonic() + _LINGER_S
        while (left := self._family.look()) and not vigil.over:
            job.look()
            if self._order.kill_after_s is None and time.monotonic() > deadline:
                return
            vigil.tell(f"the launcher has exited; {name_all(left)} not yet")
            time.sleep(LOOK_EVERY_S)
