"""``outlast drill``: it passes what resumes rightly, and catches what does not."""

import json
import os
import re
import signal
import sys

import pytest

from support.runs import OUTLAST, ROOT, wait_until

pytestmark = pytest.mark.timeout(900)

STATE = """
    import itertools, sys, torch, outlast
    flaw = sys.argv[1]
    if flaw != "unseeded":
        torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    rows = torch.arange(12 * 16 * 8.0).view(12, 16, 8).sin()
    # Outlast refuses a scheduler that is not in the State. These two it cannot see.
    counter, scale = itertools.count(1), torch.ones(8)

    @outlast.elastic
    def train(state):
        ddp = outlast.ddp(model)
        for batch in rows if flaw == "order" else rows[state.step :]:
            if state.step == len(rows):
                break
            ours = batch[state.rank :: state.world_size]
            if flaw == "small":
                ours = ours + next(counter) * 1e-6
            if flaw == "scale":
                ours = ours * scale.add_(0.5)
            done = next(counter) if flaw == "schedule" else state.step + 1
            optimizer.param_groups[0]["lr"] = 1e-2 / done
            optimizer.zero_grad()
            (ddp(ours) - ours.sum(1, True)).square().mean().backward()
            optimizer.step()
            state.commit()

    train(outlast.State(model=model, optimizer=optimizer))
"""

REPORTS = """
    import itertools, sys, kit
    from outlast import train
    from support.reporting import loaded, report
    checkpoint = sys.argv[1] != "no resume" and train.get_checkpoint()
    state = loaded(checkpoint) if checkpoint else {"step": 0, "x": 1.0, "momentum": 0.0}
    if sys.argv[1] == "unseeded" and not checkpoint:  # Each run starts from another number.
        state["x"] = float(next(n for n in itertools.count(1) if kit.once(f"start-{n}")))
    if sys.argv[1] == "forgets":
        state["momentum"] = 0.0
    if sys.argv[1] == "rounds":
        state["momentum"] = round(state["momentum"], 4)
    if sys.argv[1] == "starts over":
        state = {"step": 0, "x": 1.0, "momentum": 0.0}
    while state["step"] < 24:
        state["momentum"] = 0.9 * state["momentum"] + state["x"]
        state["x"] -= 0.01 * state["momentum"]
        state["step"] += 1
        if state["step"] % 3 == 0 or train.should_stop():
            report({"loss": state["x"]}, state)
"""

PLAIN = """
    import argparse, os, time, torch, torch.distributed as dist, gate
    parser = argparse.ArgumentParser()
    for flag in ("--out", "--resume", "--flaw"):
        parser.add_argument(flag, default="saves" if flag == "--out" else None)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    velocity, step = torch.zeros(1, 4), 0
    if args.resume:
        saved = torch.load(args.resume, weights_only=False)
        model.load_state_dict(saved["model"])
        step = saved["step"]
        velocity = velocity if args.flaw else saved["velocity"]
    os.makedirs(args.out, exist_ok=True)
    for step in range(step + 1, 9):
        gradient = model.weight.detach() * step
        dist.all_reduce(gradient)
        velocity = 0.9 * velocity + gradient
        model.weight.data -= 0.01 * velocity
        time.sleep(0.3)  # A step's work, in which the drill sees the last save.
        if dist.get_rank() == 0:
            saved = {"model": model.state_dict(), "velocity": velocity, "step": step}
            torch.save(saved | {"args": args, "at": time.time()}, f"{args.out}/step_{step}.pt")
            gate.hold(step)
    dist.destroy_process_group()
"""


def start(lab, *arguments, workers=2, **options):
    (lab.folder / "tmp").mkdir(exist_ok=True)
    lab.environment["PYTHONPATH"] += os.pathsep + os.path.dirname(os.path.dirname(__file__))
    lab.environment["TMPDIR"] = str(lab.folder / "tmp")
    size = ["--nproc-per-node", workers] if workers else []
    return lab.spawn(*OUTLAST, "drill", *size, *arguments, **options)


