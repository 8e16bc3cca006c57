"""What ``Data`` concludes from a dataset's first samples."""

import collections
import contextlib
import random

import pytest
import torch

import outlast
from outlast.worker.data import probing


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
