"""What Slurm's and Kubernetes' variables imply, and cases for which a real Slurm is too slow."""

import os
import signal
import sys
import time

import pytest

from outlast.agent.logs import logger
from outlast.coordinator.time_limit import StopCause
from outlast.errors import UsageError
from outlast.platforms.clusters import hostlist, scontrol, slurm
from outlast.platforms.launch_builder import build_launch
from support.runs import SCRIPTS, wait_until

COUNTER = SCRIPTS / "no_torch/counter.py"
STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "127.0.0.[7-9]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "2",
}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1"}
RECORD = """\
JobId=41 JobName=a name with Restarts=9 in it
   JobState={JobState} Reason={Reason} Dependency=(null)
   Requeue={Requeue} Restarts=0 BatchFlag={BatchFlag} Reboot=0 ExitCode=0:0
   RunTime={RunTime} TimeLimit={TimeLimit} TimeMin=N/A
   StartTime=2030-01-01T00:00:00 EndTime=2030-01-01T01:00:00 Deadline=N/A
   PreemptEligibleTime=2030-01-01T00:00:00 PreemptTime={PreemptTime}
   ExcNodeList={ExcNodeList}
   Comment=JobState=CANCELLED
"""


def record(**fields):
    usual = {"JobState": "RUNNING", "Reason": "None", "PreemptTime": "None", "Requeue": 1}
    usual |= {"BatchFlag": 1, "RunTime": "00:10:00", "TimeLimit": "01:00:00"}
    usual |= {"ExcNodeList": "(null)"}
    return RECORD.format(**usual | fields)


def calls(lab):
    path = lab.folder / "calls"
    return path.read_text() if path.exists() else ""


@pytest.fixture
def prepare(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)

    def prepare(variables, flags="", arguments=""):
        monkeypatch.setattr(os, "environ", lab.environment | variables)
        return build_launch([*flags.split(), str(COUNTER), *arguments.split()], scheduled=True)

    return prepare


@pytest.fixture
def in_job(lab):
    """Variables under which ``scontrol`` shows the file ``record``, and changes it at a requeue."""
    lab.script(
        """\
        #!/bin/sh
        cd "$LAB"
        echo "$@" >> calls
        while [ -e hold ]; do sleep 0.02; done
        if rm outage 2> /dev/null; then echo "Unable to contact slurm controller" >&2; exit 1; fi
        [ $1 = show ] && exec cat record
        sed -i 's/Restarts=0/Restarts=1/; s/RUNNING/COMPLETING/' record
        """,
        "bin/scontrol",
    ).chmod(0o755)
    return {"SLURM_JOB_ID": "41", "PATH": f"{lab.folder}/bin:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("login", "login"),
        ("gpu[08-10,15],a.b", "gpu08 gpu09 gpu10 gpu15 a.b"),
        ("n[9-10,007]", "n9 n10 n007"),
        ("r[0-1]n[1-2]-ib", "r0n1-ib r0n2-ib r1n1-ib r1n2-ib"),
        ("[1-2]x", "1x 2x"),
    ],
)
def test_host_lists(text, hosts):
    assert hostlist.expand(text) == hosts.split()


@pytest.mark.parametrize(
    "text",
    [
        *("", "a,", "a,,b", "a b", "n[1", "n1]", "n[]", "n[2-1]", "n[a-b]", "n[[1]]", "n[1-]"),
        *("n[0-999999999999999999]", "a[0-1000]b[0-1000]", "n" * 254, "n" + "[1]" * 300),
    ],
)
def test_bad_host_lists(text):
    with pytest.raises(ValueError, match="a list of"):
        hostlist.expand(text)


