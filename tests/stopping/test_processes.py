"""``outlast stop --pid``: jobs that know nothing of Outlast, and every exit code."""

import json
import os
import shlex
import signal
import sys
import time
from types import SimpleNamespace

import pytest

import outlast
from outlast.stopping import foreign
from outlast.verification import series
from support.needs import need, need_program
from support.runs import is_alive, wait_until
from support.saves import SAVER, launcher, plant, start_stop


def launch(lab, size, *habits, **options):
    job = lab.spawn(*launcher(size, *habits), **options)
    lab.wait_for_notes("up", size)
    return job


def pids(lab, what="up"):
    return sorted(note["pid"] for note in lab.notes(what))


def finish(lab, job):
    lab.allow("saved")
    lab.allow("end")
    job.exits()


def shell(lab, line, **options):
    return lab.spawn("bash", "-c", line, **options)


def test_only_the_workers_are_signalled_and_the_new_checkpoint_is_verified(lab):
    plant(lab.folder / "saves/step-10")
    job = launch(lab, 2, "slow")
    stop = start_stop(lab, "--pid", job.pid, "--signal", "sigUsr2", "--checkpoint-dir", "saves")
    lab.wait_for_notes("signalled", 2, name="SIGUSR2")
    stop.wait_for("2 of 2 workers left")
    lab.allow("saved")
    output = stop.exits().output
    job.exits(0)
    assert len(lab.notes("saved", loader_lives=True)) == 2
    assert "the newest checkpoint is" in output
    assert "saves/step-20 (step 20) verifies" in output


def test_json_goes_alone_to_standard_output(lab):
    job = launch(lab, 1)
    with open(lab.folder / "out.json", "w") as out:
        start_stop(lab, "--pid", job.pid, "--checkpoint-dir", "saves", "--json", stdout=out).exits()
    found = json.loads((lab.folder / "out.json").read_text())
    assert (found["outcome"], found["step"], found["signalled"]) == ("stopped", 20, pids(lab))
    assert found["verification"]["good"]


def test_with_no_folder_it_says_that_nothing_was_proven(lab):
    found = outlast.stop(pid=launch(lab, 1).pid, signal=signal.SIGINT)
    assert (found.exit_code, found.checkpoint) == (0, None)
    assert "nothing was proven" in found.message
    assert lab.notes("signalled", name="SIGINT")


def test_it_waits_for_workers_that_have_yet_to_start(lab):
    job = lab.spawn(*launcher(2), env={"LATE": "1"})
    stop = start_stop(lab, "--pid", job.pid, "--workers", 2, "--checkpoint-dir", "saves")
    stop.wait_for("found 0 workers")
    lab.allow("launch")
    stop.exits()
    assert len(lab.notes("saved")) == 2


@pytest.mark.parametrize("form", ["above", "between", "unranked"])
def test_workers_are_found_past_shells_and_without_ranks(lab, form):
    command = [str(word) for word in launcher(2)]
    if form == "above":
        job = shell(lab, f"{shlex.join(command)} | cat; true")
    elif form == "between":
        job = lab.spawn(*command[:3], "bash", "-c", f"{shlex.join(command[3:])} | cat; true")
    else:
        job = lab.spawn(*command, env={"UNRANKED": "1"})
    lab.wait_for_notes("up", 2)
    found = outlast.stop(pid=job.pid, checkpoint_dir=lab.folder / "saves")
    assert (found.exit_code, sorted(found.signalled)) == (0, pids(lab))
    assert len(lab.notes("saved", loader_lives=True)) == 2
    job.exits(0)


def test_a_worker_that_is_named_itself_is_signalled_and_not_its_loader(lab):
    job = launch(lab, 1)
    found = outlast.stop(pid=pids(lab)[0], checkpoint_dir=lab.folder / "saves")
    assert (found.step, list(found.signalled)) == (20, pids(lab))
    assert lab.notes("saved", loader_lives=True)
    job.exits()


def test_match_chooses_among_the_launchers_children(lab):
    python = f"{sys.executable} {SAVER}"
    job = shell(lab, f"RANK=0 {python} train & RANK=1 {python} serve & wait")
    lab.wait_for_notes("up", 2)
    found = outlast.stop(pid=job.pid, match="saver.py tr", timeout=0)
    assert list(found.signalled) == [lab.notes("up", argv=["train"])[0]["pid"]]
    finish(lab, job)


def test_workers_that_the_launcher_starts_again_are_stopped_too(lab):
    job = launch(lab, 1, "failing", env={"RESTARTS": "1"})
    found = outlast.stop(pid=job.pid, checkpoint_dir=lab.folder / "saves")
    assert (found.exit_code, len(found.signalled), len(lab.notes("saved"))) == (0, 2, 2)


