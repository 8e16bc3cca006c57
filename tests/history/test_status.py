"""What the status, the metrics and the timeline show of a given event log."""

import pytest

from outlast.agent.exporter import Exporter
from outlast.cli import status_view
from outlast.history import missing_checkpoints
from outlast.history.status import describe
from outlast.protocol import records as r
from outlast.protocol.values import Score
from outlast.storage.local import LocalStorage
from outlast.timeline import page_data
from support.logs import Log


def screen(history, state):
    return [line.plain for line in status_view.lines(describe(history, state))]


def test_the_metrics_and_the_timeline_know_of_failed_saves_and_missing_checkpoints(tmp_path):
    log = Log(tmp_path).launch("a").train(1).save().train(1).save().train(1).save().train(1)
    log.add(r.CheckpointRejected("step-00000002", "a bit has flipped"))
    log.add(r.CheckpointFailed(4, "no room"))
    newest = tmp_path / "checkpoints/step-00000003"
    newest.rename(tmp_path / "elsewhere")
    exporter = Exporter("127.0.0.1", 0, lambda: LocalStorage(str(tmp_path)))

    def gauges(*names):
        found = {s.name: s.value for family in exporter.collect() for s in family.samples}
        return [found[f"outlast_{name}"] for name in names]

    names = "checkpoint_step", "checkpoints_usable", "checkpoints_missing", "failing_saves"
    assert gauges(*names) == [1, 1, 1, 1]
    drawn = page_data.describe(log.history().check_storage(), "running")
    assert [each["fate"] for each in drawn["checkpoints"]] == ["kept", "damaged", "missing"]
    assert drawn["alarms"] == [
        "Saving fails: the last save failed at step 4: no room",
        "No longer in the run folder: 1 checkpoint",
    ]
    (tmp_path / "elsewhere").rename(newest)
    assert gauges(*names) == [3, 2, 0, 1]
    log.save()
    assert gauges(*names) == [4, 3, 0, 0]


@pytest.mark.parametrize("renames", [True, False])
def test_checkpoints_are_found_wherever_they_may_lie(tmp_path, renames):
    again = "" if renames else ".2"
    for folder in ("beside", "checkpoints/epoch.2", f"checkpoints/step-00000007{again}"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "outlast.json").touch()
    storage = LocalStorage(str(tmp_path))
    storage.is_local = renames
    names = ["../beside", "epoch.2", "step-00000007", "epoch", "../gone", "beside"]
    assert missing_checkpoints.find(storage, names) == {"epoch", "../gone", "beside"}


def test_a_warning_that_is_given_once_is_not_crowded_out(tmp_path):
    log = Log(tmp_path).launch("a").add(r.Warned("the rate differs"), r.Warned("so does\nmore"))
    history = log.add(*[r.StragglerFound(0, "a", 0.5)] * 500).end().history()
    lines = screen(history, "finished")
    section = lines[lines.index("502 warnings") + 2 :][:4]
    assert [line[19:] for line in section[:2]] == ["the rate differs", "so does"]
    assert section[2] == "    more"
    assert "straggler" in section[3]
    drawn = page_data.describe(history, "finished")
    assert drawn["alarms"] == ["WARNING: the rate differs", "WARNING: so does"]
    assert "WARNING: the rate differs" in [each["text"] for each in drawn["incidents"]]


def test_a_live_run_that_cannot_even_write_its_log_says_so(tmp_path, monkeypatch):
    history = Log(tmp_path).launch("a").train(3).history()
    for silent_s, told in ((1, False), (100, True)):
        monkeypatch.setattr("time.time", lambda now=history.time + silent_s: now)
        assert ("it has logged nothing" in screen(history, "running")[1]) == told


def test_the_best_checkpoint_by_the_score_is_marked_and_shown_however_old(tmp_path):
    log = Log(tmp_path).add(r.RunStarted("id", 1, "a", "run", False, Score("loss", "min")))
    for loss in ("nan", 0.5, 1, *range(2, 12)):
        log.train(1).save(loss=loss)
    history = log.add(r.CheckpointRejected("step-00000002", "a bit has flipped")).end().history()
    (best,) = (line for line in screen(history, "finished") if ", best" in line)
    assert " ".join(best.split()[3:]) == "step-00000003 step 3 1.0 MiB loss 1 committed, best"
