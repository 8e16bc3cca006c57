"""DDP wrappers inside an ``@elastic`` function."""

import copy

import pytest
import torch

import outlast


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
def test_a_wrapper_trains_and_can_be_copied_as_a_stock_one(options):
    model = torch.nn.Linear(2, 1, bias=False)

    @outlast.elastic
    def train(state):
        wrapper = outlast.ddp(state.model, **options)
        for _ in range(3):
            wrapper(torch.ones(2)).backward()
            state.commit()
        return copy.deepcopy(wrapper).module.weight

    assert torch.equal(train(outlast.State(model=model)), model.weight)
    assert model.weight.grad.tolist() == [[3, 3]]
