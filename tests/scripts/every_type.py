"""A State with every kind of content. ``tests/fixtures`` keeps a run of it for each format."""

import collections
import sys

import numpy as np
import torch
from torch import nn

import outlast


def tensors():
    ramp = torch.arange(6.0).view(2, 3)
    dtypes = [
        "bfloat16",
        "float16",
        "float64",
        "float8_e4m3fn",
        "float8_e5m2",
        "int8",
        "bool",
        "complex64",
    ]
    return {name: ramp.to(getattr(torch, name)) for name in dtypes} | {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "transposed": ramp.t(),
        "strided": ramp[:, ::2],
        "expanded": torch.ones(1).expand(4),
    }


def plain():
    return {
        1: (2, float("inf")),
        "counts": collections.Counter("aab"),
        "numpy": np.float32(0.5),
        "no": None,
    }


def build(*, blank=False):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(15).view(5, 3) / 16)
        model[1].bias.zero_()
    return outlast.State(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        data=outlast.Data(range(5), 2, epochs=None),
        tensors=None if blank else tensors(),
        plain=None if blank else plain(),
        own=outlast.PerRank(None),
        seen=[],
    )


def same_bits(ours, theirs):
    alike = ours.dtype == theirs.dtype and ours.shape == theirs.shape
    return alike and ours.to(torch.complex128).equal(theirs.to(torch.complex128))


@outlast.elastic
def train(state, steps):
    assert state.model[0].weight is state.model[1].weight
    assert state.plain == plain()
    assert all(same_bits(state.tensors[name], tensor) for name, tensor in tensors().items())
    assert state.own == (state.rank if state.step else None)
    model = outlast.ddp(state.model)
    for step in state.data:
        for batch, weight in step.batches(model):
            (weight * model(batch).square().mean()).backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.own = state.rank
        state.seen += step.indices
        state.commit(checkpoint=True)
        if state.step == steps:
            return


if __name__ == "__main__":
    train(build(blank="blank" in sys.argv), int(sys.argv[1]))
