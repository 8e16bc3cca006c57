"""On a real Slurm of two nodes."""

import os
import shlex
import time

import pytest

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Quarantined
from outlast.protocol.health import QuarantineEntry
from outlast.storage.local import LocalStorage
from support.environments.slurm import Slurm
from support.runs import ROOT, SCRIPTS, matching, read_lines, wait_until
from support.training import result, trainer, undisturbed

COUNTER = SCRIPTS / "no_torch/counter.py"
WHERE = """
    import os, kit
    names = "WORLD_SIZE MASTER_PORT SLURM_JOB_ID SLURMD_NODENAME".split()
    kit.note("where", **{name: os.environ[name] for name in names})
"""


@pytest.fixture
def slurm(lab):
    slurm = Slurm(lab)
    yield slurm
    slurm.close()


def begun(job, name, count=2):
    lab = job.slurm.lab
    job.wait_until(lambda: len(lab.notes("began", name=name)) >= count, f"{name} did not begin")
    return lab.notes("began", name=name)


def resumes_where_it_saved(job, name):
    lab = job.slurm.lab
    resumed = begun(job, name, 4)[2:]
    lab.allow(f"{name}-end")
    job.ends("COMPLETED", restarts=1)
    saved = {note["rank"]: note["step"] for note in lab.notes("saved", name=name)}
    assert {note["rank"]: note["step"] for note in resumed} == saved


def places(job):
    notes = job.slurm.lab.notes("where", SLURM_JOB_ID=job.id)
    return sorted((n["rank"], int(n["WORLD_SIZE"]), n["SLURMD_NODENAME"]) for n in notes)


def test_the_example_is_preempted_and_resumes_in_the_jobs_own_folder(slurm, lab):
    job = slurm.submit(ROOT / "examples/slurm/train.sbatch", COUNTER, "report", "it")
    job.wait_until(lambda: lab.notes("reporting", step=2), "no step")
    slurm.preempt()
    job.wait_for(f"requeued Slurm job {job.id}: it was preempted")
    job.ends("COMPLETED", restarts=1)

    assert job.output.count("Slurm job") == 1
    (folder,) = (lab.folder / "outlast-runs").iterdir()
    assert folder.name.startswith(f"slurm-{job.id}-counter-")
    steps = [note["step"] for note in lab.notes("reporting", rank=0)]
    assert steps == list(range(1, len(steps) + 1))
    assert [note["step"] for note in lab.notes("began", rank=0)] == [0, steps[-2]]


@pytest.mark.long
def test_the_example_is_preempted_and_resumes_to_the_same_weights(slurm, lab):
    job = slurm.submit(ROOT / "examples/slurm/train.sbatch", *trainer(steps=80, slow=1))
    job.wait_until(lambda: lab.notes("step", step=2), "no step")
    slurm.preempt()
    job.wait_for(f"requeued Slurm job {job.id}: it was preempted")
    lab.allow("hurry")
    job.ends("COMPLETED", restarts=1)

    (lab.run_dir,) = (lab.folder / "outlast-runs").iterdir()
    assert [event["source"] for event in lab.events("group_formed")] == ["script", "storage"]
    assert [note["step"] for note in lab.notes("step", rank=1)] == list(range(1, 81))
    assert result(lab)["digest"] == undisturbed(2, steps=80)["digest"]


def test_preemptions_with_no_grace_time(slurm):
    jobs = {
        name: slurm.submit_lines(f"srun outlast run {COUNTER} plain {name}", f"--partition={name}")
        for name in ("abrupt", "cancelling")
    }
    for name, job in jobs.items():
        begun(job, name)
    slurm.preempt()
    for name, job in jobs.items():
        resumes_where_it_saved(job, name)
    assert "Slurm has requeued it already" in jobs["abrupt"].output
    assert "it was preempted" in jobs["cancelling"].output


@pytest.mark.long
def test_the_time_limit_with_a_warning_and_without(slurm, lab):
    """Three jobs at once, since Slurm looks for warnings that are due only twice a minute."""
    options = "--time=600", "--signal=USR1@6000"
    launch = """
        [[ $SLURM_RESTART_COUNT ]] && scontrol update JobId=$SLURM_JOB_ID TimeLimit=600
        srun --kill-on-bad-exit outlast run"""
    plain = slurm.submit_lines(f"{launch} --stop-signal TERM {COUNTER} plain plain", *options)
    reporting = slurm.submit_lines(f"{launch} {COUNTER} report reporting", *options)
    begun(plain, "plain"), begun(reporting, "reporting")
    for job in (plain, reporting):
        job.update("TimeLimit=100")
    lines = f"""
        [[ $SLURM_RESTART_COUNT ]] || flags="--stop-before 3599"
        srun outlast run --run-dir run $flags {shlex.join(map(str, trainer(steps=80, slow=1)))}
    """
    unwarned = slurm.submit_lines(lines, "--time=60")
    unwarned.wait_for(f"requeued Slurm job {unwarned.id}: its time limit is near")
    lab.allow("hurry")
    for job in (plain, reporting):
        job.wait_for(f"requeued Slurm job {job.id}: SIGUSR1 warned of its end")

    resumes_where_it_saved(plain, "plain")
    reporting.ends("COMPLETED", restarts=1)
    steps = [note["step"] for note in lab.notes("reporting", rank=0)]
    assert steps == list(range(1, len(steps) + 1))
    assert [n["step"] for n in lab.notes("began", name="reporting", rank=0)] == [0, steps[-2]]
    unwarned.ends("COMPLETED", restarts=1)
    assert "the time limit is" in lab.events("stop_requested")[0]["reason"]
    assert [event["source"] for event in lab.events("group_formed")] == ["script", "storage"]
    assert result(lab)["digest"] == undisturbed(2, steps=80)["digest"]