def test_a_tracker_that_is_briefly_empty_is_waited_for(lab, monkeypatch):
    tracker = lab.folder / "saves/latest_checkpointed_iteration.txt"
    for step in (10, 30):  # The job's own step-20 is in no folder that the tracker can name.
        plant(lab.folder / f"saves/iter_{step:07d}")
    tracker.write_text("10")
    job = launch(lab, 1, "forgetful", "slow")
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: tracker.write_text("30"))
    monkeypatch.setattr(series, "time", clock)

    def progress(line):
        if line.startswith("sent"):
            tracker.write_text("")
            lab.allow("saved")

    found = outlast.stop(pid=job.pid, checkpoint_dir=tracker.parent, progress=progress)
    assert found.verification.path.endswith("iter_0000030")
    assert "latest_checkpointed_iteration.txt names iter_0000030" in found.verification.checks


@pytest.mark.parametrize("earlier", ["step-20", "step-50"])
def test_a_checkpoint_is_new_also_over_or_below_a_half_written_one(lab, earlier):
    plant(lab.folder / "saves" / earlier, whole=False)
    found = outlast.stop(pid=launch(lab, 1).pid, checkpoint_dir=lab.folder / "saves")
    assert found.checkpoint == str(lab.folder / "saves/step-20")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"pid": 0}, "--pid: '0' is not"),
        ({"pid": 1, "container": "a"}, "cannot be used together"),
        ({"signal": "KILL"}, "INT, TERM, USR1 or USR2"),
        ({"timeout": float("nan")}, "--timeout: 'nan' is not a time"),
        ({"kill_after": -1}, "--kill-after"),
        ({"match": "("}, "regular expression"),
        ({"workers": 0}, "--workers"),
        ({"no_checkpoint": True, "checkpoint_dir": "a"}, "cannot be used together"),
        ({"checkpoint_dir": __file__}, "is not a folder"),
    ],
)
def test_bad_arguments_are_named(lab, arguments, complaint):
    gone = lab.spawn("true").exits().pid
    with pytest.raises(outlast.UsageError, match=complaint):
        outlast.stop(**{"pid": gone} | arguments)


def test_2_bad_usage(lab):
    assert "does not exist" in start_stop(lab, "no-such-run").exits(2).output


def test_3_not_running(lab):
    gone = lab.spawn("true").exits().pid
    assert "is not running" in start_stop(lab, "--pid", gone).exits(3).output


def test_4_it_exits_before_its_workers_are_ready(lab):
    job = lab.spawn(*launcher(0), env={"LATE": "1"})
    found = outlast.stop(pid=job.pid, progress=lambda _: lab.allow("launch"))
    assert (found.exit_code, found.signalled) == (4, ())
    job.exits(0)


@pytest.mark.parametrize(("wanted", "patience"), [(1, 600), (3, 0.2)])
def test_5_the_wrong_number_of_workers_prints_the_tree(lab, wanted, patience):
    job = launch(lab, 2, "\x1b[2J")
    flags = ["--workers", wanted, "--discovery-timeout", patience]
    output = start_stop(lab, "--pid", job.pid, *flags).exits(5).output
    assert f"found 2 workers, and there should be {wanted}" in output
    for note in lab.notes("up"):
        assert f"\n    {note['pid']} " in output
        assert f"\n      {note['loader']} " in output
    assert "\x1b" not in output
    assert not lab.notes("signalled")
    finish(lab, job)


def test_5_a_process_above_two_jobs_stops_neither(lab):
    line = shlex.join(map(str, launcher(1)))
    job = shell(lab, f"{line} & {line} & wait")
    lab.wait_for_notes("up", 2)
    found = outlast.stop(pid=job.pid)
    assert (found.exit_code, found.signalled) == (5, ())
    assert "of 2 launchers" in found.message
    finish(lab, job)


def test_a_lone_script_is_signalled_and_not_its_data_loaders(lab):
    script = """
        import signal, sys, time, kit, saver, torch
        signal.signal(signal.SIGTERM, lambda *_: (saver.write(3), sys.exit(0)))
        for batch in torch.utils.data.DataLoader(
            range(10**6), num_workers=2, multiprocessing_context="fork"
        ):
            if batch == 1:  # Both loaders have begun.
                kit.note("up")
            time.sleep(0.05)
    """
    job = lab.spawn(sys.executable, lab.script(script))
    lab.wait_for_notes("up")
    found = outlast.stop(pid=job.pid, checkpoint_dir=lab.folder / "saves")
    assert (found.step, found.signalled) == (3, (job.pid,))
    job.exits(0)


