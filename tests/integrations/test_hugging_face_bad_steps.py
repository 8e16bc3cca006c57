"""A Trainer's bad steps end as in a run without Outlast that never had them, or left them out."""

import json

import pytest

from support.frameworks import QUIET, committed
from support.runs import SCRIPTS
from support.trainer_runs import ON_CPU, calm, finish, results, steps

BAD, SHARDED = SCRIPTS / "frameworks/hf_bad_steps.py", SCRIPTS / "frameworks/hf_sharded.py"
pytestmark = pytest.mark.timeout(900)


def launch(lab, workers, *command, code=0, flags=()):
    flags = "--attach", "--nproc-per-node", workers, "--max-restarts", 0, *flags
    run = finish(lab.start(*flags, *command, env=QUIET | ON_CPU | {"OMP_NUM_THREADS": "1"}), code)
    assert lab.events("worker_failed") == []
    return run


def compare(lab, workers, *trainings, flags=()):
    command = BAD, *map(json.dumps, trainings)
    calm(lab, workers, *command)
    launch(lab, workers, *command, flags=flags)
    planned = {fault.split(":")[0] for each in trainings for fault in each.get("plan", "").split()}
    assert {note["kind"] for note in lab.notes("spoiled")} == planned - {"passed"}


def decisions(lab):
    return [event["decision"] for event in lab.events("step_decided")]


def brief(lab):
    return [(d["step"], d["action"], d["cause"], *d.get("ranks", ())) for d in decisions(lab)]


def launches(lab):
    return len({note["pid"] for note in lab.notes("batch", tag="", rank=0)})


def assert_same_bits(lab, number, *, logs=True):
    ours, theirs = (results(lab, tag)[0, 100 * number] for tag in ("", "calm"))
    assert ours[1] == theirs[1]
    if logs:
        assert ours[0] == theirs[0]


def assert_close(lab, number):
    ours, theirs = (lab.notes("weights", tag=tag, number=number)[-1] for tag in ("", "calm"))
    assert ours["values"] == pytest.approx(theirs["values"], abs=2e-7, rel=1e-5)
    ours, theirs = (results(lab, tag)[0, 100 * number][0][:-1] for tag in ("", "calm"))
    assert [log["loss"] for log in ours] == pytest.approx([log["loss"] for log in theirs], rel=1e-5)


def test_bad_steps_are_made_again_split_or_skipped_in_place(lab):
    compare(
        lab,
        2,
        {"plan": "nan:1:1 gradient:3:0 hook:5:1"},
        {"plan": "poison:2:1", "dataloader_num_workers": 1},
        {"plan": "memory:4:1", "model": "plain", "fits": 2},
        {"plan": "backward:4:0", "model": "text", "ddp_find_unused_parameters": True},
        {"model": "plain", "broken": [7, 30], "guard": {"skip_samples": 2}},
    )
    assert launches(lab) == 1
    assert_same_bits(lab, 0)
    assert_same_bits(lab, 1, logs=False)
    assert [log["step"] for log in results(lab, "")[0, 100][0][:-1]] == [1, 3, 4, 5, 6]
    assert_close(lab, 2)
    assert_close(lab, 3)
    assert_same_bits(lab, 4)
    redone = [(1, 1), (3, 0), (5, 1)]
    assert brief(lab)[:11] == [
        *(
            (step, action, "nonfinite", rank)
            for step, rank in redone
            for action in ("redo", "cleared")
        ),
        (8, "redo", "nonfinite", 1),
        (8, "skip", "nonfinite", 1),
        (16, "split", "memory", 1),
        (22, "split", "memory", 0),
        (22, "split", "memory", 0),
    ]
    assert len(set(decisions(lab)[7]["samples"])) == 16
    assert sorted(each["samples"] for each in decisions(lab)[11:]) == [[7], [30]]


@pytest.mark.long
def test_what_cannot_be_mended_in_place_restarts_the_workers_for_free(lab):
    compare(lab, 2, {"plan": "poison:2:0 scribble:3:1 ruin:5:*"}, flags=["--snapshot-every", 3])
    assert_same_bits(lab, 0, logs=False)
    assert brief(lab) == [
        (2, "redo", "nonfinite", 0),
        (2, "skip", "nonfinite", 0),
        (3, "redo", "nonfinite", 1),
        (3, "cleared", "nonfinite", 1),
        (5, "redo", "weights"),
        (5, "skip", "weights"),
    ]
    assert steps(lab, "step_end") == [1, 2, 3, 4, 5, 4, 5, 4, 5, 6]


def test_ten_bad_steps_in_a_row_end_the_job_with_a_finite_checkpoint(lab):
    plan = " ".join(f"poison:{step}:1" for step in range(3, 20))
    run = launch(lab, 2, BAD, json.dumps({"plan": plan, "max_steps": 20}), code=1)
    assert "10 bad steps in a row" in run.output
    assert "Traceback" not in run.output
    assert committed(lab) == [11]
    assert lab.events("checkpoint_committed", finite=False) == []
    assert launches(lab) == 1
