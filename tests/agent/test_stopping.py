"""A stop reaches the workers alone, gives them their grace, and ends with a checkpoint."""

import os
import signal
import sys

import pytest

from support.runs import free_port
from support.training import result, trainer, undisturbed

SAVER = """
    import os, signal, sys, time, kit

    def save(number, _):
        kit.note("signalled", name=signal.Signals(number).name, size=os.environ["WORLD_SIZE"])
        kit.wait_for("saved")
        kit.note("saved", loader_lives=os.waitpid(loader, os.WNOHANG)[0] == 0)
        sys.exit(0)

    loader = os.fork()
    if loader == 0:
        kit.sleep_for_ever()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, save)
    kit.note("up", size=os.environ["WORLD_SIZE"])
    kit.wait_for("end")
"""


@pytest.mark.parametrize(
    ("sent", "flags", "received"),
    [
        ("SIGTERM", [], "SIGTERM"),
        ("SIGINT", [], "SIGINT"),
        ("SIGHUP", ["--stop-signal", "usr2"], "SIGUSR2"),
    ],
)
def test_a_stop_signal_reaches_the_workers_and_not_their_loaders(lab, sent, flags, received):
    script = lab.script(SAVER)
    run = lab.start("--nproc-per-node", 2, "--failure-grace", 0, *flags, script, process_group=0)
    lab.wait_for_notes("up", 2)
    os.killpg(run.pid, signal.Signals[sent])  # As a terminal does.
    lab.wait_for_notes("signalled", 2, name=received)
    lab.allow("saved")
    run.exits(75)
    assert len(lab.notes("saved", loader_lives=True)) == 2


def test_a_worker_is_killed_only_when_its_grace_is_over_and_that_is_said(lab):
    run = lab.start("--shutdown-timeout", 1, lab.script(SAVER))
    lab.wait_for_notes("up")
    run.signal(signal.SIGTERM)
    assert "had not exited after its grace time" in run.exits(75).output
    asked, ended = (lab.events(name)[0]["time"] for name in ("stop_requested", "run_ended"))
    assert ended - asked > 0.9


def test_a_second_ctrl_c_kills(lab):
    run = lab.start(lab.script(SAVER))
    lab.wait_for_notes("up")
    run.signal(signal.SIGINT)
    lab.wait_for_notes("signalled")
    run.signal(signal.SIGINT)
    run.exits(75)
    assert not lab.notes("saved")


def test_a_resize_gives_plain_workers_the_shutdown_grace_and_costs_no_restart(lab):
    flags = f"--nnodes 1:2 --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf last_call_timeout=0"
    command = [*flags.split(), "--failure-grace", 0, lab.script(SAVER)]
    first = lab.start(*command)
    lab.wait_for_notes("up", size="1")
    second = lab.start(*command)
    lab.wait_for_notes("signalled", size="1")
    lab.allow("saved")
    lab.wait_for_notes("up", 2, size="2")
    assert lab.notes("saved", loader_lives=True)
    lab.allow("end")
    first.exits()
    second.exits()


@pytest.mark.parametrize(
    "target", [pytest.param("launcher", marks=pytest.mark.long), "every process"]
)
def test_a_stopped_elastic_run_saves_one_step_and_resumes_to_the_same_weights(lab, target):
    command = ["--nproc-per-node", 2, *trainer(slow=1, loaders=1, pause_at=2)]
    run = lab.start(*command)
    lab.wait_for_notes("paused", 2)
    for process in run.descendants() if target == "every process" else []:
        process.terminate()
    run.signal(signal.SIGTERM)
    lab.wait_for_events("stop_requested")
    lab.allow("go")
    run.exits(75)
    last = max(note["step"] for note in lab.notes("step"))
    assert len(lab.notes("step", step=last)) == 2
    assert lab.checkpoints() == [f"step-{last:08d}"]
    assert f"resumes from step-{last:08d}" in run.output
    assert not lab.events("worker_failed")
    assert not lab.events("step_raised")
    lab.allow("hurry")
    lab.run(*command)
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert len(lab.notes("step")) == 2 * 12


def test_a_stop_saves_although_a_rank_dies_during_it(lab):
    run = lab.start("--nproc-per-node", 3, *trainer(pause_at=3, faults=[["backward", 3, 0]]))
    lab.wait_for_notes("paused", 3)
    run.signal(signal.SIGUSR1)
    lab.wait_for_events("stop_requested")
    lab.allow("go")
    run.exits(75)
    assert lab.notes("fault")
    assert lab.checkpoints() == ["step-00000003"]


def test_when_no_step_ends_within_the_grace_the_last_commit_is_saved(lab):
    flags = ["--nproc-per-node", 2, "--snapshot-every", 2, "--shutdown-timeout", 10]
    run = lab.start(*flags, *trainer(pause_at=5))
    paused = lab.wait_for_notes("paused", 2)
    run.signal(signal.SIGTERM)
    lab.wait_for_events("checkpoint_committed")
    for note in paused:  # The grace would end the same way, only later.
        os.kill(note["pid"], signal.SIGKILL)
    run.exits(75)
    assert lab.checkpoints() == ["step-00000005"]


@pytest.mark.parametrize("sent", ["SIGTERM", "SIGINT"])
def test_a_stop_reaches_a_worker_behind_a_shell_and_spares_its_loader(lab, sent):
    run = lab.start("--no-python", "bash", "-c", f"{sys.executable} {lab.script(SAVER)}; true")
    lab.wait_for_notes("up")
    run.signal(signal.Signals[sent])
    lab.wait_for_notes("signalled", name=sent)
    lab.allow("saved")
    run.exits(75)
    assert lab.notes("saved", loader_lives=True)


def test_a_crash_while_saving_is_told(lab):
    run = lab.start("-r", 3, lab.script(SAVER.replace('kit.wait_for("saved")', "1 / 0")))
    lab.wait_for_notes("up")
    run.signal(signal.SIGTERM)
    assert "ZeroDivisionError: division by zero; it was being stopped" in run.exits(75).output


def test_a_signal_during_the_launchers_exit_leaves_its_exit_code(lab):
    code = """
        import atexit, os, signal, sys
        from outlast.cli.main import main
        atexit.register(lambda: os.kill(os.getpid(), signal.SIGTERM) or print("signalled"))
        sys.exit(main())
    """
    run = lab.spawn(sys.executable, lab.script(code), "run", "--no-python", "true")
    assert "signalled" in run.exits(0).output
