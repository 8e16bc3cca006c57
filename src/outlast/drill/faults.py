"""The faults: how each strikes a run that is waiting for it."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from outlast.checkpoints.manifest import MANIFEST
from outlast.drill.trial import Mishap, Trial, files_in
from outlast.protocol.values import ExitCode
from outlast.storage.base import lies_in
from outlast.system.processes import Process
from outlast.verification.api import newest_good


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Trial, Process, random.Random], None]
    checkpoints: int = 1  # That a job should have by then.
    interrupts: bool = True  # It costs the step that is under way.
    shows_as: str = "worker_failed"  # The event that proves that it fired.


def _kill(trial: Trial, victim: Process, _: random.Random) -> None:
    victim.signal(signal.SIGKILL)
    trial.release()


def _freeze(trial: Trial, victim: Process, _: random.Random) -> None:
    victim.signal(signal.SIGSTOP)
    trial.release()


def _stop(trial: Trial, *_: object) -> None:
    trial.signal(signal.SIGTERM)
    trial.wait_for(
        lambda: any(i.event == "stop_requested" for i in trial.story.incidents), "a stop"
    )
    trial.release()
    trial.wait_for(lambda: trial.exit_code == ExitCode.STOPPED, "it had stopped with 75")
    trial.launch()


def _crash(trial: Trial, *_: object) -> None:
    trial.kill()
    trial.release()
    trial.launch()


def _damage(trial: Trial, _: Process, chance: random.Random) -> None:
    """Outlast's checksums must catch one bit. Other formats may have none, so those are cut."""
    trial.kill()
    trial.release()
    path, _passed_over = newest_good(trial.run_dir if trial.rows else trial.checkpoint_dir or "")
    files = (files_in(path) or [path]) if path else []
    files = [file for file in files if _is_the_drills_own(file, trial.folder)]
    if not files:
        raise Mishap("it had no checkpoint with a file of its own to damage")
    with open(max(files, key=os.path.getsize), "r+b") as file:
        at = chance.randrange(os.path.getsize(file.name))
        if trial.rows:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
        else:
            file.truncate(at // 2)
    trial.launch()


def _is_the_drills_own(path: str, scratch: str) -> bool:
    """A checkpoint may link to a real file, such as a base model."""
    inside = lies_in(os.path.realpath(path), os.path.realpath(scratch))
    if not inside or not os.path.isfile(path) or os.path.basename(path) == MANIFEST:
        return False
    return os.stat(path).st_nlink == 1 and os.path.getsize(path) > 0


FAULTS = {
    "kill": Fault(_kill),
    "freeze": Fault(_freeze, shows_as="hung"),
    "stop": Fault(_stop, interrupts=False, shows_as="stop_requested"),
    "crash": Fault(_crash, shows_as="run_vanished"),
    "damage": Fault(_damage, checkpoints=2, shows_as="run_vanished"),
    "shrink": Fault(_kill),  # With no restart allowed.
}


def spring(
    fault: Fault, trial: Trial, gate: tuple[int, int], saves: int, chance: random.Random
) -> float:
    """Waits for the gate and for so many checkpoints, and strikes. Returns the time of that."""
    step, rank = gate

    def at_gate() -> bool:
        if trial.rows:
            there = [row for row in trial.rows[-4096:] if row.step == step]
            gated = any(row.holds == "gate" for row in there)
            # A rank that is still in that step would have to redo it.
            whole = gated and len({row.rank for row in there}) >= there[-1].size
            return whole and len(trial.story.saves) >= saves
        return len(trial.saves) >= saves and any(save.step >= step for save in trial.saves)

    trial.wait_for(at_gate, "the fault could strike")
    workers = trial.workers()
    pids = [row.pid for row in trial.rows if row.holds == "gate"]
    victims = [worker for worker in workers if worker.inner_pid() in pids] or workers[rank:]
    if not victims:
        raise Mishap("it was over before the fault could strike; give it more steps")
    struck_at = time.time()
    fault.strike(trial, victims[0], chance)
    return struck_at
