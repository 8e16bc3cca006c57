"""A loop with one habit and one fault in its seventh step: ``loop_habits.py HABIT FAULT``."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import kit
import outlast

habit, fault = sys.argv[1:]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
model[0].requires_grad_(habit != "unfreeze")
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.05)
data = outlast.Data(torch.randn(72, 4), 6)
evaluation = outlast.Data(range(6), 2)


def at(point, state, step=6):
    if fault == point and (state.step, state.rank) == (step, 1) and kit.once("fault"):
        if point != "raise":
            kit.die()
        kit.note("fault")
        raise RuntimeError("a planted error")


def evaluate_with_other_weights(state):
    kept = [p.detach().clone() for p in model.parameters()]
    for p in model.parameters():
        p.data.mul_(0.5)
    dist.barrier()
    at("evaluation", state)
    dist.barrier()
    for p, before in zip(model.parameters(), kept, strict=True):
        p.data.copy_(before)


@outlast.elastic
def train(state):
    wrapped = outlast.ddp(model)
    for step in state.data:
        optimizer.zero_grad()
        try:
            for x, weight in step.batches(wrapped):
                at("forward", state)
                (weight * wrapped(x).square().mean()).backward()
        except RuntimeError:
            if habit == "skip":
                continue
            if habit != "swallow":
                raise
        optimizer.step()
        if habit == "own":
            state.own += sum(step.indices)
        if habit == "unfreeze" and state.step == 2:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        if fault == "commit" and (state.step, state.rank) == (6, 1):
            kit.wait_for("seventh-0")
            at("commit", state)
        at("raise", state)
        if habit == "save" and state.step == 6 and state.rank == 0:
            Flag.raised = True
        state.commit(
            checkpoint=habit == "afterwards" or (habit == "save" and state.step == 6),
            regroup=habit == "unfreeze" and state.step == 2,
        )
        if habit == "swap":
            evaluate_with_other_weights(state)
        if habit == "afterwards":
            state.evaluated += len(list(evaluation))
            if state.step == 4 and not kit.allowed("go"):
                kit.note("paused")
                kit.wait_for("go")
    if habit == "afterwards" and state.rank == 0:
        for p in model.parameters():
            nn.init.zeros_(p)


class Flag:
    """Its state is read inside a commit, which shows that the commit has begun."""

    raised = False

    def state_dict(self):
        if self.raised:
            kit.once(f"seventh-{os.environ['RANK']}")
        return {}

    def load_state_dict(self, _):
        pass


own = {"own": outlast.PerRank(0)} if habit == "own" else {}
state = outlast.State(model=model, optimizer=optimizer, data=data, evaluated=0, flag=Flag(), **own)
train(state)
weights = str([p.tolist() for p in model.parameters()])
kit.note("result", weights=weights, own=getattr(state, "own", None))
