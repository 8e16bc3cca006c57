"""A live run whose folder is moved, deleted, linked elsewhere, or slow to take its lease."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import outlast
from support.environments.bucket import Bucket
from support.environments.cluster import numbers
from support.runs import SCRIPTS

COUNTER = SCRIPTS / "no_torch/counter.py"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("fate", ["moved", pytest.param("deleted", marks=pytest.mark.long)])
def test_a_run_whose_path_another_has_taken_ends_and_leaves_that_one_alone(lab, fate):
    script = lab.script("""
        import pathlib, sys, kit
        from outlast import train
        (saved := pathlib.Path(sys.argv[1])).mkdir()
        (saved / "who").write_text(sys.argv[1])
        for step in range(4):
            if step == 2 and sys.argv[1] == "first":
                kit.wait_for("go")
                kit.note("reporting")
            train.report({}, train.Checkpoint(saved), f"step-{step}")
    """)
    first = lab.start("--keep", 2, script, "first")
    lab.wait_for_events("checkpoint_committed", 2)
    first.signal(signal.SIGSTOP)  # So that it finds the other run there, and not just nothing.
    lab.run_dir.rename(lab.folder / "moved")
    if fate == "deleted":
        shutil.rmtree(lab.folder / "moved")
    lab.run(script, "second")
    theirs = contents(lab.run_dir)
    lab.allow("go")
    lab.wait_for_notes("reporting")
    first.signal(signal.SIGCONT)
    assert f"the run folder {lab.run_dir} has been {fate}" in first.exits(1).said[-1]
    assert "The same --run-dir" not in first.output
    assert contents(lab.run_dir) == theirs


def test_an_elastic_run_whose_folder_is_moved_saves_there_and_loses_no_step(lab):
    command, moved = numbers(last=4010, slow=0.05), lab.folder / "moved"
    run = lab.start(*command)
    lab.wait_for_notes("took", 3)
    lab.run_dir.rename(moved)
    said = run.exits(1).said
    assert f"WARNING: the run folder {lab.run_dir} has been moved to {moved}: ending" in run.output
    step = outlast.load(moved)["step"]
    assert step >= lab.notes("took")[-1]["step"]
    assert said[-1].endswith(f"With that as --run-dir, it resumes from step-{step:08d}.")
    assert not lab.run_dir.exists()


@pytest.mark.long
def test_all_nodes_save_into_a_folder_that_is_moved(cluster, lab):
    cluster.start("ab", "1:2", *numbers(last=4010, slow=0.05))
    lab.wait_for_notes("took", 6)
    lab.run_dir.rename(lab.folder / "moved")
    cluster.exit("ab", 1)
    assert all("has been moved" in node.said[-1] for node in cluster.nodes.values())
    assert outlast.load(lab.folder / "moved")["step"] >= lab.notes("took")[-1]["step"]
    assert not lab.run_dir.exists()


@pytest.mark.long
def test_a_run_whose_objects_are_deleted_ends(lab):
    bucket = Bucket(lab)
    options = {"prefix": bucket.prefix, "env": bucket.environment, "run_dir": "s3://runs/one"}
    run = lab.start(*numbers(last=4010, slow=0.5), **options)
    lab.wait_for_notes("took")
    bucket.call(
        "[obstore.delete(store, item['path']) for item in obstore.list(store, 'one').collect()]"
    )
    assert "s3://runs/one has been deleted" in run.exits(1).said[-1]
    assert not bucket.folders("one/checkpoints")
    bucket.close()


def test_a_plain_script_outlives_the_folder_of_its_logs(lab):
    run = lab.start("--node-timeout", "1h", COUNTER, "plain", "one")
    lab.wait_for_notes("began")
    lab.run_dir.rename(lab.folder / "doomed")
    shutil.rmtree(lab.folder / "doomed", ignore_errors=True)
    run.wait_for(f"WARNING: the run folder {lab.run_dir} has been deleted")
    lab.allow("one-end")
    assert run.exits().said[-1] == "finished"
    assert not lab.run_dir.exists()


@pytest.fixture
def elsewhere(lab):
    """The run's ``checkpoints/`` is a link to another file system."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != os.stat(lab.folder).st_dev
        lab.run_dir.mkdir()
        (lab.run_dir / "checkpoints").symlink_to(folder)
        yield Path(folder)


def test_checkpoints_may_be_a_link_to_another_file_system(lab, elsewhere):
    run = lab.run("--keep", 2, *numbers(checkpoint=True))
    assert "WARNING" not in run.output
    assert sorted(os.listdir(elsewhere)) == ["step-00000004", "step-00000005"]
    assert outlast.load(lab.run_dir)["total"] == 410
    assert outlast.verify(lab.run_dir).good


def test_reports_resume_through_a_link_but_not_from_a_copy_that_shares_it(lab, elsewhere):
    command = ["--keep", 1, COUNTER, "report", "one"]
    run = lab.start(*command)
    lab.wait_for_events("checkpoint_committed", 3)
    run.signal(signal.SIGTERM)
    assert "WARNING" not in run.exits(75).output
    (kept,) = os.listdir(elsewhere)
    copy = shutil.copytree(lab.run_dir, lab.folder / "copy", symlinks=True)
    assert "each would delete the other's" in lab.run(*command, run_dir=copy, code=2).output
    shutil.rmtree(lab.run_dir)
    assert f"resuming from {kept}" in lab.run(*command, run_dir=copy).output
    assert len(os.listdir(elsewhere)) == 1


def test_a_link_that_leads_nowhere_is_refused_at_once(lab):
    lab.run_dir.mkdir()
    (lab.run_dir / "checkpoints").symlink_to(lab.folder / "unmounted")
    assert "unmounted, which is not there" in lab.run(COUNTER, "report", "one", code=2).output
    assert not lab.notes("began")


def test_after_a_clean_drain_storage_may_be_away_for_longer_than_a_lease(cluster, lab):
    script = lab.script("""
        import os, time, kit
        while not kit.allowed("end"):
            kit.note("second", size=int(os.environ["WORLD_SIZE"]))
            time.sleep(1)
    """)
    cluster.start("abc", "2:3", "--node-timeout", 6, script)
    lab.wait_for_notes("second", 3, size=3)
    cluster.nodes["c"].signal(signal.SIGTERM)
    cluster.exit("c", 75)
    lab.wait_for_notes("second", size=2)
    shutil.move(lab.run_dir / "leases", lab.folder / "leases")
    (lab.run_dir / "leases").touch()  # No renewal can succeed now.
    lab.wait_for_notes("second", len(lab.notes("second", size=2, rank=0)) + 8, size=2, rank=0)
    lab.allow("end")
    cluster.exit("ab")
    assert "no longer the coordinator" not in cluster.nodes["a"].output

    assert len(lab.events("run_started")) == 1
