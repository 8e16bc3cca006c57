"""Bad steps under plain ``python``, against the same training without Outlast."""

import itertools
import math
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import outlast
from outlast.protocol.decisions import Decision
from outlast.worker import elastic, local_agent

STEPS, BATCH = 24, 8
X = torch.randn(STEPS * BATCH, 6, generator=torch.Generator().manual_seed(0))


class Training:
    """``faults`` maps a step to a factor on its inputs, and how often that strikes."""

    def __init__(self, faults=(), *, every=1, clip=False, norm=True, fused=False, two=False):
        torch.manual_seed(0)
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Linear(8, 1)
        self.model = nn.Sequential(*layers)
        parts = [self.model[:2], self.model[2:]] if two else [self.model]
        self.optimizers = [torch.optim.AdamW(p.parameters(), 1e-3, fused=fused) for p in parts]
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.9)
        self.faults, self.fired = dict(faults), Counter()
        self.every, self.clip = every, clip

    def state(self, **more):
        optimizers = {f"optimizer{n}": each for n, each in enumerate(self.optimizers)}
        fields = {"model": self.model, "scheduler": self.scheduler, "total": 0.0}
        return outlast.State(**fields, **optimizers, **more)

    def backward(self, step, x, weight=1.0):
        factor, times = self.faults.get(step, (1, 0))
        if strikes := self.fired[step] < times:
            self.fired[step] += 1
        x = x * factor if strikes and not math.isfinite(factor) else x
        loss = weight * self.model(x).square().mean() * (factor if strikes else 1)
        loss.backward()
        return loss.item()

    def update(self, step, *, skipped=False):
        if step % self.every == 0:
            if self.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
            if skipped:
                self.model.zero_grad()
            for optimizer in self.optimizers:
                optimizer.step()
            self.scheduler.step()
            self.model.zero_grad()

    def run(self, dataset=X, guard=None, **options):
        @outlast.elastic(guard=guard)
        def loop(state):
            for step in state.data:
                state.total += sum(self.backward(state.step + 1, *each) for each in step.batches())
                self.update(state.step + 1)
                state.commit()
            return state.total

        self.total = loop(self.state(data=outlast.Data(dataset, BATCH, shuffle=False, **options)))
        return self.weights()

    def run_without_data(self, **options):
        @outlast.elastic(**options)
        def loop(state):
            while state.step < STEPS:
                self.backward(state.step + 1, X[state.step * BATCH :][:BATCH])
                self.update(state.step + 1)
                state.commit()

        loop(self.state())
        return self.weights()

    def reference(self, skipped=(), passed=(), omitted=(), micro=lambda step: BATCH):
        self.total = 0.0
        for step in range(1, STEPS + 1):
            batch = X[[i for i in range((step - 1) * BATCH, step * BATCH) if i not in omitted]]
            for x in () if step in (*skipped, *passed) else batch.split(micro(step)):
                self.total += self.backward(step, x, len(x) / len(batch))
            if step not in passed:
                self.update(step, skipped=step in skipped)
        return self.weights()

    def weights(self):
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}


@pytest.fixture
def decided(monkeypatch):
    """The run's decisions. Those that a test adds beforehand are an earlier job's."""
    decisions = []

    class Agent(local_agent.LocalAgent):
        def __init__(self):
            super().__init__()
            self._decisions = tuple(decisions)

        def _decide(self, decision):
            super()._decide(decision)
            decisions.append(decision)

    monkeypatch.setattr(elastic, "LocalAgent", Agent)
    return decisions


def actions(decisions):
    return [(each.step, each.action) for each in decisions]


ALWAYS = math.inf
FAULTS = {3: (math.nan, 1), 7: (math.inf, ALWAYS)}
REDONE_AND_SKIPPED = [(3, "redo"), (3, "cleared"), (7, "redo"), (7, "skip")]


@pytest.mark.parametrize("options", [{}, {"clip": True}, {"two": True, "fused": True}])
def test_a_passing_nan_changes_nothing_and_a_lasting_one_skips_its_batch(decided, options):
    training, reference = Training(FAULTS, **options), Training(**options)
    assert training.run() == reference.reference(skipped=[7])
    assert training.total == reference.total
    assert actions(decided) == REDONE_AND_SKIPPED
    assert decided[1].ranks == (0,)
    assert decided[3].samples == tuple(range(48, 56))


