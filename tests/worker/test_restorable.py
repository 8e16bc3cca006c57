"""In this process: what cannot be restored is refused in the first step that shows it, and what
only looks like that is not."""

import collections
import contextlib
import copy
import random
import sys
import time

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import AveragedModel

import outlast
from outlast.worker.comm import process_groups
from outlast.worker.data import probing
from outlast.worker.fields import optimizers
from outlast.worker.pytorch import checksums
from outlast.worker.state import digests
from outlast.worker.state.container import fields_of
from outlast.worker.state.flattening import flatten
from outlast.worker.state.mutations import MutationDetector


@pytest.fixture(autouse=True)
def _no_group_left(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    yield
    process_groups.end_kept_groups()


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


class Counter:
    def __init__(self):
        self.count, self.decay = 0, 0.9

    def add(self, _):
        self.count += 1

    def state_dict(self):
        return {"count": self.count, "decay": self.decay}

    def load_state_dict(self, saved):
        self.count = saved["count"]


class Forgetful(Counter):
    def load_state_dict(self, saved):
        pass


class Unsavable(Counter):
    def state_dict(self):
        return {"count": 1 // (2 - self.count)}


class Unloadable(Counter):
    def load_state_dict(self, saved):
        raise RuntimeError("not today")


class Clock(Counter):
    def state_dict(self):
        return super().state_dict() | {"now": time.perf_counter_ns()}


@pytest.mark.parametrize(
    ("kind", "named", "step"),
    [
        (Forgetful, "'it' cannot be restored: it.count was saved as 1, and is 0", 1),
        (Unsavable, "'it' cannot be saved: ZeroDivisionError", 1),
        (Unloadable, "'it' cannot be loaded: RuntimeError: not today", 3),
    ],
)
def test_a_field_whose_own_methods_fail_is_named_and_not_retried(kind, named, step):
    state = make(it=kind())
    with pytest.raises(outlast.StateError, match=named):
        train(state, after=state.it.add, fail_at=3)
    assert state.step == step


def test_a_load_may_leave_a_clock_and_a_setting_alone():
    state = make(it=Clock())
    train(state, before=state.it.add, fail_at=3)
    assert state.it.count == 6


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


WRITES = {
    ".data": lambda w, _: w.data[1, 3].mul_(2),
    "a view's .data": lambda w, _: w[1].data[3].mul_(2),
    "numpy": lambda w, _: w.detach().numpy().__setitem__((1, 3), 7),
    "an older alias": lambda _, alias: alias[1, 3].mul_(2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_moves_no_counter_and_misses_the_sample_is_seen(write):
    state = make()
    weight = state.model[0].weight
    alias = weight.data if write == "an older alias" else None
    # Alone, nobody else has the state, so a rank that is not whole cannot try again.
    with pytest.raises(RuntimeError, match="a planted error"):
        train(state, at(3, lambda _: WRITES[write](weight, alias)), fail_at=3)


def test_a_write_to_a_moment_before_the_step_is_seen():
    def prune(state):
        state.optimizer.state[state.model[0].weight]["exp_avg"][0].mul_(0.5)

    with pytest.raises(RuntimeError, match="a planted error"):
        train(make(), at(3, prune), fail_at=3)


def test_reading_through_data_is_no_write_and_compiled_code_may_do_it():
    @torch.compile(backend="eager", fullgraph=True)
    def norm(weight):
        return weight.data.norm()

    def read(state):
        assert norm(state.model[0].weight) == state.model[0].weight.data.norm()

    assert train(make(), read, fail_at=3) == train(make())
    assert "data" not in vars(torch.Tensor)


def test_a_weight_with_no_alias_gets_no_checksum():
    flat = torch.zeros(8)
    weights = [nn.Parameter(torch.ones(4)), nn.Parameter(flat[:4].clone())]
    weights += [nn.Parameter(torch.empty(0)) for _ in range(2)]
    weights[2].data, weights[3].data = flat.clone().split(4)
    assert not MutationDetector(weights, [], [])._checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_gpus_kind_of_checksum_sees_the_last_bit_and_swapped_rows(dtype):
    tensor = (torch.arange(12).view(4, 3) % 5 * 1000).to(dtype)
    flipped = tensor.clone()
    flipped.view(torch.uint8)[2, 0] ^= 1
    sums = [checksums.read(checksums.row_sums(t)) for t in (tensor, flipped, tensor[[1, 0, 2, 3]])]
    assert len(set(sums)) == 3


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


class Augmented:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.generator.random()


@pytest.mark.parametrize("own", [True, False])
def test_a_dataset_with_its_own_generator_is_named_once_in_the_first_step(own):
    said_at = []

    @outlast.elastic
    def loop(state):
        for _ in state.data:
            said_at.extend([state.step] * (len(said) - len(said_at)))
            state.commit()

    data = outlast.Data(Augmented(random.Random(0) if own else random), 4, epochs=2)
    with contextlib.ExitStack() as stack:
        said = stack.enter_context(pytest.warns(match="generator")) if own else []
        loop(outlast.State(data=data))
    assert said_at == [0] * own


Sample = collections.namedtuple("Sample", "image tags")


@pytest.mark.parametrize(
    ("datasets", "outcome"),
    [
        ([{1: 0, 2: 0}.keys()] * 2, False),
        ([{1: 0}.keys(), {2: 0}.keys()], True),
        ([{1: 0}.keys(), {1: 0}.keys(), {2: 0}.keys()], "only some ranks share a stream"),
        ([[Sample(torch.ones(2), {"a", "b"})], [Sample(torch.ones(2), {"b", "a"})]], False),
        ([[1, 2], [3]], "never be trained on"),
        ([torch.utils.data.Subset(range(4), [r, r + 2]) for r in (0, 1)], "never be trained on"),
    ],
)
def test_whether_the_ranks_datasets_are_one(datasets, outcome):
    plans, rows = [outlast.Data(dataset, 1)._plan for dataset in datasets], []
    for plan in plans:
        probing.probe(plan, None, None, lambda row: rows.append(row) or [row])
    if isinstance(outcome, bool):
        assert probing.probe(plans[0], None, None, lambda _: rows).split == outcome
    else:
        with pytest.raises(outlast.UsageError, match=outcome):
            probing.probe(plans[0], None, None, lambda _: rows)
        assert not probing.probe(plans[0], None, False, lambda _: rows).split


def in_a_helper(state):
    state.commit()


@pytest.mark.parametrize("commit", [outlast.State.commit, in_a_helper])
def test_a_loop_without_data_that_changes_the_state_after_its_commit_is_refused(commit):
    state = make()
    state.scheduler = StepLR(state.optimizer, 9)

    @outlast.elastic
    def loop(state):
        while state.step < 3:
            state.optimizer.step()
            commit(state)
            for _ in range(2):
                state.model.eval()
            state.scheduler.step()

    with pytest.raises(outlast.StateError, match="'scheduler' after commit"):
        loop(state)
    assert (state.step, sys.gettrace()) == (1, None)


def test_what_follows_a_loop_without_data_may_change_the_state():
    @outlast.elastic
    def loop(state):
        while state.epoch < 3:
            for _ in range(2):
                state.seen += 1
                state.commit()
                print(state.seen)
            state.epoch += 1
        return state.seen

    assert (loop(outlast.State(epoch=0, seen=0)), sys.gettrace()) == (6, None)


def test_training_over_a_data_that_is_no_field_is_refused():
    @outlast.elastic
    def loop(state):
        for _ in outlast.Data(range(8), 1):
            state.commit()

    with pytest.raises(outlast.StateError, match="Data that is no field"):
        loop(outlast.State())


class Lazy(torch.utils.data.IterableDataset):
    """Shows a loaded state only once it is iterated, as Hugging Face's streams do."""

    at, start = 0, None

    def __iter__(self):
        self.at, self.start = self.at if self.start is None else self.start, None
        while self.at < 6:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.start = saved["at"]


def test_a_loader_of_ones_own_goes_on_with_the_same_samples_and_random_numbers():
    def run(faults):
        @outlast.elastic
        def loop(state):
            for number in torch.utils.data.DataLoader(state.stream):
                state.seen.append((int(number), torch.rand(()).item()))
                if state.step in faults:
                    raise RuntimeError(f"a planted error in step {faults.pop()}")
                state.commit()
            return state.seen

        torch.manual_seed(0)
        seen = loop(outlast.State(stream=Lazy(), seen=[]))
        assert not faults
        return seen

    assert run([3, 3]) == run([])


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


@pytest.mark.parametrize("held", [True, False])
def test_no_sample_is_lost_to_probing_a_stream_that_can_be_read_only_once(held):
    numbers = iter(range(40))

    class Held(torch.utils.data.IterableDataset):
        def __init__(self):
            self.source = numbers

        def __iter__(self):
            yield from self.source

    class Enclosed(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from numbers

    @outlast.elastic
    def loop(state):
        return [n for step in state.data for batch, _ in step.batches() for n in batch.tolist()]

    with pytest.warns(match="a queue or an iterator"):
        assert loop(outlast.State(data=outlast.Data(Held() if held else Enclosed(), 8))) == list(
            range(40)
        )


def test_copies_of_batchnorms_statistics_in_an_object_may_differ_between_ranks():
    class Average:
        def __init__(self):
            norm = nn.BatchNorm1d(2)
            self.state_dict, self.load_state_dict = norm.state_dict, norm.load_state_dict

    image = flatten(fields_of(outlast.State(ema=Average())), 0, 0)
    assert digests.compared(image)["ema"][1] == ["ema.bias", "ema.weight"]
