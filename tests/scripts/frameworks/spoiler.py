"""Bad steps for any loop, from a plan such as ``"nan:3:1 poison:5:0"``: kind, step and rank.

A rank of ``*`` means all. Without Outlast (``TAG=calm``) no fault comes, and the script leaves out
by hand the steps that the guard must skip.
"""

import hashlib
import math
import os

import torch

import kit

TAG, RANK = os.environ.get("TAG", ""), os.environ.get("RANK", "0")
_ONCE = ("nan", "gradient", "spike", "hook", "weights")
_SKIPPED = ("poison", "burst", "ruin", "passed")


class Plan:
    def __init__(self, name, plan="", fits=1):
        """``fits`` samples fit into memory in a step that is short of it."""
        self.name, self.fits = name, fits
        self.faults = [fault.split(":") for fault in plan.split()]

    def has(self, kind, step):
        return any([kind, str(step), rank] in self.faults for rank in (RANK, "*"))

    def strikes(self, kind, step):
        if TAG or not self.has(kind, step):
            return False
        if kind in _ONCE and not kit.once(f"{self.name}-{kind}-{step}-{RANK}"):
            return False
        kit.note("spoiled", kind=kind, step=step)
        return True

    def leaves_out(self, step):
        return TAG and any(kind in _SKIPPED and at == str(step) for kind, at, _ in self.faults)

    def spoil_input(self, x, step):
        """A poisoned one reaches BatchNorm's statistics too."""
        if len(x) > self.fits and self.strikes("memory", step):
            raise torch.OutOfMemoryError("out of memory, as planned")
        return x * math.nan if self.strikes("poison", step) else x

    def spoil_loss(self, loss, step, weight):
        if self.strikes("gradient", step):
            handle = weight.register_hook(lambda grad: handle.remove() or grad * math.nan)
        if self.has("overflow", step):  # Also without Outlast.
            return loss * math.inf
        if self.strikes("nan", step):
            return loss * math.nan
        return loss * 1e4 if self.strikes("spike", step) or self.strikes("burst", step) else loss

    def spoil_weight(self, weight, step):
        if self.strikes("weights", step) or self.strikes("ruin", step):
            weight.data.fill_(math.inf)


class Rows(torch.utils.data.Dataset):
    """Those in ``broken`` do not load. Without Outlast, ``collate`` drops them."""

    def __init__(self, count, broken=()):
        generator = torch.Generator().manual_seed(0)
        self.x, self.broken = torch.randn(count, 4, generator=generator), broken

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if index in self.broken and not TAG:
            raise ValueError("a torn record")
        return None if index in self.broken else {"x": self.x[index], "y": self.x[index].sum()}


def collate(rows):
    return torch.utils.data.default_collate([row for row in rows if row is not None])


def network(*, noisy):
    layers = [torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)] if noisy else []
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8), *layers, torch.nn.Tanh(), torch.nn.Linear(8, 1)
    )


def note_result(name, model, **fields):
    tensors = [getattr(each, "ds_tensor", each) for each in (*model.parameters(), *model.buffers())]
    values = [x for t in tensors for x in getattr(t, "_local_tensor", t).flatten().tolist()]
    bits = hashlib.sha256(repr(values).encode()).hexdigest()
    kit.note("result", tag=TAG, name=name, bits=bits, values=values, **fields)
