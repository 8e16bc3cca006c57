"""A Trainer's bad steps end as in a run without Outlast that never had them, or left them out."""

import importlib.util
import json
import os
import re
import shutil

import pytest

from support.bad_steps import brief, decisions, launches
from support.frameworks import QUIET, committed
from support.needs import need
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
    assert {note["kind"] for note in lab.notes("spoiled")} == planned - {"passed", "overflow"}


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
        {"plan": "nan:1:1 gradient:3:0 hook:5:1", "width": 2**15},
        {"plan": "poison:2:1", "dataloader_num_workers": 1},
        {"plan": "memory:4:1", "model": "plain", "fits": 2},
        {"plan": "backward:4:0", "model": "text", "ddp_find_unused_parameters": True},
        {"model": "plain", "broken": [7], "odd": [30], "guard": {"skip_samples": 2}},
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


@pytest.mark.long
def test_three_ranks_keep_their_bits_through_spikes_overflows_and_steps_passed_over(lab):
    lengthy = {"max_steps": 24, "guard": {"spike": 6}, "logging_steps": 4}
    trainings = (
        {"plan": "passed:1:* passed:4:* passed:5:*", "save_strategy": "epoch"},
        {"plan": "gradient:1:2 nan:2:0"},
        {"plan": "poison:1:1"},
        {"plan": "spike:19:2 burst:22:0"} | lengthy,
        {"plan": "overflow:2:1", "scaler": True},
        {"plan": "backward:4:2 memory:5:0", "model": "plain", "fits": 1},
        {"plan": "memory:1:*", "model": "packed", "fits": 2, "gathers": True},
        {"plan": "memory:3:*", "model": "text", "rows": 45, "average_tokens_across_devices": False},
    )
    compare(lab, 3, *trainings, flags=["--skip-steps", "1,4-5"])
    assert launches(lab) == 1
    for number in range(5):
        assert_same_bits(lab, number, logs=number in (1, 4))
    for number in range(5, 8):
        assert_close(lab, number)
    assert [each for each in brief(lab) if each[2] == "spike"] == [
        (37, "redo", "spike", 2),
        (37, "cleared", "spike", 2),
        (40, "redo", "spike", 0),
        (40, "skip", "spike", 0),
    ]
    assert not [each for each in brief(lab) if 42 < each[0] <= 48]  # The scaler's own skip.


@pytest.mark.long
def test_a_replay_repeats_each_decision_although_its_cause_has_gone(lab):
    options = {"max_steps": 125, "logging_steps": 10, "save_strategy": "steps", "save_steps": 20}
    options |= {"per_device_train_batch_size": 8, "model": "noisy"}
    plan = {"plan": "poison:22:0 memory:24:1 burst:45:1", "fits": 4, "broken": [11]}
    flags = ["--guard", "spike=6,skip-samples=1", "--keep", 10]
    launch(lab, 2, BAD, json.dumps(options | plan), flags=flags)
    first, made = results(lab, ""), decisions(lab)
    kept = {(d["action"], d["cause"], d.get("splits", 0)) for d in made if d["action"] != "redo"}
    assert kept == {
        ("omit", "unloadable", 0),
        ("skip", "nonfinite", 0),
        ("skip", "spike", 0),
        ("split", "memory", 1),
        ("split", "memory", 0),
    }
    assert launches(lab) == 1
    for step in committed(lab)[1:]:
        shutil.rmtree(lab.run_dir / f"checkpoints/checkpoint-{step}")
    launch(lab, 2, BAD, json.dumps(options), flags=[*flags, "--reopen"])
    assert steps(lab, "step_end") == [*range(1, 126), *range(21, 126)]
    assert (results(lab, ""), decisions(lab)) == (first, made)


@pytest.mark.long
def test_peers_that_wait_in_the_scripts_own_collective_are_restarted(lab):
    compare(lab, 2, {"plan": "memory:3:1", "model": "plain", "fits": 2, "gathers": True})
    assert_close(lab, 0)
    assert steps(lab, "step_end") == [1, 2, 3, 4, 5, 6]
    assert launches(lab) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"plan": "memory:3:1", "fits": 0, "model": "plain"}, r"with sample \d+; .* does not fit"),
        ({"broken": [7], "dataloader_num_workers": 1}, r"cannot load sample 7 .*a torn record"),
        ({"plan": "poison:3:0", "guard": {"nonfinite": "stop"}}, 'step 3 .* nonfinite="stop"'),
    ],
)
def test_what_no_guard_can_mend_ends_the_job_at_once_and_by_name(lab, options, words):
    launch(lab, 2, BAD, json.dumps(options), code=1)
    assert re.search(words, lab.events("run_ended")[0]["reason"])
    assert len(lab.events("workers_launched")) == 1
    if "plan" in options:
        assert len(os.listdir(lab.run_dir / "last-snapshot")) == 1


@pytest.mark.long
def test_weights_that_the_last_step_spoils_on_one_rank_are_made_again(lab):
    compare(lab, 2, {"plan": "weights:6:1"})
    assert_same_bits(lab, 0)
    assert brief(lab) == [(6, "redo", "weights", 1), (6, "cleared", "weights", 1)]


@pytest.mark.long
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1", "zero2", "zero3"])
def test_a_sharded_step_is_made_again_or_skipped_in_place_and_split_after_a_restart(lab, layout):
    need(not layout.startswith("zero") or importlib.util.find_spec("deepspeed"), "deepspeed")
    options = {"plan": "nan:2:1 poison:4:0 memory:7:1", "per_device_train_batch_size": 2}
    command = SHARDED, layout, json.dumps(options | {"dropout": 0, "logging_steps": 1})
    calm(lab, 2, *command, env=ON_CPU)
    launch(lab, 2, *command)
    assert brief(lab) == [
        (2, "redo", "nonfinite", 1),
        (2, "cleared", "nonfinite", 1),
        (4, "redo", "nonfinite", 0),
        (4, "skip", "nonfinite", 0),
        (7, "split", "memory", 1),
    ]
    assert (steps(lab, "step_end"), launches(lab)) == ([*range(1, 9)], 2)
    ours, theirs = (results(lab, tag)[0, 0][0][:-1] for tag in ("", "calm"))
    del theirs[3]
    assert ours[:5] == theirs[:5]
    for log, reference in zip(ours[5:], theirs[5:], strict=True):
        assert log == pytest.approx(reference, rel=1e-4)