def drill(lab, *arguments, code=0, **options):
    with (lab.folder / "drill.json").open("w+") as file:
        run = start(lab, "--json", *arguments, stdout=file, **options)
        run.process.wait()
        run.exits(code)
        file.seek(0)
        result = json.load(file)
    assert not list(lab.folder.glob("tmp/outlast-drill-*"))
    return result, {each["fault"]: each for each in result["faults"]}, run.output


def verdicts(faults):
    return {name: each["verdict"] for name, each in faults.items()}


@pytest.mark.parametrize(
    "names",
    [
        "kill,damage",
        pytest.param(
            "kill,freeze,node,stop,crash,damage,nan,memory,shrink", marks=pytest.mark.long
        ),
    ],
)
def test_the_example_holds_under_every_fault_and_a_real_run_is_untouched(lab, names):
    example = [ROOT / "examples/gpt.py", "--width", 16, "--context", 16]
    flags = ["--steps", 24, "--min-workers", 1, "--run-dir", lab.run_dir, "--faults", names]
    result, faults, said = drill(lab, *flags, *example)
    assert list(faults) == names.split(",")
    assert (result["kind"], result["steps"], result["deterministic"]) == ("state", 24, True)
    for name, each in faults.items():
        rounds = name in ("shrink", "memory")
        assert each["verdict"] == ("within tolerance" if rounds else "bit-identical")
        if name in ("kill", "freeze", "stop", "nan", "memory", "shrink"):
            assert each["steps_redone"] == int(name != "stop")
    assert faults["damage"]["steps_redone"] > 3
    assert all(each["recovery_s"] > 0 for each in faults.values())
    assert re.search(r"; loss [45]\.", said)  # The example's text differs between Pythons.
    assert f"{len(faults)} of {len(faults)} faults hold" in said
    assert not lab.run_dir.exists()


@pytest.mark.long
def test_an_invariant_job_is_held_to_the_same_bits_after_a_shrink(lab):
    example = [ROOT / "examples/gpt.py", "--width", 16, "--context", 16, "--invariant"]
    flags = ["--steps", 12, "--min-workers", 1, "--faults", "shrink"]
    assert drill(lab, *flags, *example)[1]["shrink"]["verdict"] == "bit-identical"
    text = example[0].read_text().replace("(), 1.0)", "(), 0.1 + state.world_size / 1e6)")
    faults = drill(lab, *flags, lab.script(text), *example[1:], code=1)[1]
    assert faults["shrink"]["verdict"] == "diverged"


@pytest.mark.parametrize(
    ("flaw", "fault", "field"),
    [
        ("schedule", "kill", "optimizer"),
        pytest.param("small", "stop", "optimizer", marks=pytest.mark.long),
        pytest.param("scale", "stop", "model", marks=pytest.mark.long),
        pytest.param("order", "crash", "model", marks=pytest.mark.long),
    ],
)
def test_what_is_left_out_of_the_state_is_caught(lab, flaw, fault, field):
    result, faults, said = drill(lab, "--faults", fault, lab.script(STATE), flaw, code=1)
    found = faults[fault]
    assert (found["verdict"], result["deterministic"]) == ("diverged", True)
    assert any(name.startswith(field) for name in found["fields"])
    assert found["at_step"] - found["steps_redone"] < found["first_step"] <= found["at_step"] + 3
    assert f"DIVERGED at step {found['first_step']}" in said
    assert "resumes wrongly" in said


@pytest.mark.parametrize(
    ("text", "field"),
    [(REPORTS, "value.json"), pytest.param(STATE, "model", marks=pytest.mark.long)],
    ids=["report", "state"],
)
def test_a_script_that_is_not_deterministic_is_told_from_one_that_resumes_wrongly(lab, text, field):
    result, faults, said = drill(
        lab, "--faults", "kill", lab.script(text), "unseeded", workers=2 if text is STATE else 1
    )
    assert (verdicts(faults), result["deterministic"]) == ({"kill": "within tolerance"}, False)
    assert f"not deterministic: two undisturbed runs differ from step 1 on, in {field}" in said


