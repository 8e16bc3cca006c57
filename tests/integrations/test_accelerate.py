"""``--attach`` for hand-written loops on an Accelerator."""

import ast
import random
import sys
import textwrap
from collections import defaultdict, deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outlast.integrations.accelerate.source import loops
from outlast.integrations.accelerate.variables import Scope, Variables
from support.frameworks import QUIET, committed, first_steps, forking_torchrun, history
from support.runs import SCRIPTS, free_port

JOB = SCRIPTS / "frameworks" / "accelerate_job.py"
TWO = ["--nproc-per-node", 2]
LONG = pytest.mark.long


def results(lab, tag=""):
    return {n["rank"]: (n["weights"], n["results"]) for n in lab.notes("end", tag=tag)}


def undisturbed(lab, *arguments, env=QUIET):
    torchrun = [*forking_torchrun("accelerate", "torch._dynamo"), "--master-port", free_port()]
    lab.spawn(*torchrun, *TWO, JOB, *arguments, env=env | {"TAG": "c"}).exits()


@pytest.mark.parametrize(
    ("loop", "faults", "firsts"),
    [
        ("counted", "kill:3 kill:eval-4 stop:eval-8", [1, 3, 5, 9]),
        ("evaluating_within", "kill:update-2 kill:eval-3 stop:eval-6", [1, 3, 4, 7]),
        pytest.param("evaluating_within noisily", "kill:eval-3 stop:5", [1, 4, 6], marks=LONG),
        pytest.param("counted", "kill:5 stop:6", [1, 5, 7], marks=LONG),
        pytest.param("in_functions", "kill:eval-8 kill:12 stop:15", [1, 9, 12, 16], marks=LONG),
        pytest.param("twice", "kill:3 stop:5", [1, 3, 6], marks=LONG),
    ],
)
def test_a_loop_trains_through_kills_and_a_stop_as_without_outlast(lab, loop, faults, firsts):
    undisturbed(lab, *loop.split())
    launch = ["--attach", *TWO, JOB, *loop.split()]
    lab.run(*launch, env=QUIET | {"FAULTS": faults}, code=75)
    assert committed(lab)[-1] == firsts[-1] - 1
    lab.run(*launch, env=QUIET)
    assert len(lab.notes("fault")) == faults.count("kill")
    assert first_steps(lab) == firsts
    assert history(lab) == history(lab, "c")
    assert results(lab) == results(lab, "c")
    assert not lab.events("warned")


@LONG
@pytest.mark.parametrize("kind", ["fsdp", "2", "3"])
def test_a_sharded_loop_saves_at_a_stop_and_resumes_as_without_outlast(lab, kind):
    env = QUIET | {"DS_ACCELERATOR": "cpu"}
    undisturbed(lab, "sharded", kind, env=env)
    launch = [
        "--attach",
        "--checkpoint-every",
        4,
        "--snapshot-every",
        1,
        *TWO,
        JOB,
        "sharded",
        kind,
    ]
    lab.run(*launch, env=env | {"FAULTS": "stop:3"}, code=75)
    lab.run(*launch, env=env | {"FAULTS": "kill:7"})
    assert committed(lab) == [3, 4, 8]
    assert first_steps(lab) in ([1, 4, 6], [1, 4, 7])  # The last snapshot may be under way.
    assert history(lab) == history(lab, "c")
    assert results(lab) == results(lab, "c")
    assert not lab.events("warned")


def samples_and_rates(lab, tag=""):
    steps = defaultdict(list)
    for (_, step), batches in history(lab, tag).items():
        steps[step] = sorted(steps[step] + [row for rows, _ in batches for row in rows])
    return steps, [note["rate"] for note in lab.notes("rate", tag=tag, rank=0)]


@LONG
def test_other_workers_keep_each_steps_samples_and_rate(lab):
    undisturbed(lab, "resizable", 2)
    for workers, faults in ((2, "stop:2"), (4, "stop:3"), (4, "stop:5"), (2, "")):
        launch = ["--attach", "--nproc-per-node", workers, JOB, "resizable", 2]
        lab.run(*launch, env=QUIET | {"FAULTS": faults}, code=75 if faults else 0)
    assert samples_and_rates(lab) == samples_and_rates(lab, "c")
    assert "keeps its 8 samples with gradient_accumulation_steps=1" in lab.consoles()


@LONG
def test_a_length_that_depends_on_the_workers_is_refused_with_the_way_out(lab):
    def run(workers, accumulation, code, faults=""):
        launch = ["--nproc-per-node", workers, JOB, "resizable", accumulation, "by workers"]
        return lab.run("--attach", *launch, env=QUIET | {"FAULTS": faults}, code=code).output

    undisturbed(lab, "resizable", 2, "by workers")
    run(2, 2, 75, "stop:3")
    assert "Resume on 2 or 4, or" in run(3, 2, 2)
    refusal = run(4, 2, 2)
    assert "`last` is 4 and not 8" in refusal
    assert "give the script gradient_accumulation_steps=1" in refusal
    run(4, 1, 0)
    assert samples_and_rates(lab) == samples_and_rates(lab, "c")


@LONG
def test_a_sparse_change_to_a_large_value_is_never_resumed_without(lab):
    text = """
        import accelerate, faults, kit, numpy, torch
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        table = numpy.zeros(2**24)
        for step in range(1, 9):
            faults.at(step)
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            optimizer.zero_grad()
            table[123_457] += step == 5
        kit.note("end", total=table.sum())
    """
    launch = ["--attach", "--checkpoint-every", 4, *TWO, lab.script(text)]
    assert "`table` changes" in lab.run(*launch, env=QUIET | {"FAULTS": "kill:7"}).output
    assert (len(lab.notes("fault")), [note["total"] for note in lab.notes("end")]) == (1, [1, 1])