def test_6_at_the_timeout_nothing_is_killed(lab):
    job = launch(lab, 1, "slow")
    found = outlast.stop(pid=job.pid, timeout=0.3)
    assert (found.exit_code, found.killed) == (6, False)
    assert "A save may be under way" in found.message
    finish(lab, job)
    assert lab.notes("saved", loader_lives=True)


@pytest.mark.parametrize(("habit", "code"), [("forgetful", 7), ("torn", 8)])
def test_7_no_new_checkpoint_and_8_a_damaged_one(lab, habit, code):
    good = plant(lab.folder / "saves/step-10")
    stop = start_stop(lab, "--pid", launch(lab, 1, habit).pid, "--checkpoint-dir", "saves")
    assert good in stop.exits(code).output.split("sent SIGTERM")[1]
    assert ("step-20/model.safetensors" in stop.output) == (habit == "torn")


def test_no_checkpoint_expects_none(lab):
    assert outlast.stop(pid=launch(lab, 1, "forgetful").pid, no_checkpoint=True).exit_code == 0


def test_9_processes_that_outlive_their_launcher_are_reported_and_left(lab, monkeypatch):
    monkeypatch.setattr(foreign, "_LINGER_S", 0.2)
    found = outlast.stop(pid=launch(lab, 1, "untidy").pid)
    loader = lab.notes("up")[0]["loader"]
    assert (found.exit_code, found.survivors) == (9, (loader,))
    assert is_alive(loader)
    os.kill(loader, signal.SIGKILL)


def test_9_a_process_that_cannot_be_killed_is_reported(lab):
    need(os.geteuid() == 0, "root")
    setpriv = need_program("setpriv", "util-linux")
    stranger = f"{setpriv} --reuid 65534 sleep 1000"
    job = shell(lab, f"{stranger} & RANK=0 {sys.executable} {SAVER}; wait", start_new_session=True)
    lab.wait_for_notes("up")
    (sleeper,) = wait_until(lambda: [p for p in job.descendants() if p.name() == "sleep"], "sleep")
    weak = [setpriv, "--bounding-set", "-kill"]
    stop = start_stop(lab, "--pid", job.pid, "--kill-after", 0.5, prefix=weak)
    assert f"have survived SIGKILL: {sleeper.pid} (sleep)" in stop.exits(9).output
    job.exits(-9)
    refusal = start_stop(lab, "--pid", sleeper.pid, prefix=weak).exits(2)
    assert "you may not signal" in refusal.output
    sleeper.kill()


@pytest.mark.parametrize(("habit", "code"), [("slow", 6), ("stubborn", 0)])
def test_kill_after_ends_the_tree_and_the_orphans_of_its_groups(lab, habit, code):
    line = shlex.join(map(str, launcher(2, habit, "orphan")))
    job = shell(lab, f"(sleep 1000 & echo $! > pid); {line}; true", start_new_session=True)
    bystander = lab.spawn("sleep", 1000)
    lab.wait_for_notes("up", 2)
    orphans = [note["pid"] for note in lab.wait_for_notes("orphan", 2)]
    orphans.append(int((lab.folder / "pid").read_text()))
    wait_until(lambda: not set(orphans) & {p.pid for p in job.descendants()}, "their parents' exit")
    tree = [process.pid for process in job.descendants()]

    def progress(line):
        if line.startswith("sent") and habit == "stubborn":  # The time runs once this returns.
            lab.wait_for_notes("saved", 2)

    saves = lab.folder / "saves"
    found = outlast.stop(pid=job.pid, kill_after=1.5, checkpoint_dir=saves, progress=progress)
    assert (found.exit_code, found.killed, found.survivors) == (code, True, ())
    assert not any(map(is_alive, tree + orphans))
    job.exits(-9)
    bystander.signal(signal.SIGTERM)
    bystander.exits(-signal.SIGTERM)


def test_kill_after_spares_the_script_that_started_the_job_and_its_other_children(lab):
    line = shlex.join(map(str, launcher(1, "slow")))
    script = f"{line} & echo $! > pid; sleep 1000 & echo started"
    script += "; until [ -e end.flag ]; do sleep 0.02; done"
    parent = shell(lab, f"{script}; kill $!", start_new_session=True)
    parent.wait_for("started")
    lab.wait_for_notes("up")
    found = outlast.stop(pid=int((lab.folder / "pid").read_text()), kill_after=0.3)
    assert (found.exit_code, found.killed) == (6, True)
    lab.allow("end")
    parent.exits(0)  # Its `kill` found the other child alive.
