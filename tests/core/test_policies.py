"""The core's small decisions, one by one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.core.checkpointing.catalog import Catalog
from outlast.core.context import Context
from outlast.core.failures import root_cause
from outlast.core.failures.hangs import HangDetector
from outlast.core.failures.policy import Blocklist
from outlast.core.membership.nodes import Node, Worker, assign_ranks
from outlast.core.membership.store import RendezvousStore
from outlast.core.telemetry.metrics import Curve
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.messages import Heartbeat, Join, StoreCall
from outlast.protocol.values import ExitStatus, Failure, Score, Settings
from simulator.world import World


def entry(step, finite=True, **metrics):
    return CatalogEntry(f"step-{step}", step, "attempt", "folder", metrics, finite)


def kept(entries, keep=None, score=None):
    gone = Catalog(entries).surplus(keep, score)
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


@given(st.lists(st.integers(0, 12), min_size=1, max_size=10))
def test_ranks_are_a_permutation_in_which_all_who_can_keep_theirs(ranks):
    node = Node("node", Join("host", "address", 1, 1), "address")
    workers = [Worker(str(i), node, i, rank, 0) for i, rank in enumerate(ranks)]
    ranked = assign_ranks(workers)
    assert set(ranked) == set(workers)
    assert all(ranked[rank].rank == rank for rank in ranks if rank < len(ranks))


def test_a_node_that_keeps_failing_is_benched_for_a_growing_time():
    bench, waits = Blocklist(), []
    for now in range(0, 600, 100):
        bench.strike("node", now)
        waits.append(max(bench.until("node") - now, 0))
    assert waits == [0, 0, 10, 20, 40, 80]
    bench.strike("node", 10_000)
    assert bench.until("node") < 0


def test_a_job_goes_on_without_a_benched_node_and_takes_it_back():
    seed = next(s for s in range(99) if (w := World(s)).settings.min_nodes < w.settings.max_nodes)
    world, sizes = World(seed), []
    world.steps, world._strike = 120, lambda: None

    def kill_one():
        for worker in list(world.agents[1].workers.values())[:1]:
            worker.die()

    for at_s in (3, 5, 7):
        world.after(at_s, kill_one)
    for at_s in (12, 22):
        world.after(at_s, lambda: sizes.append(len(world.agents[1].workers)))
    world.run()
    assert sizes[0] == 0
    assert sizes[1] > 0


def test_the_store_wakes_a_waiter_once_all_its_keys_are_set():
    store = RendezvousStore()

    def call(worker, operation, keys, *values):
        replies = store.handle(worker, StoreCall(0, 0, operation, keys, list(values)))
        return [(name, reply.values) for name, reply in replies]

    assert call("w", "get", ["a", "b"]) == []
    assert call("x", "set", ["a"], b"1") == []
    assert call("x", "add", ["b"], b"5") == [("x", [b"5"]), ("w", [b"1", b"5"])]
    assert call("x", "compare_set", ["a"], b"0", b"2") == [("x", [b"1"])]
    assert call("x", "compare_set", ["a"], b"1", b"2") == [("x", [b"2"])]
    assert call("x", "delete", ["a"]) == call("x", "count", []) == [("x", [b"1"])]
    assert call("x", "check", ["a", "b"]) == [("x", [b"0"])]


def test_the_curve_averages_over_ranks_and_grows_with_time_not_steps():
    curve = Curve(0)
    curve.begin(2)
    records = []
    for step in range(1, 20_001):
        for rank in range(2):
            records.append(curve.add([(step, {"loss": rank * 2.0}, {})], step / 20))
    records = list(filter(None, records))
    assert records[0].step == 1
    assert records[0].metrics == {"loss": 1.0}
    assert len(records) < 500


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([3], "rank 3"), ([2, 0, 1], "ranks 0, 1, 2"), ([0, 2, 3, 4, 5], "ranks 0, 2-5")],
)
def test_ranks_are_named_briefly(ranks, text):
    assert root_cause.name_ranks(ranks) == text


def test_memory_is_blamed_only_with_evidence(monkeypatch, tmp_path):
    from outlast.agent import memory

    events = tmp_path / "memory.events"
    events.write_text("oom 4\noom_kill 3\n")
    monkeypatch.setattr(memory, "_cgroups", lambda: iter([str(tmp_path)]))
    watch = memory.OomWatch()
    assert not watch.claim()
    events.write_text("oom 5\noom_kill 4\n")
    assert [watch.claim(), watch.claim()] == [True, False]
    killed = Failure(0, "host", ExitStatus(signal="SIGKILL", out_of_memory=True))
    assert "out of memory" in root_cause.headline(killed)


@pytest.mark.parametrize(
    ("last_pulses", "culprits"), [((0, 8, 10), [0]), ((0, 1, 10), [0, 1]), ((10, 8, 10), [1])]
)
def test_a_short_pause_is_not_blamed_beside_a_long_silence(last_pulses, culprits):
    context = Context(Settings(), "run", 1, "node", now=0)
    node = Node("node", Join("host", "address", 3, 1), "address")
    watch, workers = HangDetector(context), [Worker(str(r), node, r, r, 0) for r in range(3)]
    for context.now in range(11):
        for worker in workers:
            if context.now <= last_pulses[worker.rank]:
                watch.on_pulse(worker, Heartbeat(waiting=True))
    watch.check(workers, 10, kill=True)
    assert [worker.rank for worker in workers if worker.hang] == culprits