def test_a_small_error_of_a_deterministic_script_passes_only_where_ddp_could_explain_it(lab):
    command = "--faults", "crash", lab.script(REPORTS), "rounds"
    assert verdicts(drill(lab, *command, code=1)[1]) == {"crash": "diverged"}
    _, faults, said = drill(lab, *command, workers=3)
    assert verdicts(faults) == {"crash": "within tolerance"}
    assert "Drill on two workers to tell" in said


@pytest.mark.parametrize(
    "flags",
    [
        ["--launcher", "deepspeed", "--num_gpus", 2],
        pytest.param(
            ["--launcher=accelerate", "--cpu", "--num_processes=2"], marks=pytest.mark.long
        ),
    ],
)
def test_another_launchers_flags_serve_and_the_scripts_arguments_stay_its_own(lab, flags):
    text = REPORTS.replace(
        "    checkpoint =", "    kit.note('argv', words=sys.argv[-3:])\n    checkpoint ="
    )
    command = lab.script(text), "right", "--seed", "7"
    _, faults, said = drill(lab, *flags, "--faults", "kill", *command, workers=None)
    assert (verdicts(faults), "on 2 workers" in said) == ({"kill": "bit-identical"}, True)
    assert {tuple(note["words"]) for note in lab.notes("argv")} == {command[1:]}


