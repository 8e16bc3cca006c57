"""A small training that runs in the test's own process."""

import torch
from torch import nn

import outlast


def make(**more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    data = outlast.Data(torch.randn(24, 64), 4)
    return outlast.State(model=model, optimizer=optimizer, data=data, **more)


def train(state, before=None, after=None, fail_at=None):
    """Returns the weights. ``before`` and ``after`` are called around each step's work."""
    faults = [] if fail_at is None else [fail_at]

    @outlast.elastic
    def loop(state):
        for step in state.data:
            before and before(state)
            state.optimizer.zero_grad()
            for x, weight in step.batches():
                (weight * state.model(x).square().mean()).backward()
            if state.step in faults:
                raise RuntimeError(f"a planted error in step {faults.pop()}")
            state.optimizer.step()
            after and after(state)
            state.commit()

    loop(state)
    assert not faults
    return [parameter.tolist() for parameter in state.model.parameters()]


def at(step, action):
    return lambda state: state.step == step and action(state)
