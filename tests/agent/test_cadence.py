"""``--checkpoint-every`` and its kin, in a script without an ``@elastic`` function."""

import time
import types

import pytest

from outlast.protocol.values import Cadence

REPORTS = """
    import tempfile
    from outlast import train

    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            open(f"{folder}/weights", "w").close()
            train.report({"loss": 1}, train.Checkpoint(folder))
"""
FLAGS = ["--checkpoint-every", "5m", "--regroup-timeout", 9, "--snapshot-every", "1s"]


@pytest.mark.parametrize("flags", [FLAGS, []], ids=["given", "left out"])
@pytest.mark.parametrize("text", ["pass", REPORTS], ids=["plain", "reports"])
def test_each_flag_without_effect_is_named_once(lab, text, flags):
    run = lab.run("--nproc-per-node", 2, *flags, lab.script(text))
    assert sorted(line.split()[1] for line in run.said if "no effect" in line) == flags[::2]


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
