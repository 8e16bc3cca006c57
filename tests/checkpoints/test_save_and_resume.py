"""Saving and resuming real runs, also when storage, memory or the checkpoint itself is bad."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import torch

import outlast
from support.environments.bucket import Bucket
from support.needs import need_namespaces
from support.runs import OUTLAST, Lab
from support.training import result, trainer, undisturbed

TWO = ("--nproc-per-node", 2)


@pytest.fixture(scope="module")
def stopped_run():
    """The folder of a run that died in step 10, with checkpoints of steps 3, 6 and 9."""
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        command = trainer(save_at=[3, 6, 9], faults=[["forward", 9, 1]])
        lab.run(*TWO, "--max-restarts", 0, *command, code=1)
        assert lab.checkpoints() == [f"step-0000000{step}" for step in (3, 6, 9)]
        yield lab.run_dir


@pytest.fixture
def copy(stopped_run, lab):
    return shutil.copytree(stopped_run, lab.run_dir)


def stored(run_dir):
    files = (path for path in (run_dir / "checkpoints").rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 4
    path.write_bytes(data)


@pytest.mark.long
def test_a_copied_run_resumes_finishes_and_then_exits_at_once_unless_reopened(lab, copy):
    run = lab.run(*TWO, *trainer())
    assert "resuming from the checkpoint of step 9" in run.output
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert lab.checkpoints() == ["step-00000006", "step-00000009", "step-00000012"]
    assert "has finished" in lab.run(*TWO, *trainer()).output
    assert "of another command" in lab.run(*TWO, *trainer(steps=14), code=2).output
    assert len(lab.notes("started")) == 2
    lab.run("--reopen", "--nproc-per-node", 3, *trainer(steps=14))
    assert outlast.load(copy)["step"] == 14


def test_resume_from_goes_back_once_and_ends_with_an_undisturbed_runs_bits(lab, copy):
    """The second launch dies before any save, so only the journal knows of the rewind."""
    back = [*TWO, "--resume-from", 3, "--max-restarts", 0]
    run = lab.run(*back, *trainer(save_at=[4], faults=[["forward", 4, 1]]), code=1)
    assert "going back to step 3, which undoes 2 checkpoints" in run.output
    status = json.loads(lab.spawn(*OUTLAST, "status", "--json", copy).exits().output)
    listed = {each["step"]: each["undone"] for each in status["checkpoints"]}
    assert listed == {3: False, 4: False, 6: True, 9: True}
    assert outlast.load(copy)["step"] == 4
    assert "--resume-from '3#2' would go back once more" in lab.run(*back, *trainer()).output
    assert [note["step"] for note in lab.notes("entered", rank=0)] == [3, 4]
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert lab.checkpoints() == ["step-00000003", "step-00000004", "step-00000012"]
    assert "has finished" in lab.run(*back, *trainer()).output


@pytest.mark.long
@pytest.mark.parametrize("where", ["a folder", "a bucket"])
def test_resume_from_takes_another_runs_checkpoint_and_reopens_a_finished_run(
    lab, stopped_run, where
):
    options = {}
    if where == "a bucket":
        bucket = Bucket(lab)
        options = {"run_dir": "s3://runs/one", "prefix": bucket.prefix, "env": bucket.environment}
    before = stored(stopped_run)
    lab.run(*TWO, "--resume-from", stopped_run / "checkpoints/step-00000006", *trainer(), **options)
    lab.run(*TWO, "--resume-from", 6, *trainer(), **options)
    lab.run(*TWO, "--resume-from", 0, *trainer(), **options)
    assert [note["step"] for note in lab.notes("entered", rank=0)] == [6, 6, 0]
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert stored(stopped_run) == before
    if options:
        bucket.close()


def test_a_checkpoints_metrics_are_that_steps_mean_over_the_ranks(lab):
    script = lab.script("""
        import outlast, torch

        @outlast.elastic
        def train(state):
            for step in state.data:
                for batch, weight in step.batches():
                    step.record(mean=weight * batch.double().mean())
                state.commit({"who": state.rank, "deep": {"nan": torch.tensor(float("nan"))}})

        train(outlast.State(data=outlast.Data(range(16), 8, micro_batch_size=3, shuffle=False)))
    """)
    lab.run(*TWO, script)
    manifest = json.loads((lab.run_dir / "checkpoints/step-00000002/outlast.json").read_text())
    expected = {"mean": 11.5, "who": 0, "deep": {"nan": "nan"}}
    assert manifest["body"]["metrics"] == expected
    curve = [(event["step"], event["metrics"]) for event in lab.events("progressed")]
    assert curve == [(1, expected | {"mean": 3.5}), (2, expected)]


DAMAGE = {
    "flipped bit": ("shard-00001-of-00002.safetensors", flip_a_bit),
    "cut shard": (
        "shard-00000-of-00002.safetensors",
        lambda path: os.truncate(path, path.stat().st_size - 1),
    ),
    "missing shard": ("shard-00001-of-00002.safetensors", os.unlink),
    "manifest": ("outlast.json", flip_a_bit),
}


def damage(run_dir, kind):
    file, harm = DAMAGE[kind]
    harm(path := run_dir / "checkpoints/step-00000009" / file)
    return path


@pytest.mark.parametrize("kind", DAMAGE)
def test_load_names_the_damage_and_gives_the_older_checkpoint(copy, kind):
    path = damage(copy, kind)
    with pytest.warns(UserWarning, match=path.name):
        assert outlast.load(copy)["step"] == 6


@pytest.mark.parametrize(
    "kind", [k if k == "flipped bit" else pytest.param(k, marks=pytest.mark.long) for k in DAMAGE]
)
def test_damage_is_named_and_the_older_checkpoint_is_used(lab, copy, kind):
    path = damage(copy, kind)
    run = lab.run(*TWO, *trainer(save_at=[9]))
    assert any("WARNING" in line and str(path) in line for line in run.said)
    assert {note["step"] for note in lab.notes("entered")} == {6}
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert lab.checkpoints() == ["step-00000006", "step-00000009", "step-00000012"]
    assert outlast.load(copy / "checkpoints/step-00000009")["step"] == 9
    assert len(list(copy.glob("aside/step-00000009*"))) == 1


def test_a_copy_that_lacks_the_last_records_resumes_from_its_newest_checkpoint(lab, copy):
    for record in sorted(copy.glob("journal/*"))[2:]:
        record.unlink()
    run = lab.run(*TWO, *trainer())
    assert "no record of checkpoints/step-00000006, checkpoints/step-00000009" in run.output
    assert {note["step"] for note in lab.notes("entered")} == {9}
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert lab.checkpoints() == ["step-00000006", "step-00000009", "step-00000012"]


def test_with_no_good_checkpoint_it_refuses_to_start_over_until_one_is_repaired(
    lab, copy, stopped_run
):
    for path in copy.glob("checkpoints/*/shard-00000*"):
        flip_a_bit(path)
    before = stored(copy)
    run = lab.run(*TWO, *trainer(), code=1)
    assert "will not start over" in run.said[-1]
    assert len(lab.events("checkpoint_rejected")) == 3
    assert not lab.notes("entered")
    assert stored(copy) == before
    with pytest.raises(outlast.CheckpointError, match="no good checkpoint"):
        outlast.load(copy)
    repaired = "checkpoints/step-00000006"
    shutil.copytree(stopped_run / repaired, copy / repaired, dirs_exist_ok=True)
    lab.run(*TWO, *trainer())
    assert result(lab)["digest"] == undisturbed(2)["digest"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"width": 16}, "model.first.weight has the shape [32, 8] there and [16, 8] here"),
        ({"ema": True}, "it has no field 'ema'"),
        ({"samples": 60}, "an epoch of 50 samples"),
    ],
)
def test_a_checkpoint_of_another_model_gets_one_error_and_is_not_touched(lab, copy, options, named):
    before = stored(copy)
    run = lab.run(*TWO, *trainer(**options), code=2)
    assert run.output.count(named) == 1
    assert "Traceback" not in run.output
    assert stored(copy) == before
    assert len(lab.notes("started")) == 2


@pytest.mark.parametrize("when", ["at the start", "in a step"])
def test_a_field_that_cannot_be_saved_gets_one_error(lab, when):
    script = lab.script("""
        import sys, outlast

        @outlast.elastic
        def train(state):
            state.log = open(__file__)
            state.commit()

        train(outlast.State(log=sys.stdout if "start" in sys.argv[1] else None))
    """)
    run = lab.run(*TWO, script, when, code=2)
    assert run.output.count("State field 'log' cannot be saved: it holds a TextIOWrapper") == 1
    assert "Traceback" not in run.output
    assert not lab.checkpoints()


def test_when_every_worker_dies_new_ones_resume_from_memory_without_storage(lab):
    run = lab.start(*TWO, "--snapshot-every", 2, *trainer(save_at=[3], pause_at=7))
    paused = lab.wait_for_notes("paused", 2)
    shutil.rmtree(lab.run_dir / "checkpoints")
    for note in paused:
        psutil.Process(note["pid"]).suspend()
    for note in paused:
        psutil.Process(note["pid"]).kill()
    lab.allow("go")
    run.exits()
    assert lab.events("group_formed")[-1]["source"] == "memory"
    assert lab.notes("entered")[-1]["step"] in (4, 6)  # The copy of 6 may have been under way.
    assert result(lab)["digest"] == undisturbed(2)["digest"]


# In the launcher alone: storage that takes as long as the test says, and memory that is short.
SLOW_STORAGE = """
    import sys
    if sys.orig_argv[1:3] == ["-m", "outlast"]:
        sys.path.append({scripts!r})
        import kit
        from outlast.agent.snapshots import store
        from outlast.storage.local import LocalStorage
        store._BUFFER_WAIT_S = 5  # So that a rank that is merely late skips no save.
        write = LocalStorage.write

        def slow_write(self, path, data):
            kit.note("writing", path=path)
            kit.wait_for("written")
            write(self, path, data)

        LocalStorage.write = slow_write
