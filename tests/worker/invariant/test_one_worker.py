"""The invariant gradient is the right one, and what cannot be invariant is refused by name."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import outlast
from outlast.errors import OutlastError
from outlast.worker.invariant import arithmetic
from outlast.worker.invariant.layout import Layout
from outlast.worker.invariant.parameters import Form


def make(*layers, **fields):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 1))
    data = outlast.Data(torch.randn(26, 4), 11, micro_batch_size=2, invariant=True, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return outlast.State(model=model, optimizer=optimizer, data=data, **fields)


def backward(state, x, weight):
    (weight * state.model(x).square().mean()).backward()


def train(state, body=backward, batches=outlast.Step.batches, wrap=outlast.ddp):
    @outlast.elastic
    def loop(state):
        model = wrap(state.model)
        for step in state.data:
            state.optimizer.zero_grad()
            for x, weight in batches(step, model):
                body(state, x, weight)
            state.optimizer.step()
            state.commit()

    loop(state)


def test_it_trains_as_plain_full_batches_do():
    state = make(nn.Tanh())
    model = copy.deepcopy(state.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in state.data.dataset.split(11):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    train(state)
    torch.testing.assert_close(state.model.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)


def test_counted_weights_give_the_mean_over_what_is_counted():
    def loss(model, x):
        kept = x[:, 0] > -0.6
        return model(x)[kept].square().sum() / kept.sum().clamp(1)

    state = make()
    model = copy.deepcopy(state.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in state.data.dataset.split(11):
        optimizer.zero_grad()
        loss(model, x).backward()
        optimizer.step()
    assert (state.data.dataset[:, 0] <= -0.6).any()
    train(
        state,
        lambda state, x, weight: (weight * loss(state.model, x)).backward(),
        lambda step, model: step.batches(model, count=lambda x: (x[:, 0] > -0.6).sum()),
    )
    torch.testing.assert_close(state.model.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)


def test_gradients_that_the_script_assigns_count_and_are_not_written_to():
    state, reference, made = make(), make(), []

    def assign(state, x, weight):
        weights = list(state.model.parameters())
        found = torch.autograd.grad(weight * state.model(x).square().mean(), weights)
        for each, gradient in zip(weights, found, strict=True):
            each.grad = gradient
            made.append((gradient, gradient.clone()))

    train(state, assign)
    train(reference)
    torch.testing.assert_close(
        state.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0
    )
    assert all(torch.equal(*pair) for pair in made)


def test_an_optimizer_may_loop_over_the_batches_in_its_closure():
    state, losses = make(), []
    state.optimizer = torch.optim.LBFGS(state.model.parameters(), max_iter=4)

    @outlast.elastic
    def loop(state):
        for step in state.data:

            def closure(step=step):
                state.optimizer.zero_grad()
                before = step.totals.get("loss", 0.0)
                for x, weight in step.batches():
                    (loss := weight * state.model(x).square().mean()).backward()
                    step.record(loss=loss)
                losses.append(step.totals["loss"] - before)
                return losses[-1]

            state.optimizer.step(closure)
            state.commit()

    loop(state)
    assert losses[-1] < losses[0] / 10


def test_a_batch_that_the_script_writes_to_is_audited_as_it_was():
    train(make(), lambda state, x, weight: backward(state, x.add_(1), weight))


def test_norms_without_changing_statistics_are_allowed():
    train(make(nn.BatchNorm1d(4).eval(), nn.GroupNorm(2, 4)))


def test_threads_are_pinned_only_while_it_trains(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    seen = set()
    train(make(), lambda *_: seen.add(torch.get_num_threads()))
    assert (seen, torch.get_num_threads()) == ({1}, 2)


def also(action):
    return lambda state, x, weight: (backward(state, x, weight), action(state))


def with_hook(model):
    outlast.ddp(model).register_comm_hook(None, fp16_compress_hook)


def ignoring(model):
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["0.bias"]
    )
    return outlast.ddp(model)


class SparseTable(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(1))


def as_a_graph_does():
    """A body and a loop for ``train``, which write to a gradient from before the loop."""
    captured = torch.zeros(4)

    def batches(step, model):
        model.module[0].bias.grad = captured
        return step.batches(model)

    return lambda _state, x, _weight: captured.data.copy_(x[0]), batches


own_generator = torch.Generator()
REFUSED = {
    "model.1 is a BatchNorm1d whose": lambda: train(
        make(nn.BatchNorm1d(4)), lambda state, x, weight: backward(state, x.repeat(2, 1), weight)
    ),
    "model.1.parametrizations.weight.0._u changes": lambda: train(
        make(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4), n_power_iterations=1))
    ),
    "model.1.weight changes": lambda: train(make(SparseTable(4, 4, max_norm=0.1))),
    "model.1.weight has a sparse": lambda: train(make(SparseTable(4, 4, sparse=True))),
    "seen changes": lambda: train(make(seen=0), also(lambda s: setattr(s, "seen", s.seen + 1))),
    "seen changes inside": lambda: train(make(seen=torch.zeros(1)), also(lambda s: s.seen.add_(1))),
    "optimizer steps": lambda: train(make(), also(lambda state: state.optimizer.step())),
    "committed inside": lambda: train(make(), also(lambda state: state.commit())),
    "a collective runs": lambda: train(make(), also(lambda _: dist.all_reduce(torch.ones(1)))),
    "left step.batches early": lambda: train(
        make(), batches=lambda step, model: itertools.islice(step.batches(model), 2)
    ),
    "all ran outside": lambda: train(make(), batches=lambda step, model: list(step.batches(model))),
    "does not repeat itself": lambda: train(
        make(), lambda s, x, w: backward(s, x + torch.rand(4, generator=own_generator), w)
    ),
    "earlier gradient of model.0.bias": lambda: train(make(), *as_a_graph_does()),
    "communication hook": lambda: train(make(), wrap=with_hook),
    "parameters to ignore": lambda: train(make(), wrap=ignoring),
    "'more' is a Data without": lambda: train(make(more=outlast.Data(range(4), 2))),
    "'expert' differs": lambda: train(make(expert=outlast.PerRank(nn.Linear(1, 1)))),
    "needs micro_batch_size": lambda: outlast.Data(range(4), 2, invariant=True),
    "no mesh": lambda: outlast.Data(range(4), 2, micro_batch_size=1, invariant=True, mesh=object()),
    "split by rank": lambda: outlast.Data({1}, 2, micro_batch_size=1, invariant=True, split=True),
    "works only inside": lambda: list(next(iter(make().data)).batches()),
    "step.totals needs": lambda: next(iter(outlast.Data(range(4), 2))).totals,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_invariant_is_refused(words):
    with pytest.raises(outlast.UsageError, match=words):
        REFUSED[words]()


def test_a_resume_on_another_kind_of_machine_is_refused_unless_accepted(monkeypatch):
    def moved():
        state = make()
        before = arithmetic.describe(torch.device("cpu")) | {"the instruction set": "ZVECTOR"}
        state.data.load_state_dict(state.data.state_dict() | {"arithmetic": before})
        return state

    with pytest.raises(outlast.StateError, match=r"the instruction set is \w+, and was ZVECTOR"):
        train(moved())
    monkeypatch.setenv(arithmetic.ACCEPT_CHANGE, "1")
    train(state := moved())
    assert "ZVECTOR" not in str(state.data.state_dict())


def test_unlike_workers_are_named():
    with pytest.raises(outlast.StateError, match="the device is A on ranks 0, 2 and B on rank 1"):
        arithmetic.check_alike([{"the device": name} for name in "ABA"])


def erring(*calls):
    counter = itertools.count()
    return lambda state, x, weight: backward(state, x, weight * (1 + (next(counter) in calls)))


def test_a_lone_worker_mends_one_error_and_stops_at_the_second():
    state, reference = make(), make()
    with pytest.warns(UserWarning, match="rank 0 computed a wrong gradient in step 1"):
        train(state, erring(0))
    train(reference)
    torch.testing.assert_close(
        state.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0
    )
    with pytest.warns(UserWarning, match="wrong"), pytest.raises(OutlastError, match="is faulty"):
        train(make(), erring(0, 14))


@pytest.mark.parametrize("ranks", [2, 7])
def test_the_chunks_hold_each_element_once_and_divide_evenly(ranks):
    kinds = [torch.float32, torch.bfloat16, torch.cfloat]
    sizes = [0, 1, 5000, 128, 0, 3, 2048, 70_000, 9]
    forms = [Form(torch.Size([n]), (1,), kinds[i % 3]) for i, n in enumerate(sizes)]
    layout = Layout(range(len(forms)), forms, ranks, 4096)
    buffers = layout.buffers(torch.device("cpu"))
    for buffer in buffers.values():
        buffer.zero_()
    for dtype, place, pieces in layout.chunks:
        assert len(buffers[dtype][place]) == place.stop - place.start
        assert (place.stop - place.start) % ranks == 0
        for number, source, target in pieces:
            assert source.stop - source.start == target.stop - target.start
            buffers[dtype][place][target] += number + 1
    for number, flat in layout.read(layout.numbers).items():
        assert flat.tolist() == [number + 1] * forms[number].length
