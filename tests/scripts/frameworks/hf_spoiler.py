"""A Trainer with bad steps, from a plan such as ``"nan:3:1 poison:5:0"``: kind, step and rank.

A rank of ``*`` means all. Without Outlast (``TAG=calm``) no fault comes, and the steps that the
guard must skip are left out by hand.
"""

import math
import os

import torch
from hf_faults import TAG
from transformers import Trainer, TrainerCallback

import kit

RANK = os.environ.get("RANK", "0")
_ONCE = ("nan", "gradient", "spike", "hook", "weights", "scribble")
_SKIPPED = ("poison", "burst", "ruin", "passed")


class Spoiled(Trainer):
    def __init__(self, *arguments, plan="", fits=1, gathers=False, **options):
        """``fits`` samples fit into memory in a step that is short of it."""
        super().__init__(*arguments, **options)
        self.plan = [fault.split(":") for fault in plan.split()]
        self.fits, self.gathers = fits, gathers
        self.add_callback(_AfterStep(self))
        if "hook" in plan:
            self.add_callback(_BeforeUpdate(self))

    def plans(self, kind):
        return any([kind, str(self.state.global_step + 1), r] in self.plan for r in (RANK, "*"))

    def strikes(self, kind):
        step = self.state.global_step + 1
        if TAG or not self.plans(kind):
            return False
        if kind in _ONCE and not kit.once(f"{self.args.output_dir}-{kind}-{step}-{RANK}"):
            return False
        kit.note("spoiled", kind=kind, step=step)
        return True

    def is_left_out(self):
        step = str(self.state.global_step + 1)
        return TAG and any(kind in _SKIPPED and at == step for kind, at, _ in self.plan)

    def training_step(self, model, inputs, *rest):
        if self.is_left_out():
            return torch.zeros((), device=self.args.device)
        if self.strikes("scribble"):
            inputs["x"][0] = math.nan
        return super().training_step(model, inputs, *rest)

    def compute_loss(self, model, inputs, *rest, **options):
        if not model.training:
            return super().compute_loss(model, inputs, *rest, **options)
        is_packed = "position_ids" in inputs
        size = (inputs["position_ids"] == 0).sum() if is_packed else len(inputs["labels"])
        is_large = size > self.fits
        if is_large and self.strikes("memory"):
            _run_out()
        loss = super().compute_loss(model, inputs, *rest, **options)
        if self.gathers:  # As TRL does for its metrics.
            self.accelerator.gather(loss.detach())
        first = next(self.model.parameters())
        if self.accelerator.sync_gradients and is_large and self.strikes("backward"):
            _once(first, _run_out)
        if self.accelerator.sync_gradients and self.strikes("gradient"):
            _once(first, lambda gradient: gradient * math.nan)
        if self.plans("overflow"):  # Also without Outlast.
            return loss * math.inf
        if self.strikes("nan") or self.strikes("poison"):
            return loss * math.nan
        return loss * 1e4 if self.strikes("spike") or self.strikes("burst") else loss


class _AfterStep(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_optimizer_step(self, args, state, control, model, **_):
        if self.trainer.strikes("weights") or self.trainer.strikes("ruin"):
            weight = next(model.parameters())
            getattr(weight, "_local_tensor", getattr(weight, "ds_tensor", weight)).data.fill_(
                math.inf
            )


class _BeforeUpdate(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if self.trainer.strikes("hook"):
            next(model.parameters()).grad.fill_(math.nan)


def _run_out(*_):
    raise torch.OutOfMemoryError("out of memory, as planned")


def _once(parameter, hook):
    def run(gradient):
        handle.remove()
        return hook(gradient)

    handle = parameter.register_hook(run)
