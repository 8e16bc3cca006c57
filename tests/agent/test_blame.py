"""The last screen names the real cause, and a hang names the rank that the others wait for."""

import re
import signal
import socket
import sys
import time

import psutil
import pytest

JOB = """
    import os, re, signal, sys, time
    import kit, torch, torch.distributed as dist

    def culprit_is_here():
        kit.note("fault")
        {fault}

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    dist.init_process_group("gloo")
    model = torch.nn.Linear(2, 2)
    {wrap}
    for step in range(5):
        dist.all_reduce(torch.ones(1))
        loss = model(torch.ones(2)).sum()
        if step == 3 and dist.get_rank() == 2 and attempt <= {attempts} - 1:
            culprit_is_here()
        loss.backward()
    kit.note("done")
    dist.destroy_process_group()
    os._exit(0)  # On a busy machine, torch takes longer to unload than these hang timeouts.
"""
DDP = "model = torch.nn.parallel.DistributedDataParallel(model)"
HANGS = {
    "sleeping": "time.sleep(1000)",
    "keeping the GIL": "re.match('(a+)+$', 'a' * 80 + 'b')",
    "stopped": "os.kill(os.getpid(), signal.SIGSTOP)",
}


def job(lab, fault, attempts=1, wrap=""):
    script = lab.script(JOB.format(fault=fault, attempts=attempts, wrap=wrap))
    return "--nproc-per-node", 4, script


def last_screen(run):
    return run.output.rpartition("outlast: ")[2]


def test_an_exception_is_named_with_its_rank_host_and_traceback(lab):
    screen = last_screen(lab.run(*job(lab, "raise ValueError('bad \\x1b[2J batch')"), code=1))
    assert screen.startswith(
        f"rank 2 on {socket.gethostname()} failed with ValueError: bad \\x1b[2J"
    )
    assert "in culprit_is_here" in screen
    assert "Victims, which only lost their peer: ranks 0, 1, 3\n" in screen
    assert "gloo" not in screen
    assert "logs/rank-2.log" in screen


def test_a_signal_is_named_with_the_log_tail_and_no_guess_at_memory(lab):
    fault = "print('loading shard 7'); os.kill(os.getpid(), 9)"
    screen = last_screen(lab.run(*job(lab, fault, wrap=DDP), code=1))
    assert re.match(r"rank 2 on \S+ was killed by SIGKILL\n", screen)
    assert "loading shard 7" in screen
    assert "ranks 0, 1, 3" in screen
    assert "memory" not in screen.replace(str(lab.folder), "")


def test_the_rank_that_raised_first_is_the_cause_though_it_exits_last(lab):
    script = lab.script("""
        import atexit, fcntl, os, termios, time, kit
        from outlast.worker import link

        def linger():
            # Failures are ordered as the agent hears of them, so it must have read this one.
            while any(fcntl.ioctl(link.attach()._socket, termios.TIOCOUTQ, bytes(4))):
                time.sleep(0.005)
            kit.once("raised")
            kit.sleep_for_ever()

        if os.environ["RANK"] == "1":
            atexit.register(linger)
            raise KeyError("first")
        kit.wait_for("raised")
        raise ValueError("second")
    """)
    screen = last_screen(lab.run("--nproc-per-node", 2, script, code=1))
    assert re.match(r"rank 1 on \S+ failed with KeyError: 'first'", screen)


def test_after_restarts_the_original_failure_is_still_shown(lab):
    fault = "raise (OSError('port busy') if attempt else ValueError('the origin'))"
    screen = last_screen(lab.run("--max-restarts", 2, *job(lab, fault, attempts=9), code=1))
    assert len(lab.notes("fault")) == 3
    assert "OSError: port busy" in screen
    assert "all 2 restarts are used" in screen
    assert "ValueError: the origin" in screen.partition("first failure")[2]


def test_a_bug_in_an_elastic_job_ends_the_run_after_three_restarts(lab):
    script = lab.script("""
        import kit, outlast, torch.distributed as dist

        @outlast.elastic
        def train(state):
            while True:
                dist.barrier()
                if state.step == 4 and state.rank == 1:
                    kit.note("fault")
                    {}["key"]
                dist.barrier()
                state.commit()

        train(outlast.State())
    """)
    screen = last_screen(lab.run("--nproc-per-node", 2, script, code=1))
    assert len(lab.notes("fault")) == 4
    assert "failed at step 4 with KeyError: 'key'" in screen


@pytest.mark.parametrize("kind", HANGS)
def test_a_hung_rank_is_named_with_its_stack_then_killed_and_the_job_recovers(lab, kind):
    run = lab.run("--hang-timeout", 4, "--max-restarts", 1, *job(lab, HANGS[kind], wrap=DDP))
    (hang,) = lab.events("hung")
    assert hang["rank"] == 2
    assert "ranks 0, 1, 3 wait for it" in hang["reason"]
    assert "in culprit_is_here" in hang["stack"]
    assert "in culprit_is_here" in run.output
    assert lab.events("worker_failed")[0]["failure"]["rank"] == 2
    assert len(lab.notes("done")) == 4


