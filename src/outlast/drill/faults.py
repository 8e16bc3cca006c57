"""The faults that a drill injects, each into a trial that is paused at a gate."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from outlast.checkpoints.manifest import MANIFEST
from outlast.drill.hooks.tracing import Strike
from outlast.drill.trial import Trial, TrialError, files_in
from outlast.protocol.values import ExitCode
from outlast.storage.base import lies_in
from outlast.system.processes import Process
from outlast.verification.api import newest_good


@dataclass(frozen=True)
class Fault:
    inject: Callable[[Trial, Process, random.Random], None]
    checkpoints: int = 1  # How many the job must have before the fault.
    interrupts: bool = True  # Whether the step in progress is lost.
    events: tuple[str, ...] = ("worker_failed",)  # Each proves that it fired.
    strike: Strike | None = None  # The worker injects it itself, in the step after the gate.

    @property
    def strikes_one_rank(self) -> bool:
        return self.strike is not None or self.events[0] in ("worker_failed", "hung", "node_left")


def _kill(trial: Trial, victim: Process, _: random.Random) -> None:
    victim.signal(signal.SIGKILL)
    trial.release()


def _freeze(trial: Trial, victim: Process, _: random.Random) -> None:
    victim.signal(signal.SIGSTOP)
    trial.release()


def _lose_node(trial: Trial, victim: Process, _: random.Random) -> None:
    trial.replace_node_of(victim)
    trial.release()


def _release(trial: Trial, *_: object) -> None:
    trial.release()


def _stop(trial: Trial, *_: object) -> None:
    trial.signal(signal.SIGTERM)
    trial.wait_for(
        lambda: any(i.event == "stop_requested" for i in trial.history.incidents), "a stop"
    )
    trial.release()
    trial.wait_for(lambda: trial.exit_code == ExitCode.STOPPED, "it had stopped with 75")
    trial.launch()


def _crash(trial: Trial, *_: object) -> None:
    trial.kill()
    trial.release()
    trial.launch()


def _damage(trial: Trial, _: Process, rng: random.Random) -> None:
    """Flips one bit of the newest checkpoint. A plain script's has no checksum, so it is cut."""
    trial.kill()
    trial.release()
    path, _passed_over = newest_good(trial.run_dir if trial.rows else trial.checkpoint_dir or "")
    files = (files_in(path) or [path]) if path else []
    files = [file for file in files if _is_scratch_file(file, trial.folder)]
    if not files:
        raise TrialError("it had no checkpoint with a file of its own to damage")
    with open(max(files, key=os.path.getsize), "r+b") as file:
        at = rng.randrange(os.path.getsize(file.name))
        if trial.rows:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
        else:
            file.truncate(at // 2)
    trial.launch()


def _is_scratch_file(path: str, scratch: str) -> bool:
    """A checkpoint may link to a real file, such as a base model, which must not be touched."""
    inside = lies_in(os.path.realpath(path), os.path.realpath(scratch))
    if not inside or not os.path.isfile(path) or os.path.basename(path) == MANIFEST:
        return False
    return os.stat(path).st_nlink == 1 and os.path.getsize(path) > 0


FAULTS = {
    "kill": Fault(_kill),
    "freeze": Fault(_freeze, events=("hung",)),
    "node": Fault(_lose_node, events=("node_left", "run_vanished")),
    "stop": Fault(_stop, interrupts=False, events=("stop_requested",)),
    "crash": Fault(_crash, events=("run_vanished",)),
    "damage": Fault(_damage, checkpoints=2, events=("run_vanished",)),
    "nan": Fault(_release, events=("step_decided",), strike="nan"),
    "memory": Fault(
        _release, events=("step_decided", "step_raised", "worker_failed"), strike="memory"
    ),
    "shrink": Fault(_kill),  # With no restart allowed.
}


def inject_at_gate(
    fault: Fault, trial: Trial, gate: tuple[int, int], saves: int, rng: random.Random
) -> float:
    """Injects the fault once the gate is reached and ``saves`` checkpoints exist.

    Returns the time of the injection.
    """
    step, rank = gate

    def at_gate() -> bool:
        if trial.rows:
            rows = [row for row in trial.rows[-4096:] if row.step == step]
            gated = any(row.holds == "gate" for row in rows)
            # Wait for every rank to finish the step. One that is still in it would have to redo it.
            all_arrived = gated and len({row.rank for row in rows}) >= rows[-1].size
            return all_arrived and len(trial.history.saves) >= saves
        return len(trial.saves) >= saves and any(save.step >= step for save in trial.saves)

    trial.wait_for(at_gate, "the fault could be injected")
    workers = trial.workers()
    pids = [row.pid for row in trial.rows if row.holds == "gate"]
    victims = [worker for worker in workers if worker.inner_pid() in pids] or workers[rank:]
    if not victims:
        raise TrialError("it was over before the fault could be injected; give it more steps")
    injected_at = time.time()
    fault.inject(trial, victims[0], rng)
    return injected_at