def test_a_loop_without_data(decided):
    assert Training(FAULTS).run_without_data() == Training().reference(skipped=[7])
    assert actions(decided) == REDONE_AND_SKIPPED


@pytest.mark.parametrize("kind", ["loader", "list", "kept"])
def test_a_loop_that_begins_its_epoch_anew_comes_to_an_end(decided, kind):
    training, samples = Training(), X[: 4 * BATCH].clone()
    samples[2 * BATCH] = math.nan
    batches = samples.split(BATCH) if kind == "list" else DataLoader(samples, BATCH)
    training.faults = {1: (math.nan, kind == "kept")}

    @outlast.elastic
    def loop(state):
        for x in itertools.islice(batches, state.step if kind == "kept" else 0, None):
            training.backward(state.step, x)
            training.update(0)
            state.commit()

    loop(training.state())
    laps = {"loader": 1, "list": 10, "kept": 1}[kind]
    last = ["redo", "skip"] if kind == "kept" else ["skip"]
    assert [each.action for each in decided] == ["redo", "cleared"] * laps + last
    assert decided[2 * laps - 1].ranks == ((0,) if kind == "kept" else ())


def test_without_rollback_there_is_no_redo_and_no_blame(decided):
    weights = Training(FAULTS).run_without_data(rollback=False)
    assert weights == Training().reference(skipped=[3, 7])
    assert actions(decided) == [(3, "skip"), (7, "skip")]


def test_gradients_that_add_up_over_commits_lose_only_the_bad_batch(decided):
    weights = Training({6: (math.nan, 1), 10: (math.nan, ALWAYS)}, every=4).run()
    assert weights == Training(every=4).reference(skipped=[10])
    assert actions(decided) == [(6, "redo"), (6, "cleared"), (10, "redo"), (10, "skip")]


def test_the_tenth_bad_step_in_a_row_ends_the_run_on_finite_weights(decided):
    training = Training(dict.fromkeys(range(5, 30), (math.nan, ALWAYS)))
    with pytest.raises(outlast.OutlastError, match=r"step 14 gave .* 10 bad steps in a row"):
        training.run()
    assert all(each.isfinite().all() for each in training.model.parameters())


def test_ignore_does_not_look(decided):
    weights = Training(FAULTS).run(guard=outlast.Guard(nonfinite="ignore"))
    assert math.isnan(weights["2.bias"][0])
    assert not decided


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_own_skips_are_left_alone(decided, fused):
    training, scaler = Training(fused=fused), torch.amp.GradScaler("cpu", init_scale=2.0**127)

    @outlast.elastic(guard=outlast.Guard(spike=50))
    def loop(state):
        for step in state.data:
            for x, _ in step.batches():
                scaler.scale(state.model(x).square().mean() * 16).backward()
            scaler.step(state.optimizer0)
            scaler.update()
            state.model.zero_grad()
            state.commit()

    loop(training.state(scaler=scaler, data=outlast.Data(X, BATCH)))
    assert scaler.get_scale() < 2.0**126
    assert not decided


def test_a_fused_optimizer_does_not_keep_the_scale_of_a_step_that_is_given_up(decided):
    def train(faults):
        training, scaler = Training(fused=True), torch.amp.GradScaler("cpu")

        @outlast.elastic(guard=outlast.Guard(spike=50))
        def loop(state):
            while state.step < STEPS:
                state.model.zero_grad()
                scaler.scale(state.model(X).square().mean() * faults.pop(state.step, 1)).backward()
                scaler.step(state.optimizer0)
                scaler.update()
                state.commit()

        loop(training.state(scaler=scaler))
        return training.weights()

    assert train({19: 1e3}) == train({})
    assert actions(decided) == [(20, "redo"), (20, "cleared")]


