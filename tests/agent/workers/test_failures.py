"""The evidence of crashes, hangs and stragglers reaches the console from real workers.

Who is blamed for them is decided in the core, and tested in ``core/testdata/failures``.
"""

import re
import signal
import socket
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
        if step == 3 and dist.get_rank() == 2 and attempt == 0:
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


def job(lab, fault, wrap=""):
    script = lab.script(JOB.format(fault=fault, wrap=wrap))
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
    script = lab.script("""
        import os, kit
        kit.note("fault")
        first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        raise ValueError("the origin") if first else OSError("port busy")
    """)
    screen = last_screen(lab.run("--max-restarts", 2, script, code=1))
    assert len(lab.notes("fault")) == 3
    assert "OSError: port busy" in screen
    assert "all 2 restarts are used" in screen
    assert "ValueError: the origin" in screen.partition("first failure")[2]


@pytest.mark.parametrize(
    "kind",
    [
        "keeping the GIL",
        *(pytest.param(k, marks=pytest.mark.long) for k in ("sleeping", "stopped")),
    ],
)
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


@pytest.mark.long
def test_a_rank_that_never_joins_the_group_is_the_culprit(lab):
    script = lab.script("""
        import os, kit, torch.distributed as dist
        if os.environ["RANK"] == "1":
            kit.sleep_for_ever()
        dist.init_process_group("gloo")
    """)
    run = lab.run("--nproc-per-node", 3, "--hang-timeout", 3, script, code=1)
    assert re.match(r"rank 1 on \S+ hung", last_screen(run))


def test_a_plain_script_hangs_only_once_its_heartbeats_stop(lab):
    script = lab.script("""
        import time, kit, outlast
        for _ in range(30):
            outlast.heartbeat()
            time.sleep(0.1)
        kit.note("idle")
        kit.sleep_for_ever()
    """)
    assert "no progress for 2 s" in lab.run("--hang-timeout", 2, script, code=1).output
    assert lab.notes("idle")


@pytest.mark.long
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


def test_a_straggler_is_found_by_its_own_time_and_named(lab):
    script = lab.script("""
        import time, kit, outlast, torch

        @outlast.elastic
        def train(state):
            model = outlast.ddp(state.model)
            while True:
                time.sleep(0.25 if state.rank == 1 else 0.1)
                model(torch.ones(1)).backward()
                done = torch.tensor(int(kit.allowed("end")))
                torch.distributed.all_reduce(done)
                state.commit()
                if done:
                    return kit.note("rate", straggler=state.is_straggler)

        train(outlast.State(model=torch.nn.Linear(1, 1)))
    """)
    run = lab.start("--nproc-per-node", 2, script)
    run.wait_for("is a straggler")
    lab.allow("end")
    assert re.search(r"rank 1 on \S+ is a straggler", run.exits().output)
    assert {n["rank"]: n["straggler"] for n in lab.notes("rate")} == {0: False, 1: True}
