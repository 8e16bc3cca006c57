"""The tree, the plans, the balancer and the verdicts, with no process and no tensor."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.worker.invariant import balance, plans, tree, verdicts
from outlast.worker.invariant.verdicts import Result, Verdict

micro_batches = st.integers(1, 200)
costs = st.lists(st.sampled_from([1.0, 1.0, 1.1, 3.0, 50.0]), min_size=1, max_size=9).map(tuple)


def pair(left, right):
    return left, right


def whole_tree(start, stop):
    if stop - start == 1:
        return start
    middle = start + 2 ** ((stop - start - 1).bit_length() - 1)
    return whole_tree(start, middle), whole_tree(middle, stop)


@given(micro_batches, costs)
def test_any_division_adds_up_in_the_same_order(count, costs):
    plan, top = plans.divide(count, costs), tree.Fold(count, pair)
    for share, nodes in zip(plan.shares, plan.nodes, strict=True):
        fold, sums = tree.Fold(count, pair), []
        for index in share[:-1]:
            fold.push(range(index, index + 1), index)
        for terms in fold.terms_with(share[-1:], share[-1]) if share else ():
            sums.append(list(itertools.accumulate(terms, lambda right, left: (left, right)))[-1])
        assert len(nodes) <= max(2 * math.log2(len(share) or 1), 1)
        for node, value in zip(nodes, sums, strict=True):
            top.push(node, value)
    assert top.sums == [whole_tree(0, count)]


@given(st.integers(1, 14), st.lists(st.sampled_from([1.0, 1.3, 3.0]), min_size=1, max_size=4))
def test_no_division_ends_sooner(count, costs):
    def length(counts):
        return max(n * cost for n, cost in zip(counts, costs, strict=True))

    counts = list(map(len, plans.divide(count, tuple(costs)).shares))
    assert sum(counts) == count
    if count >= len(costs):
        every = itertools.product(range(1, count + 1), repeat=len(costs))
        assert min(counts) >= 1
        assert length(counts) == pytest.approx(min(length(c) for c in every if sum(c) == count))


def test_powers_of_two_send_one_node_each():
    assert [len(nodes) for nodes in plans.divide(64, (1.0,) * 8).nodes] == [1] * 8


@given(micro_batches, costs, st.integers(0, 10**6))
def test_an_audit_has_every_worker_checked_by_another(count, costs, step):
    plan = plans.Schedule(costs).plan(step, count, last=True)
    for rank in range(len(costs)):
        shared = [set(plan.computers_of(i)) for i in plan.audited if i in plan.needed_by(rank)]
        assert any(len(ranks) >= min(len(costs), 2) for ranks in shared)
    for index in plan.audited:
        again = plans.retrial(plan, [index])
        assert len(again.computers_of(index)) >= min(len(costs), 3)
        assert again.shares == plan.shares


@pytest.mark.parametrize(("count", "size"), [(1, 1), (8, 4), (16, 7), (64, 8), (1000, 2)])
def test_audits_take_less_than_a_hundredth(count, size):
    steps = [plans.Schedule((1.0,) * size).plan(step, count, last=False) for step in range(2000)]
    audits = sum(len(extras) for plan in steps for extras in plan.extras)
    assert 0 < audits < 0.008 * count * len(steps)


def shares_after(steps, count=16):
    balancer = balance.Balancer(4)
    for seconds in steps:
        balancer.add(seconds, count)
    return [len(share) for share in plans.divide(count, balancer.costs).shares]


def test_a_slow_worker_gets_fewer_until_it_recovers():
    slow, even = [0.1, 0.1, 0.3, 0.1], [0.1] * 4
    assert shares_after([slow] * 5) == [4] * 4
    assert shares_after([slow] * 6) == [5, 5, 1, 5]
    assert shares_after([slow] * 6 + [even] * 25) == [4] * 4


def test_noise_and_short_delays_move_nothing():
    rng = random.Random(0)
    assert shares_after([rng.uniform(0.08, 0.12) for _ in range(4)] for _ in range(999)) == [4] * 4
    assert shares_after(([[0.1, 1, 0.1, 0.1]] * 4 + [[0.1] * 4]) * 9) == [4] * 4
    assert shares_after([[1e-4, 4e-4, 1e-4, 1e-4]] * 99) == [4] * 4


@pytest.mark.parametrize(
    ("by_rank", "earlier", "verdict"),
    [
        (["bb", "aa", "a"], [0, 0, 0], Verdict({0: 2}, [0], [])),
        (["aa", "bc", "a"], [0, 0, 0], Verdict({1: 2}, [1], [])),
        (["ba", "aa", "a"], [0, 0, 0], Verdict({0: 1}, [], [])),
        (["ba", "aa", "a"], [1, 0, 0], Verdict({0: 1}, [0], [])),
        (["aa", "bb", "c"], [0, 0, 0], Verdict({}, [], [0, 1, 2])),
        (["aa", "bb"], [0, 0], Verdict({}, [], [0, 1])),
        (["aa", "bc"], [0, 0], Verdict({1: 2}, [1], [])),
        (["ab", "cd"], [0, 0], Verdict({}, [], [0, 1])),
        (["abaa"], [0], Verdict({0: 1}, [], [])),
        (["abcd"], [0], Verdict({}, [], [0])),
    ],
)
def test_who_has_erred(by_rank, earlier, verdict):
    """Each letter is a checksum that the rank got for one and the same micro-batch."""
    results = [Result(rank, 0, ord(each)) for rank, got in enumerate(by_rank) for each in got]
    assert verdicts.judge(results, earlier) == verdict
