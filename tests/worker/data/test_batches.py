"""``Data`` in one process, standing in for each rank in turn."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import outlast
from outlast.worker.state.seeding import Permutation


def as_rank(data, rank, size):
    data._place = lambda: (rank, size, [])
    return data


def stream_of(data):
    return [[(batch.tolist(), w) for batch, w in step.batches()] for step in data]


@given(
    samples=st.integers(1, 40),
    batch=st.integers(1, 12),
    size=st.integers(1, 7),
    micro=st.none() | st.integers(1, 5),
)
def test_any_number_of_ranks_shares_the_steps_of_one_process(samples, batch, size, micro):
    def make():
        return outlast.Data(range(samples), batch, micro_batch_size=micro, epochs=2, seed=3)

    alone = [(step.epoch, step.ends_epoch, step.indices) for step in make()]
    assert len(alone) == len(make())
    for epoch in range(2):
        steps = [step for step in alone if step[0] == epoch]
        assert sorted(i for step in steps for i in step[2]) == list(range(samples))
        assert [step[1] for step in steps] == [False] * (len(steps) - 1) + [True]
    ranks = [stream_of(as_rank(make(), rank, size)) for rank in range(size)]
    for (_, _, indices), shares in zip(alone, zip(*ranks, strict=True), strict=True):
        assert len({len(share) for share in shares}) == 1
        for rank, share in enumerate(shares):
            assert [i for batch, weight in share if weight for i in batch] == indices[rank::size]
        mean = sum(weight * np.mean(batch) for share in shares for batch, weight in share) / size
        assert mean == pytest.approx(np.mean(indices))


def test_the_shuffle_is_the_one_that_stored_runs_count_on():
    order = Permutation(10, 0, 0)
    assert [order[i] for i in range(10)] == [4, 9, 1, 8, 2, 3, 5, 7, 6, 0]
    assert 0 <= Permutation(10**15, 0, 0)[10**14] < 10**15


def test_limits_by_steps_and_drop_last_and_endless_data():
    assert [len(s.indices) for s in outlast.Data(range(10), 4, drop_last=True, epochs=2)] == [4] * 4
    assert [s.epoch for s in outlast.Data(range(4), 2, epochs=None, steps=5)] == [0, 0, 1, 1, 2]
    endless = outlast.Data(range(4), 2, epochs=None)
    assert len(list(itertools.islice(endless, 100))) == 100


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def test_randomness_follows_the_sample_in_the_dataset_and_the_step_in_the_loop():
    def draws(data):
        found, loop = {}, []
        for step in data:
            first = torch.rand(()).item()
            for batch, _ in step.batches():
                found |= {(step.epoch, int(row[0])): row[1:].tolist() for row in batch}
            loop.append((first, random.random(), np.random.rand(), torch.rand(()).item()))
        return found, loop

    samples, loop = draws(outlast.Data(Noise(), 4, epochs=2))
    assert draws(outlast.Data(Noise(), 4, epochs=2, micro_batch_size=1, num_workers=2)) == (
        samples,
        loop,
    )
    other_samples, other_loop = draws(as_rank(outlast.Data(Noise(), 4, epochs=2), 1, 2))
    assert other_samples.items() <= samples.items()
    assert len({*loop, *other_loop}) == 12
    assert len({value for row in samples.values() for value in row}) == 72


class Stream(torch.utils.data.IterableDataset):
    reads = 0

    def __iter__(self):
        for number in range(11):
            self.reads += 1
            yield number + random.random()


class ResumableStream(torch.utils.data.IterableDataset):
    reads = at = 0

    def __iter__(self):
        while self.at < 11:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.at - 1 + random.random()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


@pytest.mark.parametrize("kind", [Stream, ResumableStream, Noise])
@pytest.mark.parametrize("done", range(7))
def test_data_resumes_after_any_step_in_a_new_process_or_the_same_one(kind, done):
    expected = stream_of(outlast.Data(kind(), 4, epochs=2))
    first = outlast.Data(kind(), 4, epochs=2)
    list(itertools.islice(first, done))
    saved = first.state_dict()
    list(itertools.islice(first, 1))  # A step that is then rolled back.
    for data in (first, outlast.Data(kind(), 4, epochs=2)):
        data.load_state_dict(saved)
        assert stream_of(data) == expected[done:]
    if kind is ResumableStream:
        assert data.dataset.reads == sum(len(step[0][0]) for step in expected[done:])


def test_a_stream_is_shared_out_like_any_data_also_through_a_loader():
    steps = list(as_rank(outlast.Data(Stream(), 4, num_workers=2), 1, 3))
    assert [(step.indices, step.ends_epoch) for step in steps] == [
        ([1], False),
        ([5], False),
        ([9], True),
    ]


def test_count_weighs_by_tokens():
    texts = [[1], [1, 2, 3], [1, 2], [1, 2, 3, 4]]
    (step,) = outlast.Data(texts, 4, micro_batch_size=2, shuffle=False, collate_fn=list)
    assert [w for _, w in step.batches(count=lambda batch: sum(map(len, batch)))] == [0.4, 0.6]


def test_count_shard_and_sync_across_real_ranks(lab):
    script = lab.script("""
        import kit, outlast, torch

        @outlast.elastic
        def train(state):
            model = outlast.ddp(state.model)
            for step in state.data:
                synced = []
                for batch, weight in step.batches(model, count=lambda batch: int(batch.sum())):
                    (weight * model(batch[:, None].float()).mean()).backward()
                    synced.append(model.require_backward_grad_sync)
                again = step.batches(model, sync="every")
                every = [model.require_backward_grad_sync for _ in again]
            parts = [list(outlast.shard(range(5))), list(outlast.shard({7: 0, 8: 0, 9: 0}.keys()))]
            kit.note("saw", grad=state.model.weight.grad.item(), synced=synced + every, parts=parts)

        data = outlast.Data([1, 2, 3], 3, micro_batch_size=1, shuffle=False)
        train(outlast.State(model=torch.nn.Linear(1, 1), data=data))
    """)
    lab.run("--nproc-per-node", 2, script)
    first, second = sorted(lab.notes("saw"), key=lambda note: note["rank"])
    assert first["grad"] == second["grad"] == pytest.approx((1 + 4 + 9) / 6)
    assert first["synced"] == second["synced"] == [False, True, True, True]
    assert [first["parts"], second["parts"]] == [[[0, 2, 4], [7, 9]], [[1, 3], [8]]]


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        ((range(4), 0), {}, "global_batch_size"),
        ((range(4), 2), {"micro_batch_size": 1.5}, "micro_batch_size"),
        ((range(4), 2), {"batch_size": 2}, "batch_size"),
        ((range(4), 2), {"nmu_workers": 2}, "nmu_workers"),
        ((range(4), 8), {"drop_last": True}, "drop_last"),
        (([], 2), {}, "0 samples"),
        ((iter([1]), 2), {}, "cannot be read again"),
        ((5, 2), {}, "__iter__"),
    ],
)
def test_bad_arguments_are_named(arguments, options, named):
    with pytest.raises(outlast.UsageError, match=named):
        outlast.Data(*arguments, **options)