@pytest.mark.long
@pytest.mark.parametrize(("seed", "node"), [(0, 0), (1, 1)], ids=["the coordinator's", "another"])
def test_pretraining_on_a_mesh_has_its_bits_after_a_lost_node(lab, seed, node):
    flags = ["--steps", 12, "--seed", seed, "--faults", "node"]
    lost = drill(lab, *flags, ROOT / "examples/pretrain.py", workers=4)[1]["node"]
    assert (lost["verdict"], lost["rank"] // 2) == ("bit-identical", node)
    assert (lost["steps_redone"], lost["source"] != "storage") == (1, True)


@pytest.mark.long
def test_sharded_state_is_compared_across_a_shrink(lab):
    flags = ["--steps", 10, "--min-workers", 1, "--faults", "shrink"]
    _, faults, _ = drill(lab, *flags, ROOT / "examples/fsdp.py")
    assert verdicts(faults) == {"shrink": "within tolerance"}
    assert "model" in faults["shrink"]["fields"]


@pytest.mark.long
def test_a_pipeline_shrinks_to_a_size_that_its_mesh_fits(lab):
    flags = ["--steps", 10, "--min-workers", 2, "--faults", "shrink"]
    _, faults, _ = drill(lab, *flags, ROOT / "tests/scripts/layouts.py", "stages,fsdp", workers=4)
    assert verdicts(faults) == {"shrink": "within tolerance"}


def test_a_job_that_reports(lab):
    script = lab.script(REPORTS)
    result, faults, _ = drill(lab, "--min-workers", 1, script, "right")
    assert {faults.pop(name)["verdict"] for name in ("nan", "memory")} == {"skipped"}
    assert (result["kind"], set(verdicts(faults).values())) == ("report", {"bit-identical"})
    crash = drill(lab, "--faults", "crash", script, "forgets", code=1)[1]["crash"]
    assert (crash["verdict"], crash["first_step"]) == ("diverged", crash["at_step"] + 1)
    assert crash["at_step"] == faults["crash"]["at_step"]  # Whatever other faults are tried.
    assert "value.json: momentum" in crash["fields"]


def test_the_report_that_a_stop_adds_does_not_count_against_the_steps(lab):
    _, faults, _ = drill(lab, "--steps", 6, "--faults", "stop", lab.script(REPORTS), "right")
    assert verdicts(faults) == {"stop": "bit-identical"}


@pytest.mark.parametrize("flaw", ["no resume", "starts over"])
def test_a_job_that_reports_and_does_not_resume_fails(lab, flaw):
    _, faults, _ = drill(lab, "--faults", "crash", lab.script(REPORTS), flaw, code=1, workers=1)
    assert "it started over" in faults["crash"]["reason"]


@pytest.mark.parametrize(
    "names", ["damage", pytest.param("kill,node,damage", marks=pytest.mark.long)]
)
def test_a_plain_script_through_its_checkpoint_folder(lab, names):
    real = lab.script("weeks of work", "real/step_900.pt")
    command = [
        "--checkpoint-dir",
        "real",
        lab.script(PLAIN),
        "--out=real/",
        "--resume=${checkpoint}",
    ]
    result, faults, _ = drill(lab, "--faults", names, *command)
    assert (result["kind"], set(verdicts(faults).values())) == ("plain", {"bit-identical"})
    assert faults["damage"]["steps_redone"] >= 1
    assert (os.listdir(real.parent), real.read_text()) == (["step_900.pt"], "weeks of work")


@pytest.mark.long
def test_a_plain_script_that_knows_its_own_folder_and_forgets_something(lab):
    command = ["--checkpoint-dir", "saves", lab.script(PLAIN), "--resume=${checkpoint}", "--flaw=1"]
    kill = drill(lab, "--faults", "kill", *command, code=1)[1]["kill"]
    assert (kill["verdict"], kill["fields"]) == ("diverged", ["model", "velocity"])
    assert not (lab.folder / "saves").exists()
    lab.script("weeks of work", "saves/step_900.pt")
    assert "which is in use" in start(lab, *command).exits(2).output


LINKING = """
    import json, os, struct, sys, time, gate
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    for step in range(1, 9):  # It never loads one.
        time.sleep(0.3)
        os.makedirs(folder := f"{sys.argv[1]}/step_{step}", exist_ok=True)
        if not os.path.lexists(f"{folder}/base.txt"):
            os.symlink(os.path.abspath("base.txt"), f"{folder}/base.txt")
        with open(f"{folder}/model.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header + bytes([step]))
        gate.hold(step)
"""


def test_a_plain_script_that_starts_over_fails_and_a_linked_file_is_not_damaged(lab):
    base = lab.script("a base model" * 1000, "base.txt")
    command = ["--checkpoint-dir", "saves", lab.script(LINKING)]
    _, faults, _ = drill(lab, "--faults", "damage", *command, "saves", code=1, workers=1)
    assert faults["damage"]["reason"] == "it started over"
    assert base.read_text() == "a base model" * 1000
    lab.script("{}", "saves/config.json")
    assert "which is in use" in start(lab, *command, "saves/config.json").exits(2).output


@pytest.mark.parametrize(
    ("flags", "text", "code", "said"),
    [
        (["--faults", "flood"], "", 2, "is not one of kill, freeze"),
        ([], "print('trained')", 2, "name the folder that it saves in"),
        ([], "raise KeyError('[red]\\x1b[2J')", 1, "the job fails with no fault"),
        (["--checkpoint-dir", "."], "", 2, "where you are working"),
        (
            ["--faults", "shrink"],
            REPORTS.replace("sys.argv[1]", "''"),
            2,
            "--min-workers allows no",
        ),
    ],
)
def test_what_cannot_be_drilled_is_named(lab, flags, text, code, said):
    output = start(lab, *flags, lab.script(text)).exits(code).output
    assert said in output
    assert "\x1b" not in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ending_a_drill_leaves_no_process(lab, number):
    run = start(lab, lab.script("import kit; kit.note('up'); kit.sleep_for_ever()"))
    lab.wait_for_notes("up", 2)
    run.signal(number)
    run.exits(143 if number == signal.SIGTERM else -9)
    pids = [note["pid"] for note in lab.notes("up")]
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/cwd") for pid in pids), "workers")
    assert number == signal.SIGKILL or not list(lab.folder.glob("tmp/outlast-drill-*"))


def test_the_drill_itself_imports_no_torch(lab):
    code = "import sys, outlast.drill.runner; assert 'torch' not in sys.modules"
    lab.spawn(sys.executable, "-c", code).exits(0)
