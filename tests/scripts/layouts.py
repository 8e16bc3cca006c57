"""Trains in one of the usual parallel layouts: ``layouts.py LAYOUT [JSON options]``.

``faults`` are [step, rank, where] of kills, and ``errors`` those of exceptions. At the steps in
``pauses``, all wait for the test.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn

import kit
import outlast

LAYOUT, OPTIONS = sys.argv[1], json.loads(sys.argv[2] if sys.argv[2:] else "{}")
WIDTH, STAGES = 8, 4 if "interleaved" in LAYOUT else 2
if "stages" in LAYOUT:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleaved1F1B


def block():
    return nn.Sequential(nn.Linear(WIDTH, 10), nn.Tanh(), nn.Linear(10, WIDTH))


class Experts(nn.Module):
    """A router that all ranks share, and one expert for each rank."""

    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, WIDTH), nn.Parameter(experts)

    def forward(self, x):
        tokens = torch.cat(differentiable.all_gather(self.router(x)))
        expert = self.experts.to_local() if hasattr(self.experts, "to_local") else self.experts
        mixed = differentiable.all_reduce((tokens @ expert[0]).tanh())
        return mixed.chunk(dist.get_world_size())[dist.get_rank()]


def mesh_of(*names):
    return dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=names)


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, **options)


def build_model():
    """Returns it with the mesh for ``Data``."""
    global mesh
    if LAYOUT == "fsdp":
        return shard(block()), None
    if LAYOUT == "hsdp":
        return shard(block(), mesh=mesh_of("data", "model")), None
    if LAYOUT == "tensor+fsdp":
        from torch.distributed.tensor import parallel

        mesh = mesh_of("rows", "columns")
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = block().append(nn.LayerNorm(WIDTH))  # This one lies on a part of the mesh.
        parallel.parallelize_module(model, mesh["columns"], plan)
        return shard(model, mesh=mesh["rows"]), mesh["rows"]
    if "stages" in LAYOUT:
        mesh = mesh_of("rows", "columns")
        if "outermost" in LAYOUT:
            shape = 2, dist.get_world_size() // 2
            mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("columns", "rows"))
        blocks, model = [block() for _ in range(STAGES)], nn.Sequential()
        for each in blocks if OPTIONS.get("norm") else ():
            each.append(nn.BatchNorm1d(WIDTH))
        for stage in range(mesh["columns"].get_local_rank(), STAGES, 2):
            model.add_module("block" if "same-names" in LAYOUT else f"block{stage}", blocks[stage])
        return shard(model, mesh=mesh["rows"]) if "fsdp" in LAYOUT else model, mesh["rows"]
    if "experts" in LAYOUT:
        experts = 0.3 * torch.randn(dist.get_world_size(), WIDTH, WIDTH)
        if "dtensor" in LAYOUT:
            from torch.distributed.tensor import Shard, distribute_tensor

            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            model = Experts(distribute_tensor(experts, mesh, [Shard(0)]))
        else:
            model = Experts(experts[dist.get_rank()].unsqueeze(0).clone())
        if "fsdp" in LAYOUT:
            shard(model.router)
        model.experts.requires_grad_("frozen" not in LAYOUT)
        if "ddp" in LAYOUT:
            model._ddp_params_and_buffers_to_ignore = ["experts"]
        return model, None
    return block(), None


def build():
    torch.manual_seed(0)
    dataset = torch.utils.data.TensorDataset(torch.randn(240, WIDTH), torch.randn(240, WIDTH))
    if OPTIONS.get("unseeded"):
        torch.manual_seed(1 + dist.get_rank())
    model, data_mesh = build_model()
    if "zero" in LAYOUT:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        group = data_mesh and data_mesh.get_group()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    data_mesh = None if OPTIONS.get("no_mesh") else data_mesh
    data = outlast.Data(dataset, 24, epochs=None, steps=OPTIONS.get("steps", 12), mesh=data_mesh)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    more = {"home": outlast.PerRank([])} if "outermost" in LAYOUT else {}
    return outlast.State(model=model, optimizer=optimizer, schedule=schedule, data=data, **more)


def fault(state, where):
    fault = [state.step + 1, state.rank, where]
    if fault in OPTIONS.get("faults", []) and kit.once("-".join(map(str, fault))):
        kit.die(step=state.step + 1)
    if fault in OPTIONS.get("errors", []) and kit.once("-".join(map(str, fault))):
        kit.note("fault", step=state.step + 1)
        raise RuntimeError("out of memory")


def catch_in_the_barrier(state):
    """In that step, rank 1 learns of rank 3's death as if just before its barrier had completed."""
    from outlast.worker.snapshot.peer_transfer import Exchange

    real = Exchange.barrier

    def barrier(exchange):
        real(exchange)
        if (state.step + 1, state.rank) == (OPTIONS["caught"], 1) and kit.once("caught"):
            kit.wait_for("break")
            raise outlast.Regroup

    Exchange.barrier = barrier


def pause(step):
    """The collective lets a failure interrupt the wait, and has all ranks leave it together."""
    kit.note("paused", step=step, node=os.environ.get("NODE"))
    allowed = torch.zeros(1)
    while not allowed:
        time.sleep(0.02)
        dist.all_reduce(allowed.fill_(kit.allowed(f"pause-{step}")))


def average(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


@outlast.elastic
def train(state):
    kit.note("entered", step=state.step, size=state.world_size)
    if "caught" in OPTIONS:
        catch_in_the_barrier(state)
    model, loss_of = state.model, nn.functional.mse_loss
    if "stages" in LAYOUT:
        pipeline = mesh["columns"]
        if "ddp" in LAYOUT:
            model = outlast.ddp(model, process_group=mesh["rows"].get_group())
        parts, first = list(model) if STAGES > 2 else [model], pipeline.get_local_rank()
        stages = [
            PipelineStage(part, first + 2 * i, STAGES, state.device, group=pipeline.get_group())
            for i, part in enumerate(parts)
        ]
        if STAGES > 2:
            schedule = ScheduleInterleaved1F1B(stages, 2, loss_fn=loss_of)
        else:
            schedule = ScheduleGPipe(stages[0], 2, loss_fn=loss_of)
        if "outermost" in LAYOUT:
            state.home = state.home or [first]
            assert state.home == [first], "a PerRank field has come from another stage"
    elif LAYOUT == "zero" or "ddp" in LAYOUT:
        model = outlast.ddp(model)
    for step in state.data:
        if state.step in OPTIONS.get("pauses", []):
            pause(state.step)
        fault(state, "forward")
        state.optimizer.zero_grad()
        for (x, y), weight in step.batches():
            if "stages" not in LAYOUT:
                (weight * loss_of(model(x), y)).backward()
            elif first == 0:
                schedule.step(x)
            else:
                schedule.step(target=y)
        fault(state, "backward")
        if "stages" in LAYOUT and "dp" not in LAYOUT:
            average(model.parameters(), mesh["rows"].get_group())
        elif "experts" in LAYOUT and "dp" not in LAYOUT:
            average(model.router.parameters())
        if OPTIONS.get("drift"):
            model[-1].weight.grad *= -1 if state.rank % 2 else 1
        fault(state, "before update")
        state.optimizer.step()
        fault(state, "after update")
        state.schedule.step()
        state.commit()
        kit.note("step", step=state.step)
    weights = {
        name: (p.full_tensor() if hasattr(p, "full_tensor") else p).tolist()
        for name, p in state.model.named_parameters()
    }
    kit.note("result", step=state.step, weights=weights)


if OPTIONS.get("own_group"):
    dist.init_process_group("gloo")
    train(build())
else:
    train(build)
