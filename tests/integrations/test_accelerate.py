"""``--attach`` for hand-written loops on an Accelerator."""

import ast
import random
import sys
import textwrap
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outlast.integrations.accelerate import loops
from outlast.integrations.accelerate.variables import Scope, Variables
from support.frameworks import QUIET, committed, first_steps, forking_torchrun, history
from support.runs import SCRIPTS, free_port

JOB = SCRIPTS / "frameworks" / "accelerate_job.py"
TWO = ["--nproc-per-node", 2]


def results(lab, tag=""):
    return {n["rank"]: (n["weights"], n["results"]) for n in lab.notes("end", tag=tag)}


@pytest.mark.parametrize(
    ("loop", "kills", "stop"),
    [
        ("counted", (3, 5), 6),
        pytest.param("in_functions", (12,), 15, marks=pytest.mark.long),
        pytest.param("twice", (3,), 5, marks=pytest.mark.long),
    ],
)
def test_a_loop_trains_through_kills_and_a_stop_as_without_outlast(lab, loop, kills, stop):
    torchrun = [*forking_torchrun("accelerate", "torch._dynamo"), "--master-port", free_port()]
    lab.spawn(*torchrun, *TWO, JOB, loop, env=QUIET | {"TAG": "c"}).exits()
    faults = QUIET | {"FAULTS": " ".join([*(f"kill:{step}" for step in kills), f"stop:{stop}"])}
    launch = ["--attach", *TWO, JOB, loop]
    lab.run(*launch, env=faults, code=75)
    stopped_at = committed(lab)[-1]
    lab.run(*launch, env=QUIET)
    assert [note["step"] for note in lab.notes("fault")] == list(kills)
    assert stop <= stopped_at <= stop + 1
    assert first_steps(lab) == [1, *kills, stopped_at + 1]
    assert history(lab) == history(lab, "c")
    assert results(lab) == results(lab, "c")
    assert not lab.events("warned")


@pytest.mark.long
def test_a_finished_loop_is_passed_over_and_other_workers_are_refused(lab):
    lab.run("--attach", "--checkpoint-every", 4, *TWO, JOB, "counted", env=QUIET)
    assert committed(lab) == [4, 8, 10]
    batches, first = len(lab.notes("batch")), results(lab)
    assert "not training" in lab.run("--attach", *TWO, JOB, "counted", env=QUIET).output
    assert (len(lab.notes("batch")), len(lab.notes("end")), results(lab)) == (batches, 4, first)
    refused = lab.run("--attach", "--nproc-per-node", 3, JOB, "counted", env=QUIET, code=2)
    assert "Resume on 2" in refused.output


@pytest.mark.long
def test_a_script_that_resumes_by_itself_is_left_to_it(lab):
    faults = {"FAULTS": "kill:11 kill:13"}
    run = lab.run("--attach", *TWO, JOB, "resuming_by_itself", env=QUIET | faults)
    assert first_steps(lab) == [1, 9, 13]  # From its own checkpoint, and then from the snapshot.
    assert "the script has resumed by itself" in run.output


@pytest.mark.long
@pytest.mark.parametrize(
    ("before", "inside", "told"),
    [
        ("ema = torch.zeros(10**5)", "ema.data.add_(1)", "`ema` is made anew before the loop"),
        ("model(torch.ones(1, 1))", "", "the model is used between the start of a turn and"),
        (
            "for _ in [0]: accelerator.backward(model(torch.ones(1)).sum())",
            "",
            "the model is used between the start of a turn and",
        ),
        ("optimizer.zero_grad = lambda: None", "", "the gradients of one step are still there"),
    ],
)
def test_a_loop_that_cannot_be_resumed_is_told_so_and_not_saved(lab, before, inside, told):
    text = f"""
        import torch, accelerate
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        for epoch in range(1):
            {before}
            for x in torch.ones(4, 1, 1):
                accelerator.backward(model(x).sum())
                optimizer.step()
                optimizer.zero_grad()
                {inside}
    """
    run = lab.run("--attach", "--checkpoint-every", 1, lab.script(text), env=QUIET)
    assert told in run.output
    assert "--attach cannot resume this training" in run.output
    assert not {1, 2, 3} & set(committed(lab))


