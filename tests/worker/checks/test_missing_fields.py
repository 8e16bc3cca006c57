"""What training uses and no field holds is refused."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import AveragedModel
from worker.loops import make, train

import outlast


def unheld_optimizer(state):
    other = torch.optim.Adam(state.model[1].parameters())
    return lambda _: other.step()


def unheld_scheduler(state):
    scheduler = StepLR(state.optimizer, 2)
    return lambda _: scheduler.step()


def unheld_average(state):
    average = AveragedModel(state.model)
    return lambda _: average.update_parameters(state.model)


def unheld_scaler(state):
    scaler = torch.amp.GradScaler("cpu")
    return lambda _: (scaler.scale(torch.ones(())), scaler.update(2.0))


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (unheld_optimizer, "Adam"),
        (unheld_scheduler, "StepLR"),
        (unheld_average, "AveragedModel"),
        (unheld_scaler, "GradScaler"),
    ],
)
def test_what_training_steps_and_no_field_holds_is_refused_in_its_second_step(use, named):
    state = make()
    with pytest.raises(outlast.StateError, match=f"a {named} that no field"):
        train(state, after=use(state))
    assert state.step == 2


def test_a_trained_module_with_buffers_that_is_no_field_is_refused():
    norm = nn.BatchNorm1d(2)
    state = make()
    state.optimizer.add_param_group({"params": norm.parameters()})
    with pytest.raises(outlast.StateError, match="a BatchNorm1d that no field"):
        train(state)


def test_an_optimizer_made_for_one_step_or_without_state_is_not_refused():
    state = make()
    plain = torch.optim.SGD(state.model.parameters(), 0.01)

    def probe(state):
        head = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(head.parameters())
        scheduler = StepLR(optimizer, 1)
        for _ in range(2):
            head(torch.ones(1)).backward()
            optimizer.step()
            scheduler.step()
        plain.step()

    train(state, after=probe)
    assert state.step == 6


def test_training_over_a_data_that_is_no_field_is_refused():
    @outlast.elastic
    def loop(state):
        for _ in outlast.Data(range(8), 1):
            state.commit()

    with pytest.raises(outlast.StateError, match="Data that is no field"):
        loop(outlast.State())
