"""What ``RunHistory`` makes of a log: who is to blame, for how long, and what went on when."""

import subprocess
import sys

import pytest

from outlast.errors import UsageError
from outlast.protocol import records as r
from support.logs import EPOCH, Log


def failures(history):
    return [incident for incident in history.incidents if incident.kind == "failure"]


def test_the_loss_of_a_spare_is_not_charged_with_a_later_recovery(tmp_path):
    log = Log(tmp_path).launch("a", "b").add(r.NodeJoined("spare", "c", 1)).train(3)
    log.add(r.NodeLeft("spare", "c", "silent", lost=True)).train(100).fail(1, "b")
    assert [failure.seconds for failure in failures(log.history())] == [None, pytest.approx(0.2)]


def test_a_worker_that_fails_before_it_has_a_rank_is_placed_by_its_host(tmp_path):
    log = Log(tmp_path).launch("a", "b").add(r.NodeJoined("new", "c", 1)).fail(1, "c").fail(7, "c")
    assert [failure.span.host for failure in failures(log.history())] == ["c", "c"]


def test_a_coordinator_that_vanishes_is_a_lost_node(tmp_path):
    log = Log(tmp_path).launch("a", "b").train(3)
    log.add(r.RunStarted("id", 2, "b", "run", takeover=True), r.NodeJoined("1", "b", 1), after=20)
    history = log.history()
    assert [(span.host, span.lost) for span in history.spans] == [("a", True), ("b", False)]
    assert [(failure.span.host, failure.step) for failure in failures(history)] == [("a", 3)]


def test_activities_tell_a_takeover_from_a_new_launch(tmp_path):
    log = Log(tmp_path).launch("a").train(3).launch("a", after=100).train(1)
    log.add(r.RunStarted("id", 2, "b", "run", takeover=True), after=20).end()
    assert [(time - EPOCH, activity) for time, activity in log.history().activities] == [
        *[(0, "startup"), (2, "training"), (5, None)],
        *[(105, "startup"), (107, "training"), (108, "recovery"), (128, None)],
    ]


def test_a_hang_counts_as_recovery_from_where_the_steps_stopped(tmp_path):
    log = Log(tmp_path).launch("a").train(5)
    log.add(r.Sampled("recovery", 5, 60, 0, "", {}), after=60).sample("training", after=3)
    history = log.history()
    spells = [(time - EPOCH, activity) for time, activity in history.activities]
    assert spells[2:] == [(8, "recovery"), (70, "training")]
    assert history.goodput.parts["recovery"] == 70 - 8


@pytest.mark.parametrize("rest", ['"event":"waiting","reason":""', '"event":"new","time":"noon"'])
def test_a_log_of_a_newer_format_is_refused_each_time(tmp_path, rest):
    history = Log(tmp_path).launch("a").history()
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write(f'{{"v":2,"time":1,{rest}}}\n')
    for _ in range(2):
        with pytest.raises(UsageError, match=r"events\.jsonl has format version 2.*Upgrade"):
            history.refresh()


def test_status_imports_no_event_loop(tmp_path):
    Log(tmp_path).launch("a").train(1).end()
    code = "from outlast.cli.main import main, sys; sys.exit(main() or 'asyncio' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "status", tmp_path], check=True)
