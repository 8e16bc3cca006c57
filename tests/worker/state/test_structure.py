"""A state that a new process could not load is refused at its commit."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from worker.loops import at, make, train

import outlast


def add_outside_parameter(state):
    state.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda s: setattr(s, "average", AveragedModel(s.model)), "'average' has become a Ave"),
        (lambda s: setattr(s, "new", nn.Linear(1, 1)), "'new' has become a Linear, and was absent"),
        (lambda s: setattr(s, "optimizer", torch.optim.SGD(s.model.parameters())), "was a Adam"),
        (lambda s: s.model.append(nn.Linear(1, 1)), r"model.2.weight is of shape \[1, 1\]"),
        (lambda s: s.model.register_buffer("mean", torch.ones(2)), "model.mean is of shape"),
        (add_outside_parameter, "'optimizer' has been given a parameter that no field had"),
    ],
)
def test_a_state_that_the_script_could_not_load_is_refused_at_its_commit(change, named):
    state = make(average=None)
    with pytest.raises(outlast.StateError, match=named):
        train(state, after=at(2, change))
    assert state.step == 2


def test_code_after_the_loop_may_rebuild_the_model_and_gradients_may_be_sparse():
    model = nn.Sequential(nn.Linear(2, 2), nn.Embedding(3, 2, sparse=True))

    @outlast.elastic
    def loop(state):
        (model[0](model[1](torch.tensor(1)))).sum().backward()
        state.optimizer.step()
        state.commit()
        del model[1]
        return nn.LazyLinear(2)(torch.ones(3))

    with pytest.warns(match="can be read, but not trained on: model.1.weight is absent"):
        loop(outlast.State(model=model, optimizer=torch.optim.SGD(model.parameters())))