@pytest.mark.parametrize(
    ("variables", "flags", "nodes", "endpoint", "rank"),
    [
        (STEP, "", (3, 3), "127.0.0.7:20041", 2),
        (STEP | {"SLURM_STEP_ID": "1"}, "", (3, 3), "127.0.0.7:21050", 2),
        (STEP, "--node-rank 1 --master-port 7", (3, 3), "127.0.0.7:7", 1),
        (STEP, "--master-addr head", (3, 3), "head:29500", 2),
        (STEP | {"PET_NNODES": "2:3"}, "", (2, 3), "127.0.0.7:20041", None),
        (STEP, "--nnodes 2", (2, 2), "127.0.0.7:20041", None),
        (STEP, "--rdzv-backend c10d", (3, 3), "127.0.0.7:20041", None),
        (STEP, "--rdzv-backend etcd --rdzv-endpoint store", (3, 3), "store:2379", None),
        (STEP, "--rdzv-backend c10d --rdzv-endpoint localhost:0", (1, 1), "None", None),
        (STEP, "--launcher paddle", (3, 3), "127.0.0.7:20041", 2),
        (STEP, "--bare", (1, 1), "None", None),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, "", (1, 1), "None", None),
        (STEP | POD, "", (3, 3), "127.0.0.7:20041", 2),
        (POD, "", (1, 1), "None", None),
        (POD, "--nnodes 2 --master-addr head", (2, 2), "head:29500", 1),
        (POD | {"PET_NODE_RANK": "3"}, "--nnodes 4 --master-addr head", (4, 4), "head:29500", 3),
    ],
)
def test_flags_beat_what_is_implied(prepare, variables, flags, nodes, endpoint, rank):
    launch = prepare(variables, flags)
    assert (launch.settings.min_nodes, launch.settings.max_nodes) == nodes
    assert (str(launch.rendezvous.endpoint), launch.rendezvous.node_rank) == (endpoint, rank)


def test_a_worker_for_each_gpu_of_the_step(prepare):
    variables = STEP | {"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert prepare(variables).workers == 4
    assert prepare(variables, "--nproc-per-node 2").workers == 2
    assert prepare(variables, "--master-addr head").workers == 1
    assert prepare(variables, "--nnodes 1").workers == 4
    assert prepare(variables, "--standalone").workers == 4
    assert prepare(variables | {"SLURM_STEP_NUM_TASKS": "12"}, "--standalone").workers == 1


@pytest.mark.parametrize(
    ("variables", "flags", "text"),
    [
        (STEP, "--nnodes 4", "asks for 4 nodes, and srun has started 3"),
        (STEP | {"SLURM_STEP_NUM_TASKS": "24"}, "--nnodes 3 --master-addr head", "24 tasks on 3"),
        (STEP | {"SLURM_STEP_NUM_TASKS": "24"}, "--nnodes 1", "24 tasks on 3"),
        (STEP | {"SLURM_STEP_NODELIST": "n[3-1]"}, "", "SLURM_STEP_NODELIST: 'n.3-1.' is not"),
        (STEP | {"SLURM_NODEID": "3"}, "", "SLURM_NODEID: '3' is not"),
        (POD | {"JOB_COMPLETION_INDEX": "x"}, "", "JOB_COMPLETION_INDEX: 'x' is not"),
        (POD | {"JOB_COMPLETION_INDEX": "2"}, "--nnodes 2", "the Job's completions"),
    ],
)
def test_what_cannot_work_is_refused(prepare, variables, flags, text):
    with pytest.raises(UsageError, match=text):
        prepare(variables, flags)


def test_a_pod_that_cannot_use_its_folder_keeps_trying_and_does_not_fail_the_job(lab):
    (lab.folder / "volume").touch()
    command = "--join-timeout", 4, COUNTER, "plain", "it"
    said = lab.run(*command, run_dir="volume/run", env=POD, code=1).output
    assert "JoinTimeout after 4 s" in said
    assert "Not a directory" in said
    assert "--run-dir: cannot use" in lab.run(*command, run_dir="volume/run", code=2).output


def test_a_second_run_of_one_command_is_not_taken_for_the_first(lab, in_job):
    script = lab.script("import kit; from outlast import train; train.report({}); kit.note('ran')")
    for restarts in "01":  # After a requeue, it may come once more.
        for code in (0, 2):
            variables = in_job | {"SLURM_RESTART_COUNT": restarts}
            (lab.folder / "record").write_text(record().replace("s=0", f"s={restarts}"))
            run = lab.run(script, run_dir=None, env=variables, code=code)
        assert "Give each run a --run-dir of its own" in run.said[-1]
    assert len(lab.notes("ran")) == 2


def test_the_run_folder_follows_the_job_and_the_command_only(prepare, capfd):
    def folder(*arguments):
        launch = prepare(*arguments)
        logger.drain()
        return launch.rendezvous.default_run_dir

    requeued = STEP | {"SLURM_RESTART_COUNT": "1", "SLURM_NODEID": "0", "SLURM_STEP_ID": "5"}
    os.makedirs(folder(STEP))
    assert folder(STEP) == folder(requeued, "--rdzv-id 1234 --master-addr other")
    assert folder(STEP) != folder(STEP | {"SLURM_JOB_ID": "42"})
    assert folder(STEP, "--run-dir mine") is None
    assert not capfd.readouterr().err
    assert folder(STEP) != folder(requeued, "", "--seed 2")
    assert "this requeued job begins a new run" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fields", "stop", "requeue"),
    [
        ({}, StopCause("time", True, False), True),
        ({}, StopCause("time", True, True), False),
        ({}, StopCause("warning", True, False), True),
        ({"ExcNodeList": "n[1-2]"}, StopCause("node", True, True, ("n1", "n3")), True),
        ({"ExcNodeList": "n[1-2]"}, StopCause("node", True, True, ("n1",)), False),
        ({}, StopCause("node", False, False, ("n1",)), False),
        ({}, StopCause("warning", False, False), False),
        (
            {"JobState": "COMPLETING", "Reason": "TimeLimit"},
            StopCause("warning", False, False),
            False,
        ),
        ({"BatchFlag": 0}, StopCause("time", True, False), False),
        ({"JobState": "COMPLETING"}, StopCause("warning", True, False), False),
        ({"PreemptTime": "2030-01-01T00:50:00"}, StopCause("signal", True, True), True),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, StopCause("signal", True, False), True),
        (
            {"JobState": "COMPLETING", "Reason": "TimeLimit"},
            StopCause("signal", False, False),
            False,
        ),
    ],
)
def test_when_to_requeue(fields, stop, requeue):
    assert (
        scontrol.decide_requeue(scontrol.JobInfo.parse(record(**fields), "41"), stop, 0)[0]
        is requeue
    )


