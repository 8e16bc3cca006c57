"""The state of a module that its state dict leaves out."""

import pytest
import torch
from torch import nn
from worker.loops import at, make, train

import outlast


def test_a_flag_that_describes_a_cache_is_not_restored_without_it():
    class Cached(nn.Linear):
        def __init__(self):
            super().__init__(64, 1)
            self.length, self.table, self.rate = 0, None, 0.5

    state = make(cached=Cached())
    fill = at(1, lambda s: vars(s.cached).update(length=4, table=torch.ones(4), rate=0.25))

    def look(state):
        saved.append(state._steps._committed.flat.shared["cached"].extra)

    saved = []
    train(state, look, fill)
    assert saved[-1] == {"attributes": {"dict": [["rate", 0.25]]}}


def regrouped_or_not(build, body, *, regroup):
    """The weights after six steps. A retried step restores the state as a resume does."""
    torch.manual_seed(0)
    model, faults = build(), [2, 4] * regroup

    @outlast.elastic
    def loop(state):
        wrapped = outlast.ddp(model)
        for _ in state.data:
            if state.step in faults:
                faults.remove(state.step)
                raise RuntimeError("a planted error")
            state.optimizer.zero_grad()
            body(wrapped)
            state.optimizer.step()
            state.commit()

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop(outlast.State(model=model, optimizer=optimizer, data=outlast.Data(range(6), 1)))
    assert not faults
    return [parameter.tolist() for parameter in model.parameters()]


def train_then_look(wrapped):
    wrapped(torch.ones(3)).square().sum().backward()
    with torch.no_grad():
        wrapped(torch.ones(3))


def train_then_freeze(wrapped):
    wrapped.requires_grad_(True)
    wrapped(torch.ones(3)).square().sum().backward()
    wrapped.requires_grad_(False)


class WarmingUp(nn.Linear):
    calls = 0

    def __init__(self):
        super().__init__(3, 3)
        self.last = None

    def forward(self, x):
        self.calls, self.last = self.calls + 1, x
        return super().forward(x) * self.calls / 20


@pytest.mark.parametrize(
    ("build", "body"),
    [
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), train_then_look),
        (lambda: nn.Linear(3, 3), train_then_freeze),
        (WarmingUp, train_then_look),
    ],
    ids=["an alias of a weight", "half a GAN", "a counter"],
)
def test_a_restore_leaves_this_model_as_it_was(build, body):
    struck, calm = (regrouped_or_not(build, body, regroup=each) for each in (True, False))
    assert struck == calm
