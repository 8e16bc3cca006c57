"""Trains a state with large replicated tensors, and shards with replicas.

Its argument is the step to end at. Each entry notes what it has been given.
"""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import kit
import outlast

SHAPES = {"large": (1500, 2048), "odd": (333, 7), "empty": (0, 3), "scalar": ()}
SHAPES |= {f"small{number}": (64, 64) for number in range(40)}


def values(shape, step):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + step


def build():
    mesh = init_device_mesh("cpu", (2, torch.distributed.get_world_size() // 2))
    model = torch.nn.ParameterDict({name: values(shape, 0) for name, shape in SHAPES.items()})
    model["strided"] = values((2048, 600), 0).t().contiguous().t()
    divided = torch.nn.Module()
    whole = values((1001, 2048), 0)
    divided.weight = torch.nn.Parameter(distribute_tensor(whole, mesh, [Replicate(), Shard(0)]))
    return outlast.State(model=model, divided=divided)


@outlast.elastic
def train(state):
    found = [*state.model.parameters(), state.divided.weight.full_tensor()]
    right = all(torch.equal(each, values(each.shape, state.step)) for each in found)
    kit.note("entered", step=state.step, right=right)
    while state.step < int(sys.argv[1]):
        with torch.no_grad():
            for weight in (*state.model.parameters(), state.divided.weight):
                weight += 1
        state.commit(checkpoint=True)


train(build)
