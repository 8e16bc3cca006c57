"""Who reads which bytes of a checkpoint for whom."""

import itertools
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from outlast.checkpoints.read_plan import Span, joined, plan

MIB = 2**20


def size(run):
    return run.segments[-1].end - run.segments[0].start


def segments_of(edges):
    return [Span(part, *ends) for part, e in enumerate(edges) for ends in itertools.pairwise(e)]


def bytes_read(rounds):
    read = Counter()
    for run in itertools.chain(*rounds):
        read[run.reader] += size(run)
    return read


@given(st.data())
def test_what_several_want_is_read_once_and_reaches_just_them(data):
    lengths = st.lists(st.sampled_from([1, 1000, MIB, 4 * MIB]), min_size=1, max_size=12)
    parts = data.draw(st.lists(lengths, min_size=1, max_size=4))
    edges = [[0, *itertools.accumulate(part)] for part in parts]
    segments = segments_of(edges)
    wish = st.just(set(segments)) | st.sets(st.sampled_from(segments))
    wanted = data.draw(st.lists(wish, min_size=1, max_size=6))
    rounds = plan([joined(each) for each in wanted], edges, round_bytes=8 * MIB)

    planned = [
        (segment, sorted([run.reader, *run.receivers]))
        for run in itertools.chain(*rounds)
        for segment in run.segments
    ]
    wanting = [(s, [rank for rank, each in enumerate(wanted) if s in each]) for s in segments]
    assert sorted(planned) == [(segment, ranks) for segment, ranks in wanting if len(ranks) > 1]
    for runs, rank in itertools.product(rounds, range(len(wanted))):
        assert sum(size(run) for run in runs if rank in (run.reader, *run.receivers)) <= 8 * MIB


def test_256_ranks_share_12_gb_evenly_in_a_few_thousand_requests():
    """Each part has a header, 48 MiB that all ranks want, and a small tensor of its own rank's."""
    edges = [[0, *range(64, 48 * MIB + 65, 4 * MIB), 48 * MIB + 5000]] * 256
    shared = [Span(part, 64, 48 * MIB + 64) for part in range(256)]
    own = [Span(rank, 48 * MIB + 64, 48 * MIB + 5000) for rank in range(256)]
    rounds = plan([joined([*shared, span]) for span in own], edges)
    assert bytes_read(rounds) == dict.fromkeys(range(256), 48 * MIB)
    assert sum(map(len, rounds)) == 256 * 12
    assert len(rounds) == 24


def test_small_neighbours_share_a_request():
    rounds = plan([[Span(0, 0, 8 * MIB)]] * 2, [range(0, 8 * MIB + 1, 1024)])
    assert [(run.reader, len(run.segments)) for run in rounds[0]] == [(0, 4096), (1, 4096)]


def test_the_replicas_of_all_shards_and_stages_read_at_the_same_time():
    edges = [range(0, 1024 * MIB + 1, 4 * MIB)] * 8
    rounds = plan([[Span(rank % 8, 0, 1024 * MIB)] for rank in range(32)], edges)
    assert [len(bytes_read([runs])) for runs in rounds] == [32, 32]
    assert set(bytes_read(rounds).values()) == {256 * MIB}


def test_neighbours_that_share_a_piece_after_a_resize_do_not_wait_in_a_chain():
    edges = [range(0, 128 * MIB + 1, 4 * MIB)] * 101
    wishes = [[Span(part, 0, 128 * MIB) for part in (rank, rank + 1)] for rank in range(100)]
    assert len(plan(wishes, edges)) == 1


def test_ranks_with_shards_of_their_own_exchange_nothing():
    assert plan([[Span(rank, 64, MIB)] for rank in range(8)], [[0, 64, MIB]] * 8) == []
