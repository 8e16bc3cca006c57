"""A sharded Trainer goes on from its snapshots, with the bits of a run under torchrun."""

import importlib.util
import json

import pytest

from support.needs import need
from support.runs import SCRIPTS
from support.trainer_runs import ON_CPU, assert_same_result, calm, disturb, steps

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
