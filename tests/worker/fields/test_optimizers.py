"""An optimizer's groups and moments follow their parameters through a load."""

import copy

import pytest
import torch
from torch import nn
from worker.loops import at, make, train

import outlast
from outlast.worker.fields import optimizers


def test_a_group_that_the_script_holds_on_to_still_steers_after_a_retry():
    def run(fail_at):
        state = make()
        group = state.optimizer.param_groups[0]
        return train(state, lambda s: group.update(lr=0.1 / (1 + s.step)), fail_at=fail_at)

    assert run(2) == run(None)


def test_a_parameter_that_joins_a_group_leaves_it_again_in_a_retry():
    def run(fail_at):
        state = make()
        last = state.optimizer.param_groups[0]["params"].pop()
        join = at(3, lambda s: s.optimizer.param_groups[0]["params"].append(last))
        return train(state, join, fail_at=fail_at)

    assert run(3) == run(None)


def reordered(order):
    named = {name: nn.Parameter(torch.ones(2)) for name in "abcd"}
    optimizer = torch.optim.Adam([{"params": [named[n] for n in group]} for group in order])
    return named, optimizer, [list(group) for group in order]


@pytest.mark.parametrize("order", [["ba", "cd"], ["dc", "ab"]])
def test_moments_and_rates_follow_their_parameters_into_another_order(order):
    named, optimizer, saved_members = reordered(["ab", "cd"])
    optimizer.param_groups[1]["lr"] = 0.5
    for number, parameter in enumerate(named.values()):
        parameter.grad = torch.full((2,), float(number))
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    others, other, members = reordered(order)
    optimizers.match("optimizer", other, members, saved_members, has_scheduler=False)
    optimizers.write(other, saved)
    for name, parameter in others.items():
        assert other.state[parameter]["exp_avg"].equal(optimizer.state[named[name]]["exp_avg"])
    assert [id(p) for p in other.param_groups[0]["params"]] == [id(others[n]) for n in order[0]]
    assert [g["lr"] for g in other.param_groups] == [0.5 if "c" in g else 1e-3 for g in order]
    assert repr(optimizers.read(other)) == repr(saved)


@pytest.mark.parametrize(
    ("order", "named"),
    [(["cd", "ab"], "its scheduler knows them by position"), (["ac", "bd"], "trains b there")],
)
def test_an_order_that_cannot_be_followed_is_refused(order, named):
    _, optimizer, members = reordered(order)
    with pytest.raises(outlast.StateError, match=named):
        optimizers.match(
            "optimizer", optimizer, members, [["a", "b"], ["c", "d"]], has_scheduler=True
        )