@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "call", "told"),
    [
        ([], "import loop", "not called from a for or while loop in the script's own file"),
        (["--launcher", "accelerate", "--use_deepspeed", "--zero_stage", 1], "LOOP", "DEEPSPEED"),
    ],
)
def test_a_training_that_is_not_served_runs_as_it_is_and_is_told_once(lab, launcher, call, told):
    loop = "for batch in loader: accelerator.backward(model(batch).sum()); optimizer.step()"
    lab.script(f"from __main__ import *\n{loop}", "loop.py")
    text = f"""
        import torch, accelerate
        if {bool(launcher)}:  # DeepSpeed would spend minutes compiling this.
            import deepspeed, sys
            sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
        parts = torch.optim.Adam(model.parameters()), torch.utils.data.DataLoader(torch.ones(4, 2))
        model, optimizer, loader = accelerator.prepare(model, *parts)
        {call.replace("LOOP", loop)}
    """
    run = lab.run(*launcher, "--attach", lab.script(text), env=QUIET | {"DS_ACCELERATOR": "cpu"})
    (warning,) = lab.events("warned")
    assert told in warning["text"], run.output
    assert not committed(lab)


def test_only_loops_that_train_get_a_hook_and_only_what_is_read_again_is_live():
    text = """
        def epoch(loader):
            for batch in loader:
                outputs = model(**{k: v for k, v in batch.items()})
                accelerator.backward(outputs.loss)
                if verbose:
                    last = outputs
                count += 1
            return last
        while patience:
            result = epoch(loader)
            for batch in held_out:
                model.train()
                saliency.backward()
        print(result)
    """
    outer, inner = loops.add_hooks(ast.parse(textwrap.dedent(text)))
    assert (outer.line, inner.line, outer.is_innermost, inner.is_innermost) == (10, 3, False, True)
    assert inner.live_in_body == {"model", "accelerator", "verbose", "last", "count"}
    assert {"patience", "result", "verbose"} <= outer.live_in_body
    assert "batch" not in outer.live_in_body
    assert "result" in outer.live_after


def make_state():
    history = defaultdict(list)
    return {
        "history": history,
        "losses": history["loss"],
        "recent": deque(maxlen=2),
        "options": SimpleNamespace(limit=5, seen=np.zeros(2), best=None),
        "generator": random.Random(0),
        "order": list(range(10**4)),
    }


def test_changed_values_come_back_in_place_and_others_stay_the_scripts(tmp_path):
    first, second = make_state(), make_state()
    variables = Variables({"f": first}, (), None)
    first["losses"].append(np.float32(0.5))
    first["history"]["new"].append((torch.tensor(2).bfloat16(), {1}))
    first["recent"].extend([1, 2, 3])
    first["options"].seen[0], first["options"].best = 7, tmp_path
    first["generator"].random()
    saved, problem = variables.capture()
    torch.save(saved, tmp_path / "saved")
    second["options"].limit = 9
    Variables({"f": second}, (), None).restore(torch.load(tmp_path / "saved", weights_only=True))
    assert (problem, second["options"].limit) == (None, 9)
    assert second["losses"] is second["history"]["loss"]
    assert second.pop("generator").random() == first.pop("generator").random()
    second["options"].limit = 5
    assert repr(second) == repr(first)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda state: state["order"].reverse(), "`order` changes, and is too large"),
        (lambda state: state["order"].__setitem__(500, 0), "`order` changes, and is too large"),
        (lambda state: state.update(options=SimpleNamespace()), "`options`, a SimpleNamespace, is"),
        (lambda state: state["losses"].append(torch.ones(2**20)), "too large to save at every"),
        (lambda state: state.update(a=(new := []), b=new), "`b`, a list, is replaced"),
    ],
)
def test_a_change_that_cannot_be_restored_is_named(change, told):
    state = make_state()
    variables = Variables({"f": state}, (), None)
    change(state)
    assert told in variables.capture()[1]


def test_a_running_functions_variables_are_restored_and_its_iterators_are_named():
    step, items = 0, iter([])
    scope = Scope(sys._getframe(), frozenset(["step", "items"]), is_global=False)
    variables = Variables({"f": scope}, (), None)
    step = 3
    saved, problem = variables.capture()
    step = 0
    variables.restore(saved)
    assert (step, list(items)) == (3, [])
    assert problem == "`items` is an iterator, whose place is unknown"