def test_without_a_timeout_a_hang_is_only_reported_and_a_stopped_rank_stays_stopped(lab):
    run = lab.start("--hang-report", 3, *job(lab, HANGS["stopped"]))
    run.wait_for("in culprit_is_here")
    culprit = psutil.Process(lab.notes("fault")[0]["pid"])
    assert not lab.notes("done")
    while culprit.status() != psutil.STATUS_STOPPED:
        assert not lab.notes("done")
    culprit.send_signal(signal.SIGCONT)
    run.exits()
    assert len(lab.notes("done")) == 4
    assert not lab.events("worker_failed")


def test_a_rank_that_never_joins_the_group_is_the_culprit(lab):
    script = lab.script("""
        import os, kit, torch.distributed as dist
        if os.environ["RANK"] == "1":
            kit.sleep_for_ever()
        dist.init_process_group("gloo")
    """)
    run = lab.run("--nproc-per-node", 3, "--hang-timeout", 3, script, code=1)
    assert re.match(r"rank 1 on \S+ hung", last_screen(run))


def test_heartbeats_keep_a_long_phase_from_counting_as_a_hang(lab):
    script = lab.script("""
        import time, outlast, torch.distributed as dist

        @outlast.elastic
        def train(state):
            for _ in range(90 * (state.rank == 0)):
                time.sleep(0.1)
                outlast.heartbeat()
            dist.barrier()

        train(outlast.State())
    """)
    lab.run("--nproc-per-node", 2, "--hang-timeout", 6, "--max-restarts", 0, script)
    assert not lab.events("hung")


def test_a_culprit_that_is_slow_in_its_cleanup_is_waited_for(lab):
    fault = """
        try:
            raise ValueError("the real cause")
        finally:
            dist.destroy_process_group()
            while '"attempt_failed"' not in open("notes.jsonl").read():
                time.sleep(0.01)
            time.sleep(2)
    """.strip()
    wrap = "import atexit; atexit.register(kit.note, 'attempt_failed')"
    screen = last_screen(lab.run(*job(lab, fault, wrap=wrap), code=1))
    assert re.match(r"rank 2 on \S+ failed with ValueError: the real cause", screen)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("os._exit(0)", "exited with code 0, while other"),
        ("dist.destroy_process_group(); time.sleep(999)", "hung"),
    ],
)
def test_when_all_that_failed_lost_a_peer_that_peer_is_named(lab, fault, said):
    screen = last_screen(lab.run("--failure-grace", 3, *job(lab, fault), code=1))
    assert re.match(rf"rank 2 on \S+ {said}", screen)


def test_a_suspended_job_is_not_hung(lab):
    script = lab.script("""
        import time, kit, outlast

        @outlast.elastic
        def train(state):
            kit.note("up")
            while not kit.allowed("end"):
                time.sleep(0.05)
                state.commit()

        train(outlast.State())
    """)
    run = lab.start("--hang-timeout", 3, script)
    lab.wait_for_notes("up")
    everyone = [psutil.Process(run.pid), *run.descendants()]
    for process in everyone:
        process.suspend()
    time.sleep(4)  # The suspension is the fault.
    for process in everyone:
        process.resume()
    lab.wait_for_events("progressed", len(lab.events("progressed")) + 2)
    lab.allow("end")
    run.exits()
    assert not lab.events("hung")


def test_asking_for_the_stack_of_a_worker_that_is_exiting_does_not_kill_it(lab):
    script = lab.script("""
        import ctypes
        from outlast.worker.link import DUMP_SIGNAL
        libc = ctypes.CDLL(None)  # C's exit handlers run once Python has removed its own.
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(DUMP_SIGNAL), None)
    """)
    assert lab.run(script).said[-1] == "finished"


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("UsageError()", "UsageError was raised at {script}, line 2, with no message"),
        ("StateError(' \\n')", "StateError was raised at {script}, line 2, with no message"),
        ("UsageError('\\nafter a blank line')", "after a blank line"),
        ("OutlastError()", "failed with outlast.errors.OutlastError"),
    ],
)
def test_an_error_with_no_text_is_named_all_the_same(lab, error, said):
    script = lab.script(f"import outlast\nraise outlast.{error}")
    run = lab.run(script, code=1 if error == "OutlastError()" else 2)
    assert run.said[-1].endswith(said.format(script=script))
    assert said.format(script=script) in lab.events("run_ended")[0]["reason"]


def test_a_hang_timeout_that_has_nothing_to_watch_says_so(lab):
    hurried = (
        "import outlast.core.supervision.restarting as g, outlast.cli.main as m;"
        " g._IMPORTS_S = 0; m.main()"
    )
    script = lab.script("import kit; kit.wait_for('end')")
    run = lab.spawn(sys.executable, "-c", hurried, "run", "--hang-timeout", 0.1, script)
    run.wait_for("WARNING: the hang timeout has nothing to watch yet")
    lab.allow("end")
    assert run.exits(0).said[-1] == "finished"


def test_the_start_of_a_restarted_script_is_no_hang_until_the_join_timeout(lab):
    script = lab.script("""
        import os, time, kit, outlast
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt != 1:
            outlast.heartbeat()
        if attempt < 2:
            kit.sleep_for_ever()
        os._exit(0)
    """)
    lab.run("--max-restarts", 9, "--hang-timeout", 1, "--join-timeout", 4, script)
    reasons = [event["reason"] for event in lab.events("hung", killed=True)]
    assert reasons[:2] == ["no progress for 1 s", "no progress for 4 s"]