class Anchored(torch.optim.Optimizer):
    """It needs every gradient, and keeps a copy of the first weights."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("first", weight.clone())
            weight -= weight.grad


@pytest.mark.filterwarnings("error")
def test_a_skipped_step_runs_none_of_an_optimizers_code(decided):
    mask = nn.Parameter(torch.tensor([0, -math.inf]))
    optimizer = Anchored([mask])
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    step = optimizer.step

    @outlast.elastic
    def loop(state):
        while state.step < 4:
            optimizer.zero_grad()
            (mask[0] * (math.nan if state.step in (0, 2) else -1)).backward()
            optimizer.step()
            scheduler.step()
            state.commit()

    loop(outlast.State(mask=mask, optimizer=optimizer, scheduler=scheduler))
    assert mask.tolist() == [2, -math.inf]
    assert optimizer.step is step


@pytest.mark.parametrize("closure", [False, True])
def test_after_an_update_has_begun_the_rest_of_it_is_skipped_in_place(decided, closure):
    training = Training(two=True)

    @outlast.elastic
    def loop(state):
        def backward():
            state.model.zero_grad()
            state.model(X).square().mean().backward()
            state.model[2].bias.grad *= math.nan if state.step == 2 else 1

        while state.step < 5:
            backward()
            state.optimizer0.step()
            state.optimizer1.step(backward if closure else None)
            state.commit()

    loop(training.state())
    assert actions(decided) == [(3, "skip")]
    assert training.optimizers[1].state[training.model[2].bias]["step"] == 4


def test_sparse_gradients_that_are_zeroed_in_place(decided):
    table = nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(list(table.parameters()))

    @outlast.elastic
    def loop(state):
        while state.step < 6:
            optimizer.zero_grad(set_to_none=False)
            (table(torch.tensor([1])).sum() * (math.nan if state.step == 3 else 1)).backward()
            optimizer.step()
            state.commit()

    loop(outlast.State(table=table, optimizer=optimizer))
    assert actions(decided) == [(4, "redo"), (4, "skip")]
    assert optimizer.state[table.weight]["step"] == 5


def test_a_run_does_not_return_with_weights_that_are_not_finite():
    training = Training()
    training.model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    training.run()

    @outlast.elastic
    def spoil(state):
        state.model[1].running_var[0] = math.inf

    with pytest.raises(outlast.OutlastError, match=r"not finite \(model.1.running_var\)"):
        spoil(Training().state())


@pytest.mark.parametrize("clip", [False, True])
def test_spikes(decided, clip):
    training = Training({5: (100, ALWAYS), 19: (1e4, 1), 22: (1e4, ALWAYS)}, clip=clip)
    weights = training.run(guard=outlast.Guard(spike=6))
    assert weights == Training({5: (100, ALWAYS)}, clip=clip).reference(skipped=[22])
    assert actions(decided) == [(19, "redo"), (19, "cleared"), (22, "redo"), (22, "skip")]


class Small(Training):
    """From step 3 to step 5, it has memory for so many samples."""

    def __init__(self, fits):
        super().__init__(norm=False)
        self.fits = fits

    def backward(self, step, x, weight=1.0):
        loss = super().backward(step, x, weight)
        if 3 <= step <= 5 and len(x) > self.fits:
            torch.empty(2**58, dtype=torch.uint8)
        return loss


class Stream(IterableDataset):
    def __init__(self, source=X):
        self.source = source

    def __iter__(self):
        return (self.source[index] for index in range(len(X)))


@pytest.mark.parametrize(
    ("dataset", "options"), [(X, {}), (X, {"num_workers": 1}), (Stream(), {"micro_batch_size": 8})]
)
def test_out_of_memory_halves_the_micro_batch_for_a_while(decided, monkeypatch, dataset, options):
    monkeypatch.setattr("outlast.worker.guard.policy.SPLIT_STEPS", 10)
    reference = Small(BATCH).reference(micro=lambda step: 2 if 3 <= step < 13 else BATCH)
    assert Small(3).run(dataset, **options) == reference
    assert [(each.step, each.splits) for each in decided] == [(3, 1), (3, 2), (13, 0)]
    assert Small(BATCH).run(dataset, **options) == reference  # A replay does the same.


def test_a_single_sample_that_does_not_fit_is_named():
    with pytest.raises(RuntimeError, match="with sample 16; stopping, since a single sample"):
        Small(0).run()


def test_a_loop_that_takes_one_micro_batch_is_not_left_with_half_of_it(decided):
    sizes, faults = [], [torch.OutOfMemoryError()]

    @outlast.elastic
    def loop(state):
        for step in state.data:
            x, _ = next(step.batches())
            if faults:
                raise faults.pop()
            state.commit()
            sizes.append(len(x))

    loop(outlast.State(data=outlast.Data(X, BATCH, steps=3)))
    assert sizes == [BATCH] * 3
    assert [each.splits for each in decided] == [1, 0]


@pytest.mark.parametrize("lasts", [False, True])
@pytest.mark.parametrize(
    ("habit", "reason"),
    [("ignores", "multiply the whole loss"), ("drops", "drops the"), ("zeroes", "drops the")],
)
def test_a_loop_that_would_get_another_gradient_from_a_split_is_not_split(habit, reason, lasts):
    def train(faults):
        torch.manual_seed(0)
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @outlast.elastic
        def loop(state):
            for step in state.data:
                optimizer.zero_grad()
                for x, weight in step.batches():
                    if state.step == 1 and len(x) == BATCH and faults:
                        raise faults.pop()
                    if habit != "ignores":
                        optimizer.zero_grad(set_to_none=habit == "drops")
                    (model(x).square().mean() * (1 if habit == "ignores" else weight)).backward()
                optimizer.step()
                state.commit()

        loop(outlast.State(model=model, optimizer=optimizer, data=outlast.Data(X, BATCH, steps=3)))
        assert not faults
        return model.weight.tolist()

    if lasts:
        with pytest.raises(RuntimeError, match=reason):
            train([torch.OutOfMemoryError()] * 9)
    else:
        assert train([torch.OutOfMemoryError()]) == train([])


class Damaged:
    def __init__(self, missing=(), short=(), flaky=()):
        self.missing, self.short, self.flaky = missing, short, set(flaky)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if index in self.missing or index in self.flaky:
            self.flaky.discard(index)
            raise FileNotFoundError(f"{index}.jpg")
        return X[index, :3] if index in self.short else X[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_that_cannot_be_loaded_are_left_out(decided, workers):
    dataset = Damaged(missing=[2, 50], short=[100], flaky=[70])
    weights = Training().run(dataset, outlast.Guard(skip_samples=3), num_workers=workers)
    assert weights == Training().reference(omitted=[2, 50, 100])
    assert [(each.step, each.samples) for each in decided] == [(1, (2,)), (7, (50,)), (13, (100,))]


@pytest.mark.parametrize("options", [{}, {"invariant": True, "micro_batch_size": BATCH}])
def test_a_step_that_has_no_sample_left_is_passed_over(options):
    dataset, guard = Damaged(missing=range(8, 16)), outlast.Guard(skip_samples=8)
    weights = Training(norm=False).run(dataset, guard, **options)
    assert weights == Training(norm=False).reference(passed=[2])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "error", "reason"),
    [
        (Damaged(missing=[50]), FileNotFoundError, r"Guard\(skip_samples=1\)"),
        (Stream(Damaged(missing=[50])), FileNotFoundError, "indexed"),
        (Stream(Damaged(short=[50])), RuntimeError, "indexed"),
    ],
)
def test_a_sample_that_cannot_be_loaded_is_named(dataset, error, reason, workers):
    with pytest.raises(error, match=f"cannot load sample 50 on rank 0.*{reason}"):
        Training().run(dataset, num_workers=workers)


def test_an_evaluations_sample_is_not_left_out_of_the_training():
    @outlast.elastic(guard=outlast.Guard(skip_samples=5))
    def loop(state):
        for _ in state.data:
            state.commit()
            [list(step.batches()) for step in outlast.Data(Damaged(missing=[9]), 64)]

    with pytest.raises(FileNotFoundError, match="cannot load sample 9:"):
        loop(outlast.State(data=outlast.Data(X, BATCH)))


@pytest.mark.parametrize(
    ("dataset", "workers"), [(Damaged(missing=[20]), 1), (Stream(Damaged(short=[20])), 0)]
)
def test_the_data_of_skipped_steps_is_passed_over(decided, dataset, workers):
    decided += [Decision(1, "skip", "operator", steps=12), Decision(STEPS, "skip", "operator")]
    passed = [*range(1, 13), STEPS]
    assert Training().run(dataset, num_workers=workers) == Training().reference(passed=passed)
    assert Training().run_without_data() == Training().reference(skipped=passed)
