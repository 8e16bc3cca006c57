"""Which checkpoints the catalog keeps. The traces show when it is asked."""

from outlast.core.checkpointing import retention
from outlast.core.checkpointing.catalog import Catalog
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.values import Score


def entry(step, finite=True, **metrics):
    return CatalogEntry(f"step-{step}", step, "attempt", "folder", metrics, finite)


def kept(entries, keep=None, score=None):
    gone = retention.surplus(Catalog(entries), keep, score)
    return [entry.step for entry in entries if entry not in gone]


def test_retention_keeps_the_newest_three_and_never_fewer_than_two():
    entries = [entry(step) for step in range(6)]
    assert kept(entries) == [3, 4, 5]
    assert kept(entries, keep=1) == [4, 5]


def test_retention_goes_by_the_order_of_commits_not_of_steps():
    assert kept([entry(step) for step in (30, 40, 10, 20)], keep=2) == [10, 20]


def test_retention_by_score_ranks_a_missing_score_low_and_nan_lower():
    entries = [
        entry(1, loss=0.5),
        entry(2),
        entry(3, loss="nan"),
        entry(4, loss=9),
        entry(5),
        entry(6),
    ]
    assert kept(entries, 1, Score("loss", "min")) == [1, 5, 6]
    assert kept(entries, 1, Score("loss", "max")) == [4, 5, 6]
    assert kept(entries, 5, Score("loss", "min")) == [1, 2, 4, 5, 6]
    nested = [entry(1, a={"b": 2}), entry(2, a={"b": 1}), entry(3), entry(4)]
    assert kept(nested, 1, Score("a/b", "max")) == [1, 3, 4]


def test_non_finite_checkpoints_evict_no_finite_one_and_are_not_resumed():
    entries = [entry(1), *(entry(step, finite=False) for step in range(2, 8))]
    assert kept(entries, keep=1) == [1, 7]
    assert Catalog(entries).latest().step == 1
    assert Catalog(entries).latest(nonfinite=True).step == 7
