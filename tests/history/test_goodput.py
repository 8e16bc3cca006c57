"""How a run's wall time is split."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.history.goodput import Goodput
from outlast.protocol.records import Activity, Sampled


def sampled(activity, step, stalled_s=0, saving_s=0):
    return Sampled(activity, step, stalled_s, saving_s, "", {}, stepped=True)


def test_goodput_of_a_known_history():
    goodput = Goodput()
    goodput.begin(0, takeover=False)
    for time, sample in [
        (0, sampled("waiting_for_nodes", None)),
        (5, sampled("startup", None)),
        (16, sampled("training", 1)),  # 10 s to start, and a step of 1 s.
        (118, sampled("training", 101, saving_s=2)),
        (158, sampled("recovery", 121, stalled_s=20)),  # A hang, 20 s long.
        (162, sampled("training", 102)),  # From the checkpoint of step 101, after 3 s.
        (260, sampled("checkpoint", 200)),
        (264, sampled("shutdown", 200)),
    ]:
        goodput.sample(time, sample)
    goodput.end(270)
    assert goodput.parts == pytest.approx(
        {
            "useful": 200,
            "redone": 20 + 1,
            "startup": 10,
            "recovery": 19 + 3,
            "checkpoint": 2 + 4,
            "waiting_for_nodes": 5,
            "shutdown": 6,
        }
    )
    assert (goodput.steps_redone, goodput.pace_s) == (20, 1)


ACTIVITIES = st.sampled_from(get_args(Activity))
SECONDS = st.floats(0, 100)
SAMPLES = st.builds(sampled, ACTIVITIES, st.none() | st.integers(0, 50), SECONDS, SECONDS)


@given(st.lists(st.tuples(SECONDS, SAMPLES | st.none())))
def test_the_parts_add_up_whatever_the_samples(samples):
    goodput, now = Goodput(), 0
    goodput.begin(now, takeover=False)
    for seconds, sample in samples:
        now += seconds
        goodput.sample(now, sample) if sample else goodput.begin(now, takeover=True)
    assert goodput.wall_s == pytest.approx(now)
    assert min(goodput.parts.values()) >= 0
