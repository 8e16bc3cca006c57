"""Things that real training loops do, and that a recovery must not get wrong."""

import signal

import pytest
import torch

import outlast
from support.runs import SCRIPTS

LOOP = SCRIPTS / "loop_habits.py"


def final(lab):
    results = lab.notes("result")
    assert len({result["weights"] for result in results}) == 1, lab.consoles()
    (lab.folder / "notes.jsonl").unlink()
    return {result["rank"]: (result["weights"], result["own"]) for result in results}


@pytest.mark.parametrize(
    ("habit", "fault"),
    [
        ("swallow", "forward"),
        ("skip", "forward"),
        ("swap", "evaluation"),
        ("unfreeze", "forward"),
        ("own", "forward"),
        ("own", "raise"),
    ],
)
@pytest.mark.long
def test_a_failure_changes_nothing_in_a_loop_with_this_habit(lab, habit, fault):
    lab.run("--nproc-per-node", 3, LOOP, habit, "none", run_dir="calm")
    expected = final(lab)
    lab.run("--nproc-per-node", 3, "--snapshot-every", 4, LOOP, habit, fault)
    assert len(lab.notes("fault")) == 1
    assert final(lab) == expected


def test_what_follows_a_commit_is_kept_through_a_stop_and_in_the_last_checkpoint(lab):
    command = ["--nproc-per-node", 2, LOOP, "afterwards", "pause"]
    run = lab.start(*command)
    lab.wait_for_notes("paused", 2)
    run.signal(signal.SIGTERM)
    lab.wait_for_events("stop_requested")
    lab.allow("go")
    run.exits(75)
    lab.run(*command)
    saved = outlast.load(lab.run_dir)
    assert saved["evaluated"] == 12 * 3
    assert not any(map(torch.count_nonzero, saved["model"].values()))
    assert not list(lab.run_dir.glob("aside/*"))


def test_a_checkpoint_that_a_death_interrupts_is_taken_at_the_regroup(lab):
    lab.run("--nproc-per-node", 3, LOOP, "save", "commit")
    assert lab.notes("fault")
    assert "step-00000007" in lab.checkpoints()


@pytest.mark.long
def test_a_read_error_ends_the_run_and_writes_no_checkpoint_off(lab):
    command = ["--reopen", LOOP, "save", "none"]
    lab.run(*command)
    manifest = lab.run_dir / "checkpoints/step-00000012/outlast.json"
    good = manifest.rename(lab.folder / "good")
    manifest.symlink_to("/proc/self/mem")  # Reading its start fails with EIO.
    assert "cannot be read: Input/output error" in lab.run(*command, code=1).said[-1]
    good.replace(manifest)
    assert "checkpoint of step 12" in lab.run(*command).output


def test_a_stop_lets_the_code_after_the_function_finish(lab):
    script = lab.script("""
        import kit, outlast
        outlast.elastic(lambda state: state.commit())(outlast.State())
        kit.note("exporting")
        kit.wait_for("exported")
        kit.note("exported")
    """)
    run = lab.start("--shutdown-timeout", "1h", script)
    lab.wait_for_notes("exporting")
    run.signal(signal.SIGTERM)
    run.wait_for("SIGTERM received")
    lab.allow("exported")
    run.exits(0)
    assert lab.notes("exported")
