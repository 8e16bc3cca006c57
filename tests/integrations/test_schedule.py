"""When a framework's callback saves, under ``--checkpoint-every``."""

import time
import types

import pytest

from outlast.integrations.schedule import SaveSchedule
from outlast.protocol.values import Cadence


@pytest.mark.parametrize("step_s", [0.01, 0.7, 25])
def test_a_save_by_the_clock_is_on_time_and_seldom_agreed(monkeypatch, step_s):
    step, agreed, saves = 0, [], []
    monkeypatch.setattr(time, "monotonic", lambda: step * step_s)
    run = types.SimpleNamespace(broadcast=lambda value: agreed.append(step) or value)
    run.channel = types.SimpleNamespace(take_save_request=lambda: False)
    schedule = SaveSchedule(run, Cadence(seconds=60), 0)
    while len(saves) < 2:
        step += 1
        if schedule.is_due(step):
            saves.append(step * step_s)
            schedule.note_save(step)
    assert all(59.999 < gap <= 60.001 + step_s for gap in (saves[0], saves[1] - saves[0]))
    assert len(agreed) < 2 * saves[1]