@LONG
def test_a_finished_loop_is_passed_over(lab):
    lab.run("--attach", "--checkpoint-every", 4, *TWO, JOB, "counted", env=QUIET)
    assert committed(lab) == [4, 8, 10]
    batches, first = len(lab.notes("batch")), results(lab)
    assert "not training" in lab.run("--attach", *TWO, JOB, "counted", env=QUIET).output
    assert (len(lab.notes("batch")), len(lab.notes("end")), results(lab)) == (batches, 4, first)


@LONG
def test_a_script_that_resumes_by_itself_is_left_to_it(lab):
    faults = {"FAULTS": "kill:11 kill:13"}
    run = lab.run("--attach", *TWO, JOB, "resuming_by_itself", env=QUIET | faults)
    assert first_steps(lab) == [1, 9, 13]  # From its own checkpoint, and then from the snapshot.
    assert "the script has resumed by itself" in run.output


@LONG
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


@LONG
def test_a_training_that_is_not_served_runs_as_it_is_and_is_told_once(lab):
    loop = "for batch in loader: accelerator.backward(model(batch).sum()); optimizer.step()"
    lab.script(f"from __main__ import *\n{loop}", "loop.py")
    text = """
        import torch, accelerate
        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
        parts = torch.optim.Adam(model.parameters()), torch.utils.data.DataLoader(torch.ones(4, 2))
        model, optimizer, loader = accelerator.prepare(model, *parts)
        import loop
    """
    lab.run("--attach", lab.script(text), env=QUIET)
    (warning,) = lab.events("warned")
    assert "not called from a for or while loop in the script's own file" in warning["text"]
    assert not committed(lab)


def hooked(body):
    text = "for index, batch in enumerate(loader):\n" + textwrap.indent(textwrap.dedent(body), " ")
    (loop,) = loops.add_hooks(tree := ast.parse(text))
    return loop, compile(tree, "script", "exec")


@pytest.mark.parametrize(
    ("body", "after_midpoint"),
    [
        ("a.backward(x); ran(1); opt.step(); ran(2)", [2]),
        ("a.backward(x); opt.step(); ran(1); ema.update(); ran(2)", [2]),
        ("a.backward(x)\nif due:\n ran(1); opt.step(); ran(2)\nelse: ran(0)\nran(3)", [2, 3]),
        ("with a.accumulate(m):\n a.backward(x); opt.step(); ran(1)\nran(2)", [1, 2]),
        ("a.backward(x); opt.step()\nif rank: ran(w.grad); ran(1)\nran(2)", [2]),
    ],
)
def test_a_resume_at_the_midpoint_runs_only_what_follows_the_update(body, after_midpoint):
    hook = SimpleNamespace(is_seeking=True, no_context=nullcontext(), loop=nullcontext, turns=iter)
    hook.midpoint = lambda: setattr(hook, "is_seeking", False)
    ran = []
    exec(hooked(body)[1], {loops.HOOK: hook, "loader": [0], "ran": ran.append})
    assert ran == after_midpoint


@pytest.mark.parametrize(
    ("before", "after", "obstacle"),
    [
        ("total += loss", "if a.sync_gradients: done += 1", None),
        ("pass", "done += 1", "changes `done` for each batch"),
        ("tokens += n", "if tokens > limit: break", "changes `tokens` for each batch"),
        ("pass", "if index > 9: break", "counts its batches in `index`"),
        ("opt.zero_grad()", "pass", "clears the gradients before the backward pass"),
    ],
)
def test_what_another_accumulation_would_change_is_found(before, after, obstacle):
    loop, _ = hooked(f"with a.accumulate(m):\n {before}; a.backward(loss); opt.step()\n{after}")
    assert loop.batch_work.obstacle == obstacle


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
        (lambda state: state["order"].pop(), "`order` changes, and is too large"),
        (lambda state: state.update(order=state["losses"]), "`order`, a list, is replaced"),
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


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.zeros(10**6), lambda value: value.data[123_457].add_(1)),
        (lambda: np.zeros((2000, 500))[:, ::2], lambda value: value[1777].__setitem__(3, 1)),
        (
            lambda: [torch.zeros(99) for _ in range(3000)],
            lambda value: value[2345].data[50].add_(1),
        ),
        (lambda: [{"seen": [0]} for _ in range(9000)], lambda value: value[8765]["seen"].append(1)),
        (lambda: {n: SimpleNamespace(x=0) for n in range(99)}, lambda v: setattr(v[77], "x", 1)),
        (
            lambda: torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(40))),
            lambda value: value[33].running_mean.data.add_(1),
        ),
    ],
)
def test_a_change_to_one_element_of_a_large_value_is_found_before_a_save(make, change):
    variables = Variables({"f": {"table": (value := make())}}, (), None)
    assert (variables.capture()[1], variables.check_large_values()) == (None, None)
    change(value)
    assert variables.check_large_values() == "`table` changes, and is too large to save"
    assert variables.capture()[1] == "`table` changes, and is too large to save"


def test_a_variable_that_moves_to_another_object_does_not_overwrite_its_first():
    def make():
        return {"current": (one := torch.zeros(2)), "one": one, "other": torch.ones(2)}

    variables, resumed = Variables({"f": (state := make())}, (), None), make()
    state["current"] = state["other"]
    Variables({"f": resumed}, (), None).restore(variables.capture()[0])
    assert repr(resumed) == repr(state)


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