def test_workers_that_do_not_save_by_the_limit_do_not_cost_the_requeue(lab, in_job):
    (lab.folder / "record").write_text(record(TimeLimit="2-00:00:00", RunTime="1-23:59:57"))
    script = lab.script("""
        import signal, kit
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        kit.note("began")
        kit.sleep_for_ever()
    """)
    (lab.folder / "hold").touch()  # The last three seconds begin only after the warning.
    job = lab.start("--stop-before", "0.001", script, env=in_job)
    lab.wait_for_notes("began")
    job.signal(signal.SIGUSR1)
    lab.wait_for_events("stop_requested")
    (lab.folder / "hold").unlink()
    wait_until(lambda: calls(lab).count("show") > 1, "Slurm was not asked again at the limit")
    (lab.folder / "next").write_text(record(RunTime="01:00:00"))
    (lab.folder / "next").replace(lab.folder / "record")
    assert "the time limit is here: ending the workers, saved or not" in job.exits(75).said
    assert "requeued Slurm job 41: SIGUSR1 warned of its end" in job.said


@pytest.mark.parametrize(
    ("flags", "saves", "text"),
    [
        ("", False, "but its script is not known to save and resume"),
        ("--checkpoint-dir out", False, "but it has made no new checkpoint"),
        ("--checkpoint-dir out", True, "requeued Slurm job 41"),
    ],
)
def test_a_plain_script_is_requeued_only_if_it_gets_further(lab, in_job, flags, saves, text):
    def save(step):
        (lab.folder / f"out/checkpoint-{step}").mkdir(parents=True)
        (lab.folder / f"out/checkpoint-{step}/model.pt").write_text("weights")

    (lab.folder / "record").write_text(record())
    save(1)
    script = lab.script("import kit; kit.note('began'); kit.sleep_for_ever()")
    job = lab.start(*flags.split(), script, env=in_job)
    lab.wait_for_notes("began")
    assert flags or not calls(lab), "a script that is not known to save is left alone"
    if saves:
        save(2)
        time.sleep(0.05)  # So that it is not taken for the stop's own.
    job.signal(signal.SIGUSR1)
    assert text in job.exits(75).output
    assert ("requeue" in calls(lab)) is saves


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "3"}, "requeued Slurm job 41_3:"),
        ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, "requeued Slurm job 41:"),
        ({"SLURM_STEP_ID": "4294967291"}, "requeued Slurm job 41:"),
        ({"SLURM_STEP_ID": "4294967292"}, "started interactively"),
        ({"SLURM_STEP_ID": "4294967292", "STEP_NAME": "batch"}, "requeued Slurm job 41:"),
        (STEP | {"SLURM_PTY_PORT": "1", "STEP_NAME": "0"}, "started interactively"),
    ],
)
def test_only_the_run_s_own_job_is_requeued(lab, prepare, in_job, monkeypatch, variables, text):
    monkeypatch.setattr(slurm, "_step_name", lambda: variables.get("STEP_NAME"))
    monkeypatch.setattr(os, "isatty", lambda _: "SLURM_PTY_PORT" in variables)
    (lab.folder / "record").write_text(record())
    scheduler = prepare(in_job | variables).rendezvous.scheduler
    assert text in scheduler.requeue_if_needed(StopCause("time", True, False))


