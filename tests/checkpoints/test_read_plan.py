"""Who reads which bytes of a checkpoint for whom."""

import itertools
from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from outlast.checkpoints import read_plan
from outlast.checkpoints.read_plan import ROUND_BYTES, Span, joined, rounds_for, share, sums_for
from outlast.protocol.values import FileSum

MIB = 2**20


def size(run):
    return run.segments[-1].end - run.segments[0].start


def segments_of(edges):
    return [Span(part, *ends) for part, e in enumerate(edges) for ends in itertools.pairwise(e)]


def shared_by_rank(wishes):
    """As the servers of the parts tell it."""
    by_part, shared = defaultdict(lambda: defaultdict(list)), [[] for _ in wishes]
    for rank, spans in enumerate(wishes):
        for part, of_part in itertools.groupby(spans, lambda span: span.part):
            by_part[part][tuple(of_part)].append(rank)
    for asked in by_part.values():
        for ranks, entries in zip(asked.values(), share(list(asked.items())), strict=True):
            for rank in ranks:
                shared[rank] += entries
    return shared


def plan(wishes, edges, round_bytes=ROUND_BYTES):
    """The runs of all ranks. Those of a run must have planned it alike, and in the same order."""
    shared = shared_by_rank(wishes)
    count = max(rounds_for(each, round_bytes) for each in shared)
    plans = [read_plan.plan(each, dict(enumerate(edges)), count) for each in shared]
    rounds = [
        [run for rank, runs in enumerate(by_rank) for run in runs if run.reader == rank]
        for by_rank in zip(*plans, strict=True)
    ]
    for runs, by_rank in zip(rounds, zip(*plans, strict=True), strict=True):
        runs.sort(key=lambda run: (read_plan._as_ranges(sorted(run.ranks)), run.segments))
        for rank, ours in enumerate(by_rank):
            assert ours == [run for run in runs if rank in run.ranks]
    return rounds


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
        (segment, sorted(run.ranks)) for run in itertools.chain(*rounds) for segment in run.segments
    ]
    wanting = [(s, [rank for rank, each in enumerate(wanted) if s in each]) for s in segments]
    assert sorted(planned) == [(segment, ranks) for segment, ranks in wanting if len(ranks) > 1]
    for runs, rank in itertools.product(rounds, range(len(wanted))):
        ours = [run for run in runs if rank in run.ranks]
        assert sum(map(size, ours)) <= (8 + 4 * len({run.ranks for run in ours})) * MIB


def test_64_ranks_share_3_gb_evenly_in_a_few_hundred_requests():
    """Each part has a header, 48 MiB that all ranks want, and a small tensor of its own rank's."""
    edges = [[0, *range(64, 48 * MIB + 65, 4 * MIB), 48 * MIB + 5000]] * 64
    shared = [Span(part, 64, 48 * MIB + 64) for part in range(64)]
    own = [Span(rank, 48 * MIB + 64, 48 * MIB + 5000) for rank in range(64)]
    rounds = plan([joined([*shared, span]) for span in own], edges)
    assert bytes_read(rounds) == dict.fromkeys(range(64), 48 * MIB)
    assert sum(map(len, rounds)) == 64 * 12
    assert len(rounds) == 6


def test_the_replicas_of_a_shard_are_named_in_a_few_bytes():
    shared = shared_by_rank([[Span(rank % 8, 0, MIB)] for rank in range(8192)])
    assert shared[11] == [(((3, 8188, 8),), [Span(3, 0, MIB)])]


def test_a_rank_gets_only_the_checksums_of_what_it_wants():
    file = FileSum(60, [(10, letter) for letter in "abcdef"])
    sums = sums_for([Span(0, 10, 30), Span(0, 40, 50)], file, range(0, 61, 10))
    assert sums == FileSum(60, [(10, ""), (10, "b"), (10, "c"), (10, ""), (10, "e"), (10, "")])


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
