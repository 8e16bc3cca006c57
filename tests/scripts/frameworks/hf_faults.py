"""Faults at exact moments of a Trainer's loop, from ``MOMENTS="kill:batch:3 stop:evaluation:6"``.

Its ``Witness`` also notes what must be the same as in a run without them.
"""

import hashlib
import os
import signal
import time

import psutil
import torch
from transformers import TrainerCallback

import kit

TAG = os.environ.get("TAG", "")
_TIMED = ("runtime", "per_second", "preparation_time", "total_flos")


def at(moment, step):
    """A kill, an exception or a hang hits one rank, and "all" kills every rank. Each comes once.

    "writer" kills rank 0 within the next save. A stop is agreed before this returns.
    """
    rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    for number, fault in enumerate(os.environ.get("MOMENTS", "").split()):
        kind, *when = fault.split(":")
        if when != [moment, str(step)]:
            continue
        if kind == "stop" and kit.once(f"{fault}-{rank}"):
            kit.note("stop", fault=fault)
            os.kill(os.getpid(), signal.SIGTERM)
            while _session().channel._stop_at is None:
                time.sleep(0.01)
        elif kind == "all" and kit.once(f"{fault}-{rank}"):
            torch.distributed.barrier()
            kit.die(fault=fault)
        elif kind == "writer" and rank == 0 and kit.once(fault):
            _die_in_the_next_background_save(fault)
        elif kind in ("kill", "raise", "hang") and rank == number % workers and kit.once(fault):
            _session().flush()
            _session().ask("committed")
            if kind == "kill":
                kit.die(fault=fault)
            kit.note("fault", fault=fault)
            if kind == "hang":
                kit.note(
                    "hung", watched=_session().channel.is_training, node=os.environ.get("NODE")
                )
                kit.sleep_for_ever()
            raise RuntimeError(fault)


def _die_in_the_next_background_save(fault):
    """Once the training waits for that save, or has gone two steps on without it."""
    from outlast.integrations.saving import capture

    def write(_):
        channel = _session().channel
        step = channel.committed_step
        while not channel._catalog_replies and channel.committed_step < step + 2:
            time.sleep(0.01)
        kit.die(fault=fault)

    capture.PendingFile.write = write


def _largest_snapshot_part():
    """In bytes, of those that this process has staged."""
    return max(
        [
            m.size
            for m in psutil.Process().memory_maps(grouped=False)
            if "outlast-snapshot" in m.path
        ]
        + [0]
    )


def _session():
    from outlast.train import functions

    return functions.worker_session()


class Witness(TrainerCallback):
    """``offset`` tells the steps of a later training from those of the first."""

    def __init__(self, offset=0):
        self.offset = offset

    def _pass(self, moment, state, ahead=0):
        step = self.offset + state.global_step + ahead
        at(moment, step)
        kit.note(moment, tag=TAG, step=step)

    def on_step_begin(self, args, state, control, **_):
        self._pass("batch", state, ahead=1)

    def on_step_end(self, args, state, control, **_):
        self._pass("step_end", state)
        if not TAG and state.global_step == state.max_steps:
            kit.note("snapshot", size=_largest_snapshot_part())

    def on_prediction_step(self, args, state, control, **_):
        self._pass("evaluation", state)

    def on_evaluate(self, args, state, control, **_):
        self._pass("evaluated", state)

    def on_save(self, args, state, control, **_):
        self._pass("saved", state)

    def on_epoch_end(self, args, state, control, **_):
        self._pass("epoch_end", state)

    def on_train_end(self, args, state, control, model, **_):
        digest = hashlib.sha256()
        for value in model.state_dict().values():
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            digest.update(value.float().cpu().numpy().tobytes())
        logs = [
            {name: value for name, value in log.items() if not name.endswith(_TIMED)}
            for log in state.log_history
        ]
        best = state.best_model_checkpoint and os.path.basename(state.best_model_checkpoint)
        result = {"weights": digest.hexdigest(), "logs": logs, "best": best}
        kit.note("result", tag=TAG, offset=self.offset, **result)


if "writer" in os.environ.get("MOMENTS", ""):
    del Witness.on_save  # The training would wait for each save's files, to show them to it.
