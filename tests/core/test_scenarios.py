"""The elastic loop across nodes: one worker each sums the numbers 11 to 30 to 410."""

import signal

import psutil
import pytest

from support.cluster import numbers
from support.runs import wait_until

STRICT = ("--max-restarts", 0)


def run_four(cluster, *flags, **options):
    cluster.start("abcd", "2:4", *STRICT, *flags, *numbers(**options))


def counts(cluster, total=410):
    return {node: len(result["seen"]) for node, result in cluster.results(total).items()}


def test_no_fault(cluster):
    run_four(cluster)
    cluster.exit("abcd")
    seen = {result["rank"]: result["seen"] for result in cluster.results().values()}
    assert seen == {rank: list(range(11 + rank, 31, 4)) for rank in range(4)}


def test_only_two_of_four_nodes_ever_start(cluster):
    cluster.start("ab", "2:4", *STRICT, *numbers(), last_call_s=1)
    cluster.exit("ab")
    seen = {result["rank"]: result["seen"] for result in cluster.results().values()}
    assert seen == {rank: list(range(11 + rank, 31, 2)) for rank in range(2)}


def test_an_error_once_makes_all_redo_the_step(cluster, lab):
    run_four(cluster, fault="once", faulty="bd")
    cluster.exit("abcd")
    assert len(lab.notes("fault")) == 2
    assert counts(cluster) == dict.fromkeys("abcd", 6)


@pytest.mark.parametrize(
    ("fault", "faulty", "flags", "said"),
    [
        ("always", "cd", [], "Exceeded max number of recoverable failures: 5"),
        ("fatal", "ab", [], "ValueError: not retryable"),
        ("kill", "ac", [], "killed by SIGKILL at step 2"),
        ("loop", "bd", ["--hang-timeout", 5], "hung at step 2"),
    ],
)
def test_two_workers_fail_and_the_others_finish(cluster, lab, fault, faulty, flags, said):
    run_four(cluster, *flags, fault=fault, faulty=faulty)
    others = sorted(set("abcd") - set(faulty))
    cluster.exit(others)
    cluster.exit(faulty, code=1)
    assert sorted(cluster.results()) == others
    for name in faulty:
        assert said in cluster.nodes[name].output.rpartition("outlast: ")[2]
        assert len(lab.notes("fault", node=name)) == (6 if fault == "always" else 1)


def test_an_error_in_loading_the_first_state_names_the_field_and_is_not_retried(cluster, lab):
    run_four(cluster, fault="transfer")
    cluster.exit("abcd", code=2)
    assert len(lab.notes("fault")) == 1
    assert "'spy' cannot be loaded: RuntimeError: a planted" in cluster.nodes["a"].said[-1]


def test_regrouping_at_every_step(cluster):
    run_four(cluster, regroup=True)
    cluster.exit("abcd")
    assert counts(cluster) == dict.fromkeys("abcd", 5)
    assert all(result["generation"] >= 4 for result in cluster.results().values())


def test_without_rollback_nothing_is_redone(cluster, lab):
    run_four(cluster, fault="after", faulty="bc", rollback=False)
    cluster.exit("abcd")
    assert len(lab.notes("fault")) == 2
    assert counts(cluster) == dict.fromkeys("abcd", 5)


@pytest.mark.parametrize("without_data", [False, True])
def test_two_nodes_join_after_step_3(cluster, lab, without_data):
    command = [*STRICT, *numbers(pause_at=2, without_data=without_data)]
    cluster.start("ab", "2:4", *command, last_call_s=4)
    lab.wait_for_notes("paused", 2)
    cluster.start("cd", "2:4", *command, last_call_s=4)
    lab.wait_for_events("workers_ready", waiting=2)
    lab.allow("go")
    cluster.exit("abcd")
    results = cluster.results()
    assert sorted(n for result in results.values() for n in result["seen"]) == list(range(11, 31))
    assert [lab.notes("entered", node=name)[0]["step"] for name in "cd"] == [3, 3]
    assert all(results[name]["seen"] for name in "cd")


def test_a_checkpoint_at_every_step_and_all_four_are_killed(cluster, lab):
    run_four(cluster, checkpoint=True, fault="kill", faulty="abcd", together=True)
    lab.wait_for_notes("fault", 4)
    lab.allow("together")
    cluster.exit("abcd", code=1)
    assert lab.checkpoints() == ["step-00000001", "step-00000002"]
    run_four(cluster, checkpoint=True)
    cluster.exit("abcd")
    assert counts(cluster) == dict.fromkeys("abcd", 3)


def test_given_rates_travel(cluster, lab):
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
    cluster.start("abcd", 4, "--rdzv-backend", "c10d", *STRICT, script)
    cluster.exit("abcd")
    rates = {note["rank"]: (note["rate"], note["straggler"]) for note in lab.notes("rate")}
    assert rates == {0: (1, False), 1: (0.95, False), 2: (0.42, True), 3: (None, False)}


def has_dialled(run):
    return any(each.raddr for each in psutil.Process(run.pid).net_connections("tcp"))


def test_three_nodes_of_a_minimum_of_four_time_out(cluster, lab):
    # The workers start only at the timeout, and have this grace to import torch and hear of it.
    flags = ["--join-timeout", 10, "--failure-grace", "1h", "--node-timeout", "1h"]
    runs = cluster.start("a", "4:5", *STRICT, *flags, *numbers())
    runs[0].signal(signal.SIGSTOP)  # Its clock stands while the others start, however slowly.
    runs += cluster.start("bc", "4:5", *STRICT, *flags, *numbers())
    for run in runs[1:]:
        wait_until(lambda run=run: has_dialled(run), "a node's call")
    runs[0].signal(signal.SIGCONT)
    cluster.exit("abc", code=1)
    assert len(lab.notes("join timeout")) == 3
    for text in [run.said[-1] for run in runs] + [n["text"] for n in lab.notes("join timeout")]:
        assert "JoinTimeout" in text
        assert "3 of 4 nodes came" in text
        assert text.count("127.0.0.1") == 3
        assert "1 missing" in text


def test_an_uneven_last_step_and_a_node_that_starts_after_the_end(cluster, lab):
    run_four(cluster, last=32)
    cluster.exit("abcd")
    assert sorted(counts(cluster, 473).values()) == [5, 5, 6, 6]
    (late,) = cluster.start("e", "2:4", *STRICT, *numbers(last=32))
    assert "has finished" in late.exits().output
    assert not lab.notes("started", node="e")
