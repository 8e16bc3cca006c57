"""What the soaked scripts share: a tiny model, its data, and their talk with the soak.

Each step begins with a line in ``steps`` that has a checksum of this rank's weights. The soak asks
for something by making a file in ``asked``, and a worker takes that by renaming it into ``taken``.
A reference has ``REFERENCE`` set. It gets no fault, and leaves the poisoned steps out by hand.
"""

import math
import os
import time
import zlib

import torch
from torch import nn

LAB, NODE = os.environ["LAB"], os.environ.get("NODE", "-")
IS_REFERENCE = "REFERENCE" in os.environ
FOR_EVER = 10**6
PAUSE_S = 0.04  # While a fault is waited out, the cores have other work.
LEAD = 3  # No rank is this many steps ahead of another.
_error = 1.0


def make_rows():
    """An epoch is 8 steps of 12 samples."""
    return torch.randn(96, 8, generator=torch.Generator().manual_seed(0))


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, 8))


def loss_of(model, rows):
    return nn.functional.mse_loss(model(rows), rows.flip(1).sin())


def announce():
    """Tells the soak of this worker. A reference forks its ranks here, as a launcher would."""
    if (size := int(os.environ.get("REFERENCE", 0))) > 1:
        rank = next((rank for rank in range(size) if not os.fork()), None)
        if rank is None:
            os._exit(any(os.wait()[1] for _ in range(size)))
        os.environ.update(RANK=str(rank), NODE_RANK=str(rank), WORLD_SIZE=str(size))
    _write(0, 0, 0, 0)


def note(step, rank, size, model):
    """The weights with which that step would begin."""
    shards = (getattr(each, "_local_tensor", each) for each in model.parameters())
    _write(step, rank, size, zlib.crc32(b"".join(x.detach().numpy().tobytes() for x in shards)))


def begin(step, rank, size, model):
    note(step, rank, size, model)
    if not IS_REFERENCE:
        time.sleep(PAUSE_S)
        for request in ("poison", "last") if rank == 0 else ():
            _take(request, step + LEAD)


def factor(step, *, holds_poison):
    """For the loss: 1, unless this machine errs or the data is bad."""
    global _error
    if IS_REFERENCE:
        return 1.0
    if _take(f"miscount-{NODE}", step):
        _error = 1 + 2**-20
    is_bad = _take(f"nan-{NODE}", step) or (holds_poison and _is_taken("poison", step))
    return math.nan if is_bad else _error


def is_left_out(step):
    return IS_REFERENCE and _is_taken("poison", step)


def is_last(step):
    return _is_taken("last", step)


def _take(request, step):
    try:
        os.rename(f"{LAB}/asked/{request}", f"{LAB}/taken/{request}-{step}")
    except FileNotFoundError:
        return False
    return True


def _is_taken(request, step):
    return os.path.exists(f"{LAB}/taken/{request}-{step}")


def _write(*facts):
    with open(f"{LAB}/{'reference' if IS_REFERENCE else 'steps'}", "ab", buffering=0) as file:
        file.write(" ".join(map(str, (NODE, os.getpid(), *facts))).encode() + b"\n")
