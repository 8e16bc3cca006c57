"""``State`` and ``@elastic`` under plain python: one worker, in this process."""

import collections
import os

import pytest
import torch

import outlast


def make_state(**more):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, max_norm=0.5), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    data = outlast.Data(range(9), 3, epochs=2)
    return outlast.State(model=model, optimizer=optimizer, data=data, **more)


def test_a_retried_step_leaves_no_trace_in_any_kind_of_field():
    def run(fail_at):
        counter = torch.zeros(())
        state = make_state(log=[], counter=counter, own=outlast.PerRank({"n": 0}))

        @outlast.elastic
        def train(state, label):
            assert state.model.training
            for step in state.data:
                state.log.append(step.indices)
                state.own["n"] += 1
                counter.add_(1)
                state.optimizer.param_groups[0]["lr"] *= 0.5
                for batch, weight in step.batches():
                    (weight * state.model(batch).square().mean()).backward()
                if state.step in fail_at:
                    fail_at.remove(state.step)
                    state.model.eval()
                    state.stray = 1
                    raise RuntimeError("a planted error")
                state.optimizer.step()
                state.optimizer.zero_grad()
                state.commit()
            return label

        assert train(state, "done") == "done"
        assert not fail_at
        assert not hasattr(state, "stray")
        weights = [parameter.tolist() for parameter in state.model.parameters()]
        return state.step, state.log, state.own, counter.item(), weights

    assert run([0, 2, 2, 5]) == run([])


def test_a_commit_does_not_copy_what_the_optimizer_owns():
    state = make_state(ema=torch.zeros(3))

    @outlast.elastic
    def train(state):
        for step in state.data:
            for batch, _ in step.batches():
                state.model(batch).sum().backward()
            state.optimizer.step()
            state.commit()
            state.optimizer.zero_grad()
        image = state._steps._committed.flat
        moment = state.optimizer.state[state.model[1].weight]["exp_avg"]
        assert image.tensors["optimizer.state.1.exp_avg"] is moment
        return image.copied

    assert train(state) == {"ema", "model.0.weight"}  # max_norm writes in the forward pass.


def test_alone_an_error_inside_the_optimizers_step_cannot_be_retried():
    @outlast.elastic
    def train(state):
        state.model(torch.tensor([1])).sum().backward()
        state.optimizer.step()
        raise RuntimeError("half applied")

    with pytest.raises(RuntimeError, match="half applied"):
        train(make_state())


def test_max_failures_counts_consecutive_errors_only():
    attempts = collections.Counter()

    @outlast.elastic(retry_on=KeyError, max_failures=2)
    def train(state):
        while True:
            attempts[state.step] += 1
            if attempts[state.step] <= 2 or state.step == 3:
                raise KeyError
            state.commit()

    with pytest.raises(RuntimeError, match="Exceeded max number of recoverable failures: 2"):
        train(outlast.State())
    assert attempts == {0: 3, 1: 3, 2: 3, 3: 3}


def test_a_loop_without_data_draws_the_same_numbers_when_a_step_is_redone():
    draws = []

    @outlast.elastic
    def train(state):
        while state.step < 2:
            draws.append(torch.rand(()).item())
            if len(draws) == 2:
                raise RuntimeError("a planted error")
            state.commit()

    train(outlast.State())
    assert draws[0] != draws[1] == draws[2]


def test_a_checkpoint_without_the_launcher_says_that_it_saved_nothing():
    with pytest.warns(UserWarning, match="without `outlast run`"):
        assert (
            outlast.elastic(lambda state: state.commit(checkpoint=True))(outlast.State()) is False
        )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"metrics": 3}, "must be a dict"),
        ({"metrics": {"loss": torch.ones(3)}}, "'loss' must be one number"),
        ({"metrics": {"text": "x" * 2**21}}, "1 MiB"),
        ({"rate": -1}, "rate must be"),
    ],
)
def test_bad_arguments_to_commit_are_named(arguments, named):
    with pytest.raises(outlast.UsageError, match=named):
        outlast.elastic(lambda state: state.commit(**arguments))(outlast.State())


def test_the_public_names_load_and_the_interruptions_pass_except_exception():
    assert all(getattr(outlast, name) for name in outlast.__all__)
    assert not issubclass(outlast.Regroup, Exception)
    assert not issubclass(outlast.Stop, Exception)
    assert isinstance(
        outlast.elastic(lambda state: outlast.ddp(state.model))(make_state()).module,
        torch.nn.Sequential,
    )


def test_one_worker_is_held_to_loopback_only_inside_its_function():
    inside = outlast.elastic(lambda _: os.environ["GLOO_SOCKET_IFNAME"])(outlast.State())
    assert (inside, os.environ.get("GLOO_SOCKET_IFNAME")) == ("lo", None)