def test_scancel_saves_and_does_not_requeue(slurm, lab):
    script = shlex.join(map(str, trainer(steps=80, slow=1, loaders=1)))
    job = slurm.submit_lines(f"srun outlast run --run-dir run {script}", "--nodes=1")
    job.wait_until(lambda: lab.notes("step", step=2), "no step")
    slurm.ask("scancel", job.id)
    job.ends("CANCELLED")
    assert f"not requeueing Slurm job {job.id}: it was cancelled" in job.output
    assert lab.checkpoints()[-1] == f"step-{lab.notes('step')[-1]['step']:08}"


def test_scancel_in_the_grace_time_of_a_preemption_does_not_requeue(slurm, lab):
    lab.allow("it-hold")
    job = slurm.submit_lines(f"srun outlast run {COUNTER} plain it")
    begun(job, "it")
    slurm.preempt()
    job.wait_until(lambda: len(lab.notes("saving")) == 2, "no SIGTERM")
    time.sleep(2.1)  # Slurm's record tells the two apart by their times, in whole seconds.
    assert job.facts["JobState"] == "RUNNING", "it was requeued before it had saved"
    slurm.ask("scancel", job.id)
    lab.allow("it-release")
    job.ends("CANCELLED")
    assert "it was cancelled" in job.output
    assert len(lab.notes("saved")) == 2


def test_other_stops_and_a_failure_do_not_requeue(slurm, lab):
    lab.script("raise ValueError('a planted error')")
    failing = slurm.submit_lines("srun outlast run script.py")
    stopped = slurm.submit_lines(f"srun outlast run --run-dir run {COUNTER} report stopped")
    signalled = slurm.submit_lines(f"srun outlast run {COUNTER} plain signalled")
    forbidden = slurm.submit_lines(
        f"srun outlast run --stop-signal TERM {COUNTER} plain forbidden", "--no-requeue"
    )
    begun(stopped, "stopped"), begun(signalled, "signalled"), begun(forbidden, "forbidden")
    slurm.ask("scancel", "--signal=TERM", signalled.id)
    slurm.ask("scancel", "--signal=USR1", forbidden.id)
    slurm.start("outlast", "stop", "--signal=USR1", "run").exits(0)

    assert "a planted error" in failing.ends("FAILED").output
    assert "outlast stop ended it" in stopped.ends("FAILED").output
    assert stopped.facts["ExitCode"] == "75:0"
    assert "neither preempted nor out of time" in signalled.ends("FAILED").output
    assert "not submitted with --requeue" in forbidden.ends("FAILED").output
    assert len(lab.notes("saved")) == 4


def test_one_element_of_an_array_is_requeued_alone(slurm, lab):
    line = f"srun outlast run --stop-signal TERM {COUNTER} plain element$SLURM_ARRAY_TASK_ID"
    job = slurm.submit_lines(line, "--array=0-1", "--output=slurm-%j.out")
    begun(job, "element0"), begun(job, "element1")
    slurm.ask("scancel", "--signal=USR1", f"{job.id}_1")  # The last has the array's own id.
    job.wait_for(f"requeued Slurm job {job.id}_1")
    assert "Restarts=0" in slurm.ask("scontrol", "show", "job", f"{job.id}_0")
    assert {note["name"] for note in lab.notes("saved")} == {"element1"}


