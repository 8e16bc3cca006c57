"""A sharded Trainer goes on from its snapshots, with the bits of a run under torchrun."""

import importlib.util
import json

import pytest

from support.frameworks import QUIET, committed
from support.needs import need
from support.runs import SCRIPTS
from support.trainer_runs import (
    ON_CPU,
    assert_same_result,
    calm,
    disturb,
    finish,
    lose_a_node,
    results,
    steps,
)

SHARDED = SCRIPTS / "frameworks/hf_sharded.py"
EVALUATING = json.dumps({"eval_strategy": "steps", "eval_steps": 3})


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "layout",
    ["fsdp2", *(pytest.param(n, marks=pytest.mark.long) for n in ("fsdp1", "zero2", "zero3"))],
)
def test_a_kill_costs_the_steps_since_a_snapshot_and_an_exception_one(lab, layout):
    need(not layout.startswith("zero") or importlib.util.find_spec("deepspeed"), "deepspeed")
    calm(lab, 2, SHARDED, layout, EVALUATING, env=ON_CPU)
    flags = "--attach", "--snapshot-every", 3
    disturb(
        lab, 2, "kill:batch:5 raise:batch:6", SHARDED, layout, EVALUATING, flags=flags, env=ON_CPU
    )
    assert_same_result(lab)
    assert steps(lab, "step_end") == [1, 2, 3, 4, 4, 5, 6, 7, 8]
    assert [event["source"] for event in lab.events("recovered")] == ["memory"] * 2
    assert lab.events("warned") == []


@pytest.mark.long
@pytest.mark.timeout(900)
def test_with_hybrid_sharding_a_kill_costs_a_step(lab):
    calm(lab, 4, SHARDED, "hybrid", env=ON_CPU)
    flags = "--attach", "--snapshot-every", 3
    disturb(
        lab, 4, "kill:batch:3 kill:batch:5 all:batch:8", SHARDED, "hybrid", flags=flags, env=ON_CPU
    )
    assert_same_result(lab)
    assert steps(lab, "step_end") == [1, 2, 3, 4, 5, 6, 7, 7, 8]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_stored_snapshot_is_sharded_anew_for_fewer_workers(lab):
    options = {"logging_steps": 1, "gradient_accumulation_steps": 1, "dropout": 0}
    script = SHARDED, "fsdp2", json.dumps(options)
    calm(lab, 4, *script, env=ON_CPU)
    flags = "--attach", "--max-restarts", 0, "--snapshot-every", 2
    env = QUIET | ON_CPU | {"MOMENTS": "kill:batch:4"}
    for workers, code in ((4, 1), (2, 0)):
        finish(lab.start("--nproc-per-node", workers, *flags, *script, env=env), code)
    assert steps(lab, "step_end") == [1, 2, 3, 3, 4, 5, 6, 7, 8]
    ours, theirs = (
        [log["loss"] for log in results(lab, tag)[0, 0][0][:-1]] for tag in ("", "calm")
    )
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", ["fsdp2", "zero3"])
def test_a_lost_node_costs_the_steps_since_a_snapshot(cluster, lab, layout):
    need(layout == "fsdp2" or importlib.util.find_spec("deepspeed"), "deepspeed")
    calm(lab, 2, SHARDED, layout, env=ON_CPU)

    def is_copied():
        return any(
            (each["steps_at_risk"] or [5, 5])[1] <= 2 for each in lab.events("sampled", step=4)
        )

    command = "--attach", "--snapshot-every", 3, SHARDED, layout
    lose_a_node(cluster, lab, "hang:batch:5", *command, env=ON_CPU, ready=is_copied)
    assert_same_result(lab)
    assert steps(lab, "step_end") == [1, 2, 3, 4, 4, 5, 6, 7, 8]
    assert committed(lab) == [8]
