"""``State`` and ``@elastic`` under plain python: one worker, in this process."""

import collections
import copy
import os
import pathlib

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import outlast
from outlast.worker.comm import process_groups
from outlast.worker.fields import codec
from outlast.worker.state.container import fields_of
from outlast.worker.state.flattening import flatten


@pytest.fixture(autouse=True)
def _no_group_left(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    yield
    process_groups.end_kept_groups()


def through_json(value):
    tensors = {}

    def put(path, tensor):
        tensors[f"{path}{len(tensors)}"] = tensor.clone()
        return next(reversed(tensors))

    tree = msgspec.json.decode(msgspec.json.encode(codec.encode(value, "field", put)))
    return codec.decode(tree, lambda name, _: tensors[name])


keys = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
values = st.recursive(
    keys | st.floats() | st.complex_numbers(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys | st.tuples(keys), inner)
    ),
    max_leaves=12,
)


@given(values)
def test_plain_values_keep_their_types_and_bits(value):
    assert repr(through_json(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter({3: 2}),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=3),
        {1, 2},
        frozenset({"a"}),
        range(1, 9, 2),
        pathlib.Path("/a/b"),
        "\udcff",
        {"tensor": "not a tag"},
        (torch.bfloat16, torch.Size([2]), torch.device("cpu"), torch.ones(2, 2).t()),
        (np.float32(1.5), np.int8(-3), np.bool_(True), np.str_("ab")),
        (np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array(2.0), np.array([1j])),
        np.random.RandomState(0).get_state(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_round_trip(value):
    assert repr(through_json(value)) == repr(value)


def holds_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hook": lambda: 0}, "'hook' cannot be saved: it holds a function"),
        ({"config": {"a": [object()]}}, r"config\.a\.0"),
        ({"models": [torch.nn.Linear(1, 1)]}, "a field of its own"),
        ({"loop": holds_itself()}, "holds itself"),
        ({"t": torch.ones(1, dtype=torch.complex128)}, "complex128"),
        ({"t": torch.ones(1).to_sparse()}, "not dense"),
        ({"step": 3}, "named 'step'"),
    ],
)
def test_a_field_that_cannot_be_saved_is_named(fields, named):
    with pytest.raises(outlast.StateError, match=named):
        outlast.State(**fields)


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
def test_an_image_that_builds_on_the_last_one_is_as_one_made_afresh(changes):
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


def test_one_worker_is_held_to_loopback_only_inside_its_function():
    inside = outlast.elastic(lambda _: os.environ["GLOO_SOCKET_IFNAME"])(outlast.State())
    assert (inside, os.environ.get("GLOO_SOCKET_IFNAME")) == ("lo", None)
