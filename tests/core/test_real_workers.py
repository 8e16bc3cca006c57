"""The elastic loop with real workers, which sum the numbers 11 to 30 to 410.

The traces hold the core's decisions. These tests show what becomes of them inside a script.
"""

import collections

from support.environments.cluster import numbers

STRICT = ("--max-restarts", 0)


def run_on_one_node(lab, workers, code=0, **options):
    command = "--nproc-per-node", workers, *STRICT, *numbers(faulty="a", **options)
    return lab.run(*command, env={"NODE": "a", "OMP_NUM_THREADS": "1"}, code=code)


def test_an_error_makes_all_redo_one_step_and_a_regroup_none(lab):
    run_on_one_node(lab, 4, fault="once", regroup=True, last=32)
    results = lab.notes("result")
    assert len(lab.notes("fault")) == 1
    assert [result["total"] for result in results] == [473] * 4
    assert all(result["generation"] >= 6 for result in results)
    for result in results:  # The last step has numbers for only two ranks.
        share = list(range(11 + result["rank"], 33, 4))
        assert result["seen"] == share[:3] + share[2:]


def test_without_rollback_nothing_is_redone(lab):
    run_on_one_node(lab, 2, fault="after", rollback=False)
    results = lab.notes("result")
    assert len(lab.notes("fault")) == 1
    assert [result["total"] for result in results] == [410] * 2
    assert sorted(number for result in results for number in result["seen"]) == list(range(11, 31))


def test_an_error_in_loading_the_first_state_names_the_field_and_is_not_retried(lab):
    run = run_on_one_node(lab, 2, code=2, fault="transfer")
    assert len(lab.notes("fault")) == 1
    assert "'spy' cannot be loaded: RuntimeError: a planted" in run.said[-1]


def test_two_nodes_join_and_fail_for_good_and_the_first_finishes(cluster, lab):
    def start(name, **options):
        cluster.start(name, "1:3", *STRICT, *numbers(**options), last_call_s=0.1)

    start("a", pause_at=0)
    lab.wait_for_notes("paused")
    start("b", fault="always", faulty="b")
    start("c", fault="fatal", faulty="c")
    lab.wait_for_events("workers_ready", waiting=2)
    lab.allow("go")
    cluster.exit("a")
    cluster.exit("bc", code=1)
    assert list(cluster.results()) == ["a"]
    assert [lab.notes("entered", node=name)[0]["step"] for name in "bc"] == [1, 1]
    assert collections.Counter(note["node"] for note in lab.notes("fault")) == {"b": 6, "c": 1}
    last_words = {name: cluster.nodes[name].output.rpartition("outlast: ")[2] for name in "bc"}
    assert "Exceeded max number of recoverable failures: 5" in last_words["b"]
    assert "ValueError: not retryable" in last_words["c"]

    (late,) = cluster.start("d", "1:3", *STRICT, *numbers(pause_at=0), last_call_s=0.1)
    assert "has finished" in late.exits().output
    assert not lab.notes("started", node="d")


def test_a_script_can_catch_the_join_timeout(cluster, lab):
    # The worker starts only at the timeout, and has this grace to import torch and hear of it.
    flags = "--join-timeout", 0.5, "--failure-grace", "1h"
    (run,) = cluster.start("a", "2:3", *flags, *numbers())
    run.exits(1)
    (caught,) = lab.notes("join timeout")
    for text in (run.said[-1], caught["text"]):
        assert "JoinTimeout" in text
        assert "1 of 2 nodes came" in text


def test_given_rates_travel(lab):
    script = lab.script("""
        import time, kit, outlast, torch, torch.distributed as dist

        @outlast.elastic
        def train(state):
            while True:
                state.commit(rate=[100, 95, 42, None][state.rank])
                below = {1: 0.96, 2: 0.43}.get(state.rank)  # Once it has heard of rank 0's.
                arrived = torch.tensor(int(below is None or state.relative_rate < below))
                dist.all_reduce(arrived)
                if arrived == 4 and (state.step > 50):
                    break
                time.sleep(0.02)
            kit.note("rate", rate=state.relative_rate, straggler=state.is_straggler)

        train(outlast.State())
    """)
    lab.run("--nproc-per-node", 4, *STRICT, script)
    rates = {note["rank"]: (note["rate"], note["straggler"]) for note in lab.notes("rate")}
    assert rates == {0: (1, False), 1: (0.95, False), 2: (0.42, True), 3: (None, False)}
