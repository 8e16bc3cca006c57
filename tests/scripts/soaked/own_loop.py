"""An ``@elastic`` loop: ``own_loop.py ddp|invariant|fsdp|hsdp``."""

import sys

import torch
import torch.distributed as dist

import outlast
import soaking

LAYOUT = sys.argv[1]


def build():
    model = soaking.make_model()
    if "sdp" in LAYOUT:
        from torch.distributed.fsdp import fully_shard

        size = dist.get_world_size()
        shape = (size // 2, 2) if LAYOUT == "hsdp" else (size,)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    options = {"invariant": True, "micro_batch_size": 2} if LAYOUT == "invariant" else {}
    data = outlast.Data(soaking.make_rows(), 12, epochs=None, **options)
    return outlast.State(model=model, optimizer=optimizer, schedule=schedule, data=data)


@outlast.elastic
def train(state):
    model = state.model if "sdp" in LAYOUT else outlast.ddp(state.model)
    for step in state.data:
        number = state.step + 1
        soaking.begin(number, state.rank, state.world_size, state.model)
        if soaking.is_last(number):
            return
        # Any worker of an invariant job may get any micro-batch.
        holds_poison = LAYOUT == "invariant" or state.rank == number % state.world_size
        state.optimizer.zero_grad()
        for rows, weight in step.batches(model):
            factor = soaking.factor(number, holds_poison=holds_poison)
            loss = weight * factor * soaking.loss_of(model, rows)
            loss.backward()
            step.record(loss=loss)
        if soaking.is_left_out(number):
            state.optimizer.zero_grad()
        state.optimizer.step()
        state.schedule.step()
        state.commit()


soaking.announce()
train(build if "sdp" in LAYOUT else build())
