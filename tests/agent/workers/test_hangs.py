"""With no ``--hang-timeout``, a real hang is killed soon, and real slow work is not."""

import json
import re
import signal

import pytest

from support.frameworks import QUIET
from support.runs import OUTLAST, SCRIPTS, wait_until

FLOOR_S = 3
KINDS = "elastic", "trainer", "lightning"
HANGS = ["deadlock", "spin", "stop", "sleep_with_the_gil", "poll", "deadlock:inside"]
SLOW_WORK = [
    *("compute", "compute_in_a_child", "write_in_a_thread", "wait_for_a_server", "recompile"),
    *("save_weights", "rest:barrier", "rest:after"),
]
DEAD_DATA = ["dead_dataset", "dead_loader"]
SLOW_DATA = ["cold_storage", "throttled_storage", "evaluate_on_slow_data"]


def start(lab, kind, names, floor_s=FLOOR_S, slow_s=2 * FLOOR_S):
    flags = ["--nproc-per-node", 2] + ["--attach"] * (kind != "elastic")
    env = QUIET | {"OUTLAST_HANG_FLOOR": floor_s and str(floor_s)}
    return lab.start(*flags, SCRIPTS / "standstills.py", kind, slow_s, *names, env=env)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("elastic", ["rest:barrier", "compute", "cold_storage", "dead_loader", "spin"]),
        *(long(kind, SLOW_WORK + HANGS) for kind in KINDS),
        *(long(kind, SLOW_DATA + DEAD_DATA) for kind in KINDS),
    ],
)
def test_slow_work_is_left_alone_and_a_hang_after_it_is_still_killed(lab, kind, names):
    run = start(lab, kind, names).exits()
    assert [note["name"] for note in lab.notes("began")] == names
    hangs = [name for name in names if name in HANGS + DEAD_DATA]
    assert [note["name"] for note in lab.notes("ended")] == [n for n in names if n not in hangs]
    killed = lab.events("hung", killed=True)
    assert [event["rank"] for event in killed] == [int(":" not in name) for name in hangs], (
        run.output
    )
    for event, name in zip(killed, hangs, strict=True):
        assert f"in {name.partition(':')[0]}" in event["stack"]
    assert {event["short_s"] for event in lab.events("hang_limits_set")} <= {None, FLOOR_S}


def test_status_says_the_limits_and_a_new_job_knows_what_was_learned(lab):
    text = """
        import time, outlast, torch

        @outlast.elastic
        def train(state):
            while True:
                if state.step == 100 and torch.distributed.get_rank() == 1:
                    time.sleep(4)  # Nothing tells it from a hang, and it comes back after a kill.
                torch.distributed.all_reduce(torch.zeros(1))
                time.sleep(0.01)
                state.commit()

        train(outlast.State())
        """
    arguments = "--nproc-per-node", 2, lab.script(text)

    def limit_s():
        return lab.events("hang_limits_set")[-1]["short_s"] or 0

    run = lab.start(*arguments, env={"OUTLAST_HANG_FLOOR": "2"})
    lab.wait_for_events("recovered")
    wait_until(lambda: limit_s() > 2, lab.consoles)
    learned_s = limit_s()
    assert len(lab.events("hung")) == 1
    run.signal(signal.SIGTERM)
    run.exits(75)
    before = len(lab.events("hang_limits_set"))
    run = lab.start(*arguments, env={"OUTLAST_HANG_FLOOR": "2"})
    wait_until(lambda: len(lab.events("hang_limits_set")) > before and limit_s(), lab.consoles)
    status = json.loads(lab.spawn(*OUTLAST, "status", "--json", lab.run_dir).exits().output)
    assert status["hang_limits"] == {"short_s": learned_s, "long_s": 600, "learned": True}
    shown = lab.spawn(*OUTLAST, "status", lab.run_dir).exits().output
    assert "a hang is killed after 10 m 00 s, or " in shown
    run.signal(signal.SIGTERM)
    run.exits(75)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["elastic", "trainer"])
def test_by_default_a_hang_is_killed_after_35_s(lab, kind):
    start(lab, kind, ["deadlock"], floor_s=None).exits()
    (hung,) = lab.events("hung")
    assert re.match(r"no progress for 3\d s; rank 0 waits for it", hung["reason"])
    assert lab.events("recovered")