def test_ways_to_launch(slurm, lab):
    lab.script(WHERE)
    head = "$(scontrol show hostnames | head -n 1)"
    wrapped = r"--nnodes 2 --node-rank \$((1 - SLURM_NODEID)) --master-addr node09"
    both = [(0, 2, "node08"), (1, 2, "node09")]
    each_alone = [(0, 1, "node08"), (0, 1, "node09")]
    ways = {
        "srun outlast run --nproc-per-node 2": [(r, 4, f"node0{8 + r // 2}") for r in range(4)],
        "srun outlast run --master-port 12345": both,
        "srun outlast run --nnodes 1:2 --rdzv-conf last_call_timeout=600": both,
        f'srun bash -c "outlast run {wrapped} \\$0; exit"': [(0, 2, "node09"), (1, 2, "node08")],
        "srun outlast run --standalone": each_alone,
        "srun --nodes 1 --ntasks 1 --nodelist node09 outlast run": each_alone[1:],
        "outlast run": each_alone[:1],
    }
    jobs = [slurm.submit_lines(f"{line} script.py") for line in ways]
    flags = f"--nnodes 2 --rdzv-id $RANDOM --rdzv-backend c10d --rdzv-endpoint {head}:12346"
    unranked = slurm.submit_lines(f"srun outlast run {flags} script.py").ends("COMPLETED")
    # Both nodes have the head's address here, so either may be first.
    assert [place[:2] for place in places(unranked)] == [(0, 2), (1, 2)]
    for job, expected in zip(jobs, ways.values(), strict=True):
        assert places(job.ends("COMPLETED")) == expected, job.output
    assert {n["MASTER_PORT"] for n in lab.notes("where", SLURM_JOB_ID=jobs[1].id)} == {"12345"}
    folders = list((lab.folder / "outlast-runs").iterdir())
    assert len(folders) == len(ways) + 2
    for folder in folders:
        assert len(matching(read_lines(folder / "events.jsonl"), event="run_started")) == 1

    crowded = slurm.submit_lines("srun outlast run script.py", "--ntasks-per-node=2").ends("FAILED")
    assert "srun has started 4 tasks on 2 nodes" in crowded.output
    assert "--ntasks-per-node=1" in crowded.output
    assert (crowded.facts["ExitCode"], places(crowded)) == ("2:0", [])


def test_shells_in_an_allocation_run_on_their_own_node(slurm, lab):
    lab.script(WHERE)
    slurm.start("salloc", "--nodes=2", "srun", "outlast", "run", "script.py").exits(0)
    assert [note["WORLD_SIZE"] for note in lab.notes("where")] == ["2", "2"]
    lab.script("print('on', __import__('os').environ['WORLD_SIZE'], 'worker')", "size.py")
    shell = slurm.start("salloc", "--nodes=2", "outlast", "run", "size.py")
    assert "on 1 worker" in shell.exits(0).output
    # A batch job inherits the variables of the step that submitted it.
    submit = "sbatch --output=inner.out --wrap='outlast run size.py'"
    slurm.start("srun", "--nodes=2", "bash", "-c", f"((SLURM_NODEID)) || {submit}").exits(0)
    inner = lab.folder / "inner.out"
    wait_until(lambda: inner.exists() and "on 1 worker" in inner.read_text(), slurm.logs)
    ours, theirs = os.openpty()
    with open(ours), open(theirs) as terminal:
        command = "srun", "--nodes=2", "--pty", "bash", "-c"
        line = "((SLURM_NODEID)) || outlast run size.py > pty.out; exit"
        slurm.start(*command, line, stdin=terminal, stdout=terminal).exits(0)
    assert "on 1 worker" in (lab.folder / "pty.out").read_text()


def test_node_names_that_only_slurm_knows(slurm, lab):
    lab.script(WHERE)
    slurm.publish({})
    job = slurm.submit_lines("srun outlast run script.py")
    assert places(job.ends("COMPLETED")) == [(0, 2, "node08"), (1, 2, "node09")]


def quarantine_node08(lab, cause):
    """As an earlier job of the run might have. Slurm gives out that node first."""
    lab.run(lab.script("", "nothing.py"))
    journal = Journal(LocalStorage(str(lab.run_dir)))
    journal.refresh()
    journal.append(Quarantined(QuarantineEntry("1.1", "node08", cause, "it is sick")))


def test_a_requeue_excludes_the_quarantined_node(slurm, lab):
    quarantine_node08(lab, "failures")
    job = slurm.submit_lines(f"srun outlast run --run-dir run {COUNTER} report it", "--nodes=1")
    job.wait_until(lambda: lab.notes("reporting", step=2), "no step")
    slurm.ask("scancel", "--signal=USR1", job.id)
    job.wait_for("SIGUSR1 warned of its end; it now excludes node08")
    job.ends("COMPLETED", restarts=1)
    assert [note["node"] for note in lab.notes("began")] == ["node08", "node09"]


@pytest.mark.long
def test_a_job_that_fails_through_a_sick_node_is_requeued_if_slurm_has_another(slurm, lab):
    script = lab.script(WHERE)
    quarantine_node08(lab, "wrong_results")
    lines = f"srun outlast run --run-dir run --stop-signal TERM {script}"

    job = slurm.submit_lines(lines).ends("FAILED")
    assert "through a quarantined node, but Slurm cannot give it another" in job.output
    job = slurm.submit_lines(lines, "--nodes=1")
    job.wait_for("it has failed through a quarantined node; it now excludes node08")
    job.ends("COMPLETED", restarts=1)
    assert [note["SLURMD_NODENAME"] for note in lab.notes("where")] == ["node09"]