def test_a_busy_controller_is_asked_again(lab, in_job):
    (lab.folder / "record").write_text(record(PreemptTime="2030-01-01T00:50:00"))
    job = lab.start(COUNTER, "plain", "it", env=in_job)
    lab.wait_for_notes("began")
    (lab.folder / "outage").touch()
    job.signal(signal.SIGTERM)
    assert "requeued Slurm job 41: it was preempted" in job.exits(75).said
    assert not (lab.folder / "outage").exists()
    assert calls(lab).count("requeue 41") == 1


def test_the_signal_that_a_requeue_sends_does_not_end_scontrol(lab, monkeypatch):
    text = f"#!{sys.executable}\nimport os\nos.kill(os.getpid(), 15)\nprint('NodeAddr=192.0.2.1')"
    lab.script(text, "bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder}/bin")
    assert scontrol.node_address("node") == "192.0.2.1"
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_with_no_scontrol_it_saves_in_time_and_says_how_to_requeue(lab):
    now = int(time.time())
    variables = {"SLURM_JOB_START_TIME": str(now - 9000), "SLURM_JOB_END_TIME": str(now + 299)}
    variables |= {"SLURM_JOB_ID": "41", "PATH": "/absent"}
    job = lab.run(COUNTER, "report", "it", env=variables, code=75)
    assert "cannot run scontrol: No such file or directory. Try: scontrol requeue 41" in job.output
    assert lab.checkpoints()


def test_a_plain_script_s_loaders_survive_a_signal_to_every_process(lab, in_job):
    (lab.folder / "record").write_text(record(JobState="COMPLETING"))
    script = lab.script("""
        import signal, torch, kit
        stopping = []
        signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        batches = iter(torch.utils.data.DataLoader(range(10**6), **options))
        next(batches)
        kit.note("began")
        kit.wait_for("signalled")
        kit.note("saved", batches=[int(next(batches)) for _ in range(9)], stopping=bool(stopping))
    """)
    job = lab.start(script, env=in_job)
    lab.wait_for_notes("began")
    everyone = job.descendants()
    job.signal(signal.SIGTERM)
    job.wait_for("SIGTERM received")
    for process in everyone:
        process.terminate()
    lab.allow("signalled")
    job.exits(75)
    assert lab.notes("saved", batches=list(range(1, 10)), stopping=True)
