"""Faults at exact moments of a Trainer's loop, from ``MOMENTS="kill:batch:3 stop:evaluation:6"``.

Its ``Witness`` also notes what must be the same as in a run without them.
"""

import hashlib
import os
import signal
import time

import torch
from transformers import TrainerCallback

import kit

TAG = os.environ.get("TAG", "")
_TIMED = ("runtime", "per_second", "preparation_time", "total_flos")


def at(moment, step):
    """A kill, an exception or a hang hits one rank, and "all" kills every rank. Each comes once.

    A stop is agreed before this returns.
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
        elif kind not in ("stop", "all") and rank == number % workers and kit.once(fault):
            _session().flush()
            _session().ask("committed")
            if kind == "kill":
                kit.die(fault=fault)
            kit.note("fault", fault=fault)
            if kind == "hang":
                kit.sleep_for_ever()
            raise RuntimeError(fault)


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