"""


def with_site(lab, code):
    lab.script(code.format(scripts=lab.environment["PYTHONPATH"]), "site/sitecustomize.py")
    return {"PYTHONPATH": f"{lab.folder / 'site'}:{lab.environment['PYTHONPATH']}"}


def test_a_save_that_began_finishes_although_the_workers_die(lab):
    flags = [*TWO, "--checkpoint-every", 4, "--max-restarts", 0]
    run = lab.start(*flags, *trainer(pause_at=5), env=with_site(lab, SLOW_STORAGE))
    lab.wait_for_notes("writing", 2)
    for note in lab.wait_for_notes("paused", 2):
        os.kill(note["pid"], signal.SIGKILL)
    lab.wait_for_events("worker_failed", 2)
    lab.allow("written")
    run.exits(1)
    assert outlast.load(lab.run_dir / "checkpoints/step-00000004")["step"] == 4


@pytest.mark.long
def test_slow_storage_skips_periodic_saves_and_says_so(lab):
    run = lab.start(*TWO, "--checkpoint-every", 1, *trainer(), env=with_site(lab, SLOW_STORAGE))
    lab.wait_for_notes("step", 2, step=12)
    assert not lab.checkpoints()
    lab.allow("written")
    assert "skipped, because storage is still busy" in run.exits().output
    assert [event["step"] for event in lab.events("checkpoint_committed")] == [1, 2, 12]


@pytest.mark.long
def test_checkpoints_by_time_and_retention_by_score(lab):
    script = lab.script("""
        import time, kit, outlast, torch.distributed as dist

        @outlast.elastic
        def train(state):
            while state.step < 5:
                dist.barrier()
                state.commit({"score": [3, 9, 1, 2, 4][state.step]}, checkpoint=state.rank == 1)
            while not state.done:
                done = [kit.allowed("end")]
                dist.broadcast_object_list(done)
                state.done = done[0]
                time.sleep(0.05)
                state.commit()

        train(outlast.State(done=False))
    """)
    run = lab.start(*TWO, "--checkpoint-every", "8s", "--keep", 1, "--score", "score:max", script)
    lab.wait_for_events("checkpoint_committed", 6)
    lab.allow("end")
    run.exits()
    steps = [event["step"] for event in lab.events("checkpoint_committed")]
    assert steps[:5] == [1, 2, 3, 4, 5]
    assert lab.checkpoints() == [f"step-{step:08d}" for step in (2, *steps[-2:])]


def test_non_finite_weights_are_flagged_evict_nothing_and_are_not_resumed(lab):
    command = [*TWO, "--keep", 1, *trainer(save_at=list(range(2, 13, 2)), nan_at=5)]
    assert "its weights are not finite" in lab.run(*command).output
    assert lab.checkpoints() == ["step-00000002", "step-00000004", "step-00000012"]
    with pytest.warns(UserWarning, match="not finite"):
        assert outlast.load(lab.run_dir)["step"] == 4
    (lab.folder / "notes.jsonl").unlink()
    lab.run("--reopen", *command)
    assert lab.notes("entered")[0]["step"] == 4
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert lab.checkpoints() == ["step-00000010", "step-00000012"]


def test_on_a_full_disk_training_goes_on_loudly_and_the_run_does_not_exit_0(lab):
    need_namespaces("--mount")
    lab.run_dir.mkdir()
    mount = (
        f"mount -t tmpfs -o size=1m none {lab.run_dir} && mount -t tmpfs -o size=64k none /dev/shm"
    )
    prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'{mount} && "$@"; e=$?; cp -r run after; exit $e',
        "-",
    ]
    run = lab.start(*TWO, *trainer(save_at=[2, 4, 6], pause_at=3), prefix=prefix)
    lab.wait_for_notes("paused", 2)
    filler = f"/proc/{run.pid}/root{lab.run_dir}/filler"
    assert (
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}"], capture_output=True).returncode == 1
    )
    lab.allow("go")
    run.exits(1)
    assert len([line for line in run.said if "WARNING" in line and "No space left" in line]) >= 3
    assert "its last checkpoint failed" in run.said[-1]
    assert [note["saved"] for note in lab.notes("step", rank=0)[1:6:2]] == [True, False, False]
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert outlast.load(lab.folder / "after")["step"] == 2


@pytest.mark.long
def test_with_too_little_memory_it_says_how_much_it_needs_and_writes_directly(lab):
    short = """
        import sys
        if sys.orig_argv[1:3] == ["-m", "outlast"]:
            from outlast.agent import memory
            memory.available_bytes = lambda: 0
    """
    faults = [["forward", 7, rank, "meet"] for rank in range(2)]
    run = lab.run(*TWO, *trainer(save_at=[5], faults=faults), env=with_site(lab, short))
    assert run.output.count("snapshots need 2 x") == 1
    assert lab.checkpoints() == ["step-00000005", "step-00000012"]
    assert result(lab)["digest"] == undisturbed(2)["digest"]


@pytest.mark.long
def test_a_node_holds_two_copies_of_the_state_however_many_ranks_it_has(lab):
    command = trainer(width=1500, pause_at=6, steps=7, save_at=[5], micro=None)
    run = lab.start("--nproc-per-node", 3, "--snapshot-every", 1, *command)
    lab.wait_for_notes("paused", 3)
    state_bytes = lab.events("checkpoint_committed")[0]["size_bytes"]
    assert 1 <= state_bytes / (3 * 4 * 1500**2) < 1.05
    links = Path(f"/proc/{run.pid}/fd").iterdir()
    buffers = [link.stat() for link in links if "snapshot" in str(link.resolve())]
    held = sum({buffer.st_ino: buffer.st_size for buffer in buffers}.values())
    lab.allow("go")
    run.exits()
    assert state_bytes < held < 2.05 * state_bytes


def test_a_second_job_on_a_run_folder_is_refused_and_a_killed_ones_is_free_at_once(lab):
    script = lab.script("import kit; kit.note('up'); kit.wait_for('end')")
    first = lab.start("--node-timeout", "1h", script)
    lab.wait_for_notes("up")
    assert f"in use by another job (pid {first.pid}" in lab.run(script, code=2).output
    first.signal(signal.SIGKILL)
    first.exits(-9)
    lab.allow("end")
    lab.run(script)
    assert len(lab.notes("up")) == 2


def test_per_rank_fields_stay_with_their_rank_through_a_kill_and_a_resume(lab):
    script = lab.script("""
        import os, sys, kit, outlast, torch, torch.distributed as dist

        @outlast.elastic
        def train(state):
            while state.step < int(sys.argv[1]):
                state.own += state.rank + 1
                dist.barrier()
                if state.step == 2 and state.rank == 1 and kit.once("kill"):
                    kit.die()
                dist.barrier()
                state.commit(checkpoint=True)

        train(outlast.State(own=outlast.PerRank(torch.tensor(100 * int(os.environ["RANK"])))))
    """)
    lab.run(*TWO, script, 4)
    assert lab.notes("fault")
    assert outlast.load(lab.run_dir)["own"] == [4, 108]
    lab.run("--reopen", "--nproc-per-node", 3, script, 5)
    assert outlast.load(lab.run_dir)["own"] == [5, 110, 203]


@pytest.mark.long
def test_a_run_in_s3_resumes_deletes_and_outlasts_failing_uploads(lab):
    bucket = Bucket(lab)
    url, options = "s3://runs/one", {"prefix": bucket.prefix, "env": bucket.environment}
    big = {"width": 2100, "micro": None, "steps": 6}  # A shard needs several parts.
    command = [*TWO, "--keep", 1, "--max-restarts", 0]
    dies = trainer(save_at=[1, 2, 3], faults=[["forward", 3, 0]], **big)
    lab.run(*command, *dies, code=1, run_dir=url, **options)
    assert bucket.folders("one/checkpoints") == ["step-00000002", "step-00000003"]
    bucket.call("obstore.put(store, 'one/checkpoints/step-00000003/outlast.json', b'damaged')")
    run = lab.start(*command, *trainer(save_at=[3, 4], pause_at=3, **big), run_dir=url, **options)
    lab.wait_for_notes("paused", 2)
    assert "in use by another job" in lab.run(*dies, code=2, run_dir=url, **options).output
    lab.allow("go")
    assert f"{url}/checkpoints/step-00000003/outlast.json is damaged" in run.exits().output
    assert result(lab)["digest"] == undisturbed(2, **big)["digest"]
    assert "WARNING: no checkpoint of step 4" in run.output
    assert bucket.folders("one/checkpoints") == [
        "step-00000003",
        "step-00000003.2",
        "step-00000006",
    ]
    assert bucket.call(f"print(outlast.load({url!r})['step'])") == "6"
    assert "run_ended" in bucket.call(
        "print(bytes(obstore.get(store, 'one/events.jsonl').bytes()))"
    )
    bucket.close()


def test_a_copy_that_training_waits_for_is_whole_and_checked_on_both_its_threads(lab):
    script = """
        import torch, outlast
        values = {f"p{n}": torch.arange(2.0**17) + n for n in range(128)}

        @outlast.elastic(guard=outlast.Guard(nonfinite="ignore"))
        def train(state):
            weights = list(state.model.values())
            last = [weight[-1].item() for weight in weights]
            for poisoned in (None, 60, 61, 62, 63, None):
                for n in range(60, 64):
                    weights[n].data[-1] = torch.nan if n == poisoned else last[n]
                state.commit(checkpoint=True)

        train(outlast.State(model=torch.nn.ParameterDict(values)))
    """
    lab.run(lab.script(script))
    flags = [event["finite"] for event in lab.events("checkpoint_committed")]
    assert flags == [True, False, False, False, False, True]
    saved = outlast.load(lab.run_dir)["model"]
    assert all(saved[f"p{n}"].equal(torch.arange(2.0**17) + n) for n in range(128))


def test_load_says_why_it_finds_no_checkpoint(lab):
    lab.run("--no-python", "true")
    for path, why in {
        "absent": "not exist",
        ".": "no run folder",
        "run": "no checkpoint yet",
    }.items():
        with pytest.raises(outlast.CheckpointError, match=why):
            outlast.load(lab.folder / path)
