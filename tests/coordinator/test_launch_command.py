"""What a run was launched with, beside a later launch; and settings that can have no effect."""

import os
import shlex
import shutil

import pytest

from outlast import train
from outlast.checkpoints.journal.records import Committed, Finished, Resigned
from outlast.coordinator.election.takeover import Election
from outlast.platforms.launch_builder import build_launch
from outlast.protocol.entries import CatalogEntry
from support.runs import ROOT


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    for name in ("train.py", "other.py"):
        (project / name).write_text(f"# {name}")
    monkeypatch.chdir(project)
    return project


def launch(line, *, commits="", ends=75):
    """A launch's dealings with the journal. Returns its exit code, and what it says."""
    words = shlex.split(line)
    asked = build_launch(["--run-dir", "run"] * ("--run-dir" not in words) + words)
    election = Election(asked.rendezvous, asked.settings, "node")
    if over := election.observe().node_exit:
        return over.code, over.text
    assert election.campaign("", 0) == "none"
    if commits:
        election.journal.append(Committed(CatalogEntry("a", 1, "1", "a", kind=commits), "a"))
    if commits == "state" and ends == 0:
        election.journal.append(Finished())
    election.resign(Resigned(ends, keeps_checkpoints=True))
    return None, "\n".join(election.resume_warnings)


FIRST = "train.py data/a --lr 0.1 --steps=10 --out run/final opt.decay=1"


@pytest.mark.parametrize("kind", ["state", "files"])
@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("other.py", "train.py and is /"),
        (FIRST.replace("0.1", "0.2"), "--lr was 0.1 and is 0.2"),
        (FIRST.replace("data/a", "data/b"), "the positional argument was data/a and is data/b"),
        (FIRST.replace("decay=1", "decay=2"), "opt.decay was 1 and is 2"),
        (FIRST.replace("--steps=10", "--lora"), "--steps was 10 and is absent; --lora was absent"),
    ],
)
def test_another_command_in_a_finished_folder_is_refused_unless_it_reopens(kind, line, named):
    launch(FIRST, commits=kind, ends=0)
    code, said = launch(line)
    assert (code, named in said, "--reopen" in said) == (2, True, True), said
    code, said = launch(f"--reopen {line}", commits=kind)
    assert (code, named in said, "comes from the checkpoint" in said) == (None, True, True), said
    assert launch(line)[0] is None  # The run is unfinished again.


@pytest.mark.parametrize(
    ("line", "where"),
    [
        (f"--nproc-per-node 3 {FIRST} --node_rank 1", "."),
        ("./train.py data/a --steps 10 opt.decay=1 --lr=0.1 --out run/final/", "."),
        (
            "--run-dir project/run project/train.py project/data/a --lr 0.1 --steps=10"
            " --out project/run/final opt.decay=1",
            "..",
        ),
    ],
)
def test_the_same_command_may_be_spelled_and_placed_otherwise(monkeypatch, line, where):
    launch(FIRST, commits="files", ends=0)
    monkeypatch.chdir(where)
    assert launch(line) == (None, "")


def test_a_run_and_its_project_may_be_moved(project, monkeypatch):
    launch(f"{FIRST} --data {project}/data", commits="files", ends=0)
    monkeypatch.chdir(moved := project.rename(project.with_name("moved")))
    (moved / "run").rename(moved / "kept")
    line = f"--run-dir kept {FIRST.replace('run/', 'kept/')} --data {moved}/data"
    assert launch(line) == (None, "")
    (moved / "train.py").write_text("# edited")
    code, said = launch(line)
    assert (code, "train.py has been edited" in said) == (None, True)


def test_a_script_of_the_same_name_in_another_project_is_another_command(project):
    launch("train.py", commits="state", ends=0)
    (project / "b").mkdir()
    (project / "b/train.py").write_text("# another")
    assert launch("b/train.py")[0] == 2


def test_a_batch_script_passes_over_each_stage_that_has_finished():
    stages = ["train.py --steps 10", "--reopen train.py --steps 20"]
    for stage in stages:
        launch(stage, commits="state", ends=0)
    assert launch(stages[0])[0] == launch("train.py --steps 20")[0] == 0
    assert launch("train.py --steps 30")[0] == 2


def test_a_resume_says_which_settings_differ_and_which_hold():
    launch("--keep 2 --checkpoint-every 2m train.py", commits="state")
    assert launch("--keep=2 --checkpoint-every 120s train.py") == (None, "")
    assert launch("--score loss:min --checkpoint-every 50 train.py")[1] == (
        "since the run began, --checkpoint-every was 120s and is 50; --keep was 2 and is unset;"
        " --score was unset and is loss:min. The new settings hold"
    )


def test_only_checkpoints_tie_a_folder_to_a_command():
    resuming = "--checkpoint-dir saves train.py '--resume=${checkpoint}'"
    assert launch(resuming, ends=0) == launch("other.py", ends=0) == (None, "")
    launch(FIRST, commits="files")
    launch("train.py --evaluate", ends=0)  # It does not finish the run.
    assert launch(FIRST, ends=0) == (None, "")
    assert launch("train.py --evaluate")[0] == 2


