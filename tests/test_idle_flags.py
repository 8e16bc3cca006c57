"""A flag that can have no effect on a script is named, and ``--checkpoint-every`` as a time."""

import time
import types

import pytest

from outlast.core.values import Cadence

REPORTS = """
    import tempfile
    from outlast import train

    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            open(f"{folder}/weights", "w").close()
            train.report({"loss": 1}, train.Checkpoint(folder))
"""
FLAGS = ["--checkpoint-every", 7, "--snapshot-every", "1s", "--keep", 2, "--validate", "os:stat"]


@pytest.mark.parametrize(
    ("text", "flags", "idle"),
    [
        ("pass", [], []),
        ("pass", FLAGS, ["--checkpoint-every", "--keep", "--snapshot-every", "--validate"]),
        (REPORTS, FLAGS, ["--checkpoint-every", "--snapshot-every", "--validate"]),
        (REPORTS, ["--keep", 2, "--score", "loss:min"], []),
    ],
    ids=["plain", "plain with flags", "reports with flags", "reports"],
)
def test_each_is_named_once(lab, text, flags, idle):
    run = lab.run("--nproc-per-node", 2, *flags, lab.script(text))
    assert sorted(line.split()[1] for line in run.said if "has no effect" in line) == idle


@pytest.mark.parametrize("step_s", [0.01, 0.7, 25])
def test_a_save_by_the_clock_is_on_time_and_seldom_agreed(monkeypatch, step_s):
    from outlast.integrations.schedule import Schedule

    step, agreed, saves = 0, [], []
    monkeypatch.setattr(time, "monotonic", lambda: step * step_s)
    run = types.SimpleNamespace(agree=lambda value: agreed.append(step) or value)
    schedule = Schedule(run, Cadence(seconds=60), 0)
    while len(saves) < 2:
        step += 1
        if schedule.is_due(step):
            saves.append(step * step_s)
            schedule.note_save(step)
    assert all(59.999 < gap <= 60.001 + step_s for gap in (saves[0], saves[1] - saves[0]))
    assert len(agreed) < 2 * saves[1]
