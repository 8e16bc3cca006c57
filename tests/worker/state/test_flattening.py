"""Flattening a state, and what the ranks compare of it."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import outlast
from outlast.worker.state import digests
from outlast.worker.state.container import fields_of
from outlast.worker.state.flattening import flatten


def test_copies_of_batchnorms_statistics_in_an_object_may_differ_between_ranks():
    class Average:
        def __init__(self):
            norm = nn.BatchNorm1d(2)
            self.state_dict, self.load_state_dict = norm.state_dict, norm.load_state_dict

    image = flatten(fields_of(outlast.State(ema=Average())), 0, 0)
    assert digests.compared(image)["ema"][1] == ["ema.bias", "ema.weight"]


def take_a_step(state):
    for weight in state.model.parameters():
        weight.grad = torch.ones_like(weight)
    state.optimizer.step()


CHANGES = {
    "nothing": lambda s: None,
    "a step": take_a_step,
    "a new rate": lambda s: s.optimizer.param_groups[0].update(lr=0.5),
    "a frozen layer": lambda s: s.model[1].requires_grad_(not s.model[1].weight.requires_grad),
    "a new buffer": lambda s: setattr(s.model[1], "running_mean", torch.zeros(2)),
    "a tie": lambda s: setattr(s.model[0], "bias", s.model[1].bias),
    "a new layer": lambda s: s.model.append(torch.nn.Linear(2, 2)),
    "no moments": lambda s: s.optimizer.state.clear(),
    "a plain moment": lambda s: [entry.update(seen=1) for entry in s.optimizer.state.values()],
    "a new value": lambda s: setattr(s, "first", torch.ones(1)),
    "an alias": lambda s: setattr(s, "first", s.model[0].weight),
    "a rank's own": lambda s: setattr(s, "model", outlast.PerRank(s.model)),
}


@given(st.lists(st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 1)), max_size=8))
def test_flattening_with_the_last_commits_caches_gives_the_same_as_without(changes):
    def facts(image):
        ids = {name: id(tensor) for name, tensor in image.tensors.items()}
        return vars(image) | {"tensors": ids, "cache": None, "module_caches": None}

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    state = outlast.State(first=0, model=model, optimizer=torch.optim.Adam(model[0].parameters()))
    image = flatten(fields_of(state), 0, 0)
    for step, (change, rank) in enumerate(changes):
        CHANGES[change](state)
        before, image = image, flatten(fields_of(state), step, rank, image)
        assert facts(image) == facts(flatten(fields_of(state), step, rank))
        assert image.cache is before.cache or change != "nothing" or rank != before.rank