def test_another_node_may_have_arguments_of_its_own():
    nodes = "--nnodes 2 --master-port 1 --node-rank"
    launch(f"{nodes} 0 train.py --shard 0", commits="state", ends=0)
    assert launch(f"{nodes} 1 train.py --shard 1")[0] == 0
    assert launch(f"{nodes} 1 other.py")[0] == launch(f"{nodes} 0 train.py --shard 1")[0] == 2


def test_a_run_that_recorded_no_command_says_so_and_can_be_reopened(project):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", project / "run")
    code, said = launch("other.py")
    assert (code, "recorded no command" in said) == (0, True)
    assert launch("--reopen other.py") == (None, "")


def test_secrets_are_neither_stored_nor_compared(project, monkeypatch):
    line = "train.py --hf_token {0}1 --api-key={0}2 -x id:{0}3 --db pg://me:{0}4@db --pad_token {1}"
    monkeypatch.setenv("MY_SECRET", "hunter-a3")
    launch(line.format("hunter-a", "\udcff"), commits="files", ends=0)
    assert not any(b"hunter" in path.read_bytes() for path in project.glob("run/journal/*"))
    monkeypatch.setenv("MY_SECRET", "hunter-b3")
    assert launch(line.format("hunter-b", "\udcff")) == (None, "")
    assert launch(line.format("hunter-b", "pad"))[0] == 2


def test_a_finished_script_runs_again_but_another_does_not(lab):
    script = lab.script("""
        import pathlib, sys, kit
        from outlast import train
        kit.note("ran", argv=sys.argv[1:])
        pathlib.Path("saved").mkdir(exist_ok=True)
        train.report({}, train.Checkpoint.from_directory("saved"))
    """)
    lab.run(script, "--alpha", 8)
    assert "WARNING" not in lab.run(script, "--alpha", 8).output
    assert "--alpha was 8 and is 16" in lab.run(script, "--alpha", 16, code=2).said[-1]
    assert len(lab.notes("ran")) == 2
    output = lab.run("--reopen", "--validate-timeout", 1, script, "--alpha", 16).output
    assert "WARNING: --validate-timeout has no effect without --validate" in output
    assert "--alpha was 8 and is 16" in lab.events("warned")[0]["text"]


def test_a_trainer_says_how_its_config_has_changed(notebook):
    def function(config):
        os.makedirs("saved", exist_ok=True)
        train.report({}, train.Checkpoint.from_directory("saved"))

    for rate, token in ((0.1, "hunter-a"), (0.1, "hunter-b"), (0.2, "hunter-b")):
        config = {"optimizer": {"lr": rate, "betas": (0.9, 0.99)}, "hf_token": token, "x": object()}
        run_config = train.RunConfig("run", notebook.folder)
        train.DataParallelTrainer(function, train_loop_config=config, run_config=run_config).fit()
    (warned,) = notebook.events("warned")
    assert "began with: config.optimizer.lr was 0.1 and is 0.2. The new" in warned["text"]
    assert not any(b"hunter" in path.read_bytes() for path in notebook.run_dir.glob("journal/*"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--nproc-per-node 2 --tee 1:3 --duplicate-stdout-filters x --hang-report 5", None),
        ("--nnodes 2 --node-rank 1 --master-addr a --master-port 5 --rdzv-conf is_host=0", None),
        ("--standalone --nnodes 1 --run-dir r --reopen", None),
        ("--reopen", "--reopen has no effect without --run-dir: this starts a new run"),
        ("--hang-timeout 9 --hang-report 5", "--hang-report has no effect beside --hang-timeout"),
        ("--stop-before 5m", "--stop-before has no effect outside a Slurm job"),
        ("--bare --keep 1 --score a:min", "--keep, --score have no effect with --bare"),
        (
            "--numa-binding node --nproc-per-node 99",
            "--numa-binding has no effect unless each worker has a GPU",
        ),
        ("--logs-specs x", "--logs-specs has no effect under Outlast"),
        ("--rdzv-conf join_timeut=5", "--rdzv-conf join_timeut has no effect"),
        ("--standalone --nnodes 2", "--nnodes has no effect with --standalone"),
        ("--nnodes 1:2 --node-rank 1", "--node-rank has no effect unless"),
        ("--rdzv-endpoint a:1 --master-addr b", "--master-addr has no effect beside"),
        ("--tee 3 --log-dir /dev/null", "--tee has no effect with --log-dir /dev/null"),
        ("--log-line-prefix-template x", "template has no effect without --tee"),
        ("--redirects 1:3", "--redirects has no effect for local ranks"),
        ("--launcher paddle --sort_ip true", "--sort_ip has no effect"),
    ],
)
def test_a_flag_that_can_have_no_effect_is_named(flags, said):
    warnings = []
    build_launch([*flags.split(), "train.py"], warn=warnings.append)
    assert len(warnings) == bool(said), warnings
    assert all(said in warning for warning in warnings)


def test_each_flag_without_effect_is_named_once(lab):
    flags = ["--checkpoint-every", "5m", "--regroup-timeout", 9, "--snapshot-every", "1s"]
    for given in (flags, []):
        said = lab.run("--nproc-per-node", 2, *given, lab.script("pass")).said
        assert sorted(line.split()[1] for line in said if "no effect" in line) == given[::2]
