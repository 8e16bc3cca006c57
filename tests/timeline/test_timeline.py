"""``outlast timeline``: the command, and the data that it gives the page."""

import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.cli.main import main
from outlast.protocol import records as r
from outlast.timeline import curves, page_data
from outlast.timeline.lanes import lanes_of
from support.logs import Log


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "run")


def drawn(log):
    return page_data.describe(log.history(), "finished")


def test_the_page_replaces_an_older_one_and_leaves_nothing_else(log, tmp_path, capfd):
    log.launch("a").train(3).end()
    (page := tmp_path / "run.html").write_text("old")
    with page.open() as reader:
        assert main(["timeline", str(log.folder), "-o", str(page)]) == 0
        assert reader.read() == "old"
    data = json.loads(re.search(r'application/json">(.*?)</script>', page.read_text())[1])
    assert (data["name"], data["state"], data["step"]) == ("run", "finished", 3)
    assert f"wrote {page}" in capfd.readouterr().out
    assert {path.name for path in tmp_path.rglob("*")} == {"run", "events.jsonl", "run.html"}


@pytest.mark.parametrize(
    ("run", "output", "code", "said"),
    [
        ("run", "run/events.jsonl", 2, "must end in .html"),
        ("run", "run/logs/deep/a.html", 2, "belongs to a run"),
        ("run", "link/a.html", 2, "belongs to a run"),
        ("run", "saved/plots/a.html", 2, "inside a checkpoint"),
        ("run", "s3://bucket/a.html", 2, "must be a local file"),
        ("run", "absent/a.html", 1, "cannot write absent/a.html: No such file"),
        ("run", "folder.html", 1, "cannot write folder.html: Is a directory"),
        ("absent", "a.html", 2, "is not a run folder"),
        ("run/events.jsonl", "a.html", 2, "is not a run folder"),
    ],
)
def test_a_refusal_names_its_cause(log, tmp_path, monkeypatch, capfd, run, output, code, said):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    log.launch("a").end()
    monkeypatch.chdir(tmp_path)
    for folder in ("run/logs/deep", "saved/plots", "folder.html"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "saved/outlast.json").touch()
    (tmp_path / "link").symlink_to("run/logs")
    before = files()
    assert main(["timeline", run, "-o", output]) == code
    assert said in capfd.readouterr().err
    assert files() == before


def test_a_link_to_the_event_log_is_replaced_and_not_written_through(log):
    events = log.launch("a").end().folder / "events.jsonl"
    before, page = events.read_bytes(), log.folder / "run.html"
    page.symlink_to(events)
    assert main(["timeline", str(log.folder), "-o", str(page)]) == 0
    assert (events.read_bytes(), page.is_symlink()) == (before, False)


def test_a_host_keeps_its_lane_and_nodes_that_share_one_get_their_own(log):
    log.launch("n10", "n2", "twin", "twin").train(100)
    log.add(r.NodeLeft("0", "n10", "drained", lost=False)).add(r.NodeJoined("back", "n10", 1))
    log.add(r.NodeJoined("early", "n2", 1)).add(r.NodeLeft("1", "n2", "silent", True), after=10)
    log.add(r.NodeLeft("3", "twin", "silent", lost=True)).add(r.NodeJoined("again", "twin", 1))
    nodes = [[span.node for span in lane.spans] for lane in lanes_of(log.history().spans)]
    assert nodes == [["1", "early"], ["0", "back"], ["2"], ["3", "again"]]
    data = drawn(log)
    assert [lane["name"] for lane in data["lanes"]] == ["n2", "n10", "twin #1", "twin #2"]
    assert [each["lane"] for each in data["incidents"] if each["kind"] == "failure"] == [0, 3]


def test_a_curve_breaks_where_the_run_went_back_or_stopped(log):
    log.launch("a").train(5).fail(0, "a", back_to=2).train(4).end(75)
    data = drawn(log.launch("a", after=1000).train(1))
    for series in (*data["metrics"], data["step_times"]):
        assert series["steps"] == [1, 2, 3, 4, 5, 3, 4, 5, 6, 7]
        assert (series["breaks"], series["undone"]) == ([5, 9], [2, 3, 4])


def test_every_number_is_a_metric_and_the_loss_comes_first(log):
    given = {"lr": 0.1, "eval": {"top1": 3}, "note": "text", "loss": "nan"}
    log.launch("a").train(1, lambda _: given).save(lr=0.1)
    log.add(r.CheckpointValidated("step-00000001", "validated", 1, {"bleu": 30.5}, ""))
    found = [(series["name"], *series["values"]) for series in drawn(log)["metrics"]]
    assert found == [("loss", "nan"), ("lr", 0.1), ("eval/top1", 3), ("bleu", 30.5)]


@given(st.lists(st.floats(), min_size=1, max_size=400), st.integers(7, 100))
def test_downsampling_keeps_the_ends_the_extremes_and_what_is_not_finite(values, limit):
    def features(some):
        finite = [value for value in some if math.isfinite(value)] or [0]
        return min(finite), max(finite), {str(v) for v in some if not math.isfinite(v)}

    places = curves.downsample(values, limit)
    assert len(places) <= limit
    assert (places[0], places[-1]) == (0, len(values) - 1)
    assert features([values[place] for place in places]) == features(values)


def test_a_long_curve_is_thinned_and_keeps_its_one_spike(log):
    history = log.launch("a").history()
    ordinary, spike = {"loss": 2.0}, {"loss": 9.0}
    history.curve = [
        (history.time + step, r.Progressed(step, spike if step == 65_432 else ordinary))
        for step in range(100_000)
    ]
    ((series,), _) = curves.metrics(history)
    assert len(series["values"]) <= curves.MAIN_POINTS
    assert series["steps"][series["values"].index(9)] == 65_432


def test_past_the_limits_failures_stay_and_the_page_says_what_is_missing(log):
    log.launch("a").train(5, lambda step: {f"m{step}-{n}": n for n in range(60)})
    for number in range(500):
        log.fail(0, "a", f"{number}\n{'x' * 10_000}\nthe cause")
    log.add(*[r.Resumed("step-1", 1)] * 20_000)
    log.add(*(r.CheckpointCommitted(f"c{n}", n, 1, 1, n != 6, {}) for n in range(6000)))
    with (log.folder / "events.jsonl").open("a") as file:
        file.write('{"time": 1, "event": "from_the_future"}\n{"time": 2, "eve')
    data = drawn(log)
    failures = [each for each in data["incidents"] if each["kind"] == "failure"]
    assert len(failures) == 500
    assert data["details"][failures[-1]["detail"]].endswith("the cause")
    assert failures[0]["detail"] is None
    assert [each["name"] for each in data["checkpoints"] if each["trouble"]] == ["c6"]
    assert data["left_out"] == [
        "100 metrics",
        "1 unreadable or unknown event",
        "6,001 of 21,001 incidents",
        f"the details of {sum(each['detail'] is None for each in failures)} older incidents",
        "1,000 of 6,000 checkpoints",
    ]
    assert len(json.dumps(data)) < 5_000_000
