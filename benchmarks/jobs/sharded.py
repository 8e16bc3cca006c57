"""``sharded.py outlast|dcp OPTIONS``: FSDP2 with a large state, and a step of fixed work.

Rank 0 logs each step: its end, its number, the bytes that its node has received so far, and whether
a checkpoint is under way. The options are a JSON object.
"""

import json
import os
import sys
import time

import ballast
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

mode, options = sys.argv[1], json.loads(sys.argv[2])
GRADIENTS = torch.zeros(options["traffic_bytes"] // 4)


def build():
    """The state is weights that the step leaves alone, so that its work can be chosen freely."""
    with torch.device("meta"):
        model, _ = ballast.build(options["gib"])
        model = nn.Sequential(nn.ParameterList(model.values()))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    model.to_empty(device="cpu")
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(0.5)
    return model, torch.optim.SGD(model.parameters())


def compute():
    time.sleep(options["sleep_s"])
    for _ in range(options["products"]):
        ballast.MATRIX @ ballast.MATRIX
    dist.all_reduce(GRADIENTS)


def log(step, saving=False):
    if dist.get_rank() == 0:
        received = psutil.net_io_counters(pernic=True)["eth0"].bytes_recv
        with open("steps", "a") as file:
            file.write(json.dumps([time.time(), step, received, saving]) + "\n")


def with_outlast():
    import outlast

    def build_state():
        model, optimizer = build()
        return outlast.State(model=model, optimizer=optimizer)

    @outlast.elastic
    def train(state):
        while True:
            compute()
            state.optimizer.step()
            state.commit()
            log(state.step)

    train(build_state)


def with_dcp():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    dist.init_process_group("gloo")
    group = dist.new_group()  # The save's collectives run beside the training's.
    stager, writing = DefaultStager(StagingOptions(False, False, False, False)), None
    model, optimizer = build()
    state = {"model": model.state_dict(), "step": 0}
    names = [name for name in os.listdir() if os.path.exists(f"{name}/.metadata")]
    if names:
        dcp.load(state, checkpoint_id=max(names, key=int))
    while True:
        compute()
        optimizer.step()
        state["step"] += 1
        log(state["step"], saving=writing is not None and not writing.done())
        if state["step"] % options["save_every"] == 0:
            if writing is not None:
                writing.result()
            writing = dcp.async_save(
                state, checkpoint_id=str(state["step"]), process_group=group, async_stager=stager
            )


{"outlast": with_outlast, "dcp": with_dcp}[mode]()
