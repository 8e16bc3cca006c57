"""The real command: alone, on nodes in namespaces, beside a live run, and under Slurm."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import Quarantined
from outlast.protocol.health import QuarantineEntry
from outlast.storage.local import LocalStorage
from support.environments.bucket import Bucket
from support.environments.cluster import start_etcd
from support.environments.nfs import Mounts
from support.environments.slurm import Slurm
from support.gpus import on_gpus
from support.needs import need_namespaces, need_program
from support.nvml import NvmlStandIn
from support.runs import OUTLAST, free_port

LONG = pytest.mark.long
WAITER = "import kit; kit.note('up'); kit.wait_for('end')"


def doctor(lab, *arguments, prefix=(), **options):
    return lab.spawn(*prefix, *OUTLAST, "doctor", "--json", *arguments, cold=True, **options)


def report(output):
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    return json.loads(line)


def found(run, level):
    findings = report(run.output)["findings"]
    return [(each["nodes"], each["text"]) for each in findings if each["level"] == level]


def with_torch(lab, text):
    """Puts a torch that does this before the real one, whose import takes seconds."""
    lab.environment["PYTHONPATH"] += f":{lab.script(text, 'fake/torch.py').parent}"


@pytest.fixture
def quick(lab):
    """Its trials end at once, with the warning that torch is too old."""
    with_torch(lab, "__version__ = '1.0'")
    return lab


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def on_hosts(network, names, *flags, prefixes=None):
    flags = ["--nnodes", len(names), "--rdzv-endpoint", network.endpoint, *flags]
    return [
        doctor(
            network.lab,
            *("--run-dir", network.lab.run_dir, "--node-rank", rank, *flags),
            prefix=[*network.hosts.enter(name), *(prefixes or {}).get(name, ())],
        )
        for rank, name in enumerate(names)
    ]


def test_one_machine_is_left_as_it_was_and_no_secret_is_shown(quick):
    secrets = {"HF_TOKEN": "hush-hush-1", "NCCL_API_KEY": "hush-2", "NCCL_DEBUG": "WARN"}
    script = quick.script("raise SystemExit('it must not run')")
    flags = ["--run-dir", "new/hush-hush-1/run", "--log-dir", "logs", "--state-size", "1MB"]
    run = doctor(quick, *flags, script, "--timeout", "hush-3", env=secrets).exits()
    assert "hush" not in run.output
    assert report(run.output)["nodes"][0]["machine"]["variables"]["NCCL_DEBUG"] == "WARN"
    assert any("commits atomically for 1 node" in text for _, text in found(run, "ok"))
    assert {path.name for path in quick.folder.iterdir()} == {"script.py", "fake", "console-0.txt"}


def test_a_folder_that_cannot_be_made_and_a_torch_that_hangs(lab):
    with_torch(lab, "import time; time.sleep(600)")
    flags = ["--timeout", 2, "--run-dir", lab.script("") / "run"]
    run = lab.spawn(*OUTLAST, "doctor", *flags, cold=True).exits(1)
    assert "importing torch failed: it had not ended after 2 s" in run.output
    assert "script.py/run" in run.output
    assert run.output.splitlines()[-1].startswith("A job cannot run: 2 problems")


def test_it_runs_the_health_checks_and_reads_the_quarantine(quick):
    nvml = NvmlStandIn(quick.folder / "nvml")
    nvml.set(0, remap_failed=1)
    nvml.set(1, used_gib=2)
    quick.run(quick.script(""))
    journal = Journal(LocalStorage(str(quick.run_dir)))
    journal.refresh()
    for name in ("this", "other"):
        journal.append(Quarantined(QuarantineEntry(name, name, "wrong_results", "it miscounts")))
    flags = ["--run-dir", quick.run_dir, "--node-name", "this"]
    flags += ["--health-check", "echo $HF_TOKEN; exit 4"]
    variables = {"CUDA_VISIBLE_DEVICES": "0,GPU-10", "HF_TOKEN": "hush-hush"} | nvml.variables
    run = doctor(quick, *flags, env=variables).exits(1)
    assert [text for _, text in found(run, "problem")] == [
        "GPU 0 has broken memory that it could not remap",
        "its --health-check exited 4: ***",
        "this is quarantined: it miscounts",
    ]
    machine = report(run.output)["nodes"][0]["machine"]
    assert (machine["driver"], machine["busy_gpus"]) == ("580.1", ["GPU-10"])


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--state-size 80", "'80' is not a size"), ("--nodes 2", "did you mean --nnodes?")],
)
def test_bad_flags(lab, flags, said):
    assert said in doctor(lab, *flags.split()).exits(2).output


def test_other_launchers_logs_are_left_alone(quick):
    log = quick.script("a live run's output", "log/workerlog.0")
    doctor(quick, "--launcher", "paddle", "--log_overwrite", "true").exits()
    doctor(quick, "--launcher", "deepspeed", "--enable_each_rank_log", "ranks").exits()
    assert log.read_text()
    assert not {"ranks", "outlast-runs"} & {path.name for path in quick.folder.iterdir()}


def test_two_healthy_nodes_form_a_real_group(network, lab):
    head, other = (run.exits() for run in on_hosts(network, "ab"))
    said = [text for _, text in found(head, "ok")]
    assert "gloo works in 2 ranks" in said
    assert any(text.startswith("all 2 connections") for text in said)
    assert any("commits atomically for 2 nodes" in text for text in said)
    assert other.said[-1].startswith("A job can run")
    assert not lab.run_dir.exists()


def test_a_node_behind_a_firewall_and_one_that_does_not_see_the_folder(network, quick):
    need_namespaces("--mount")
    quick.run_dir.mkdir()
    rules = "type filter hook input priority 0; tcp flags & (syn | ack) == syn iif eth0 drop;"
    wall = [*network.hosts.enter("b"), need_program("nft", "nftables"), "-f", "-"]
    subprocess.run(wall, input=f"table ip wall {{ chain c {{ {rules} }}; }}", text=True, check=True)
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs own "$0" && exec "$@"']
    runs = on_hosts(network, "abc", "--timeout", 8, prefixes={"c": [*hidden, quick.run_dir]})
    head, *_ = [run.exits(1) for run in runs]
    a, b, c = (node["name"] for node in report(head.output)["nodes"])
    (walled, why), (blind, what) = found(head, "problem")
    assert (walled, blind) == ([a, c], [c])
    assert why.startswith(f"cannot reach {b} at 192.0.2.2")
    assert why.endswith("no answer in 8 s")
    assert what == f"{quick.run_dir} is not the folder that {a} sees"
    assert not files(quick.run_dir)


def test_nodes_that_are_refused_or_find_no_head_say_why(quick):
    flags = ["--nnodes", 3, "--master-port", free_port(), "--timeout", 6]
    head = doctor(quick, *flags, "--node-rank", 0)
    stranger = doctor(quick, *flags, "--node-rank", 1, env={"OUTLAST_TOKEN": "another"})
    astray = doctor(quick, *flags, "--node-rank", 2, "--master-port", free_port())
    assert "token is not the coordinator's" in found(stranger.exits(1), "problem")[0][1]
    assert "in 6 s: nothing listens there" in found(astray.exits(1), "problem")[0][1]
    refused, missing = found(head.exits(1), "problem")
    assert refused[0] == ["127.0.0.1"]
    assert missing[1] == "only 1 of 3 nodes came; node ranks 1, 2 did not"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_signal_to_either_node_ends_both_and_leaves_nothing(lab, victim):
    with_torch(lab, "import kit; kit.note('importing'); kit.wait_for('never')")
    flags = ["--nnodes", 2, "--master-port", free_port(), "--run-dir", lab.run_dir]
    runs = [doctor(lab, *flags, "--node-rank", rank) for rank in (0, 1)]
    lab.wait_for_notes("importing", 2)
    runs[victim].signal(signal.SIGTERM)
    assert "a signal has ended" in runs[victim].exits(1).output
    lab.allow("never")
    said = "while it was trying torch" if victim else "the head at 127.0.0.1 was lost"
    assert said in runs[1 - victim].exits(1).output
    assert not lab.run_dir.exists()


def test_a_live_run_is_not_disturbed(cluster, lab):
    cluster.start("a", "1:2", lab.script(WAITER), last_call_s=0)
    lab.wait_for_notes("up")
    with_torch(lab, "__version__ = '1.0'")
    flags = ["--nnodes", "1:2", "--rdzv-endpoint", cluster.endpoint, "--timeout", 3]
    flags += ["--rdzv-conf", "last_call_timeout=0"]
    before = set(files(lab.run_dir))
    in_its_folder = doctor(lab, *flags, "--run-dir", lab.run_dir)
    at_its_port = doctor(lab, *flags, "--run-dir", "elsewhere")
    assert "a job runs in" in found(in_its_folder.exits(1), "problem")[0][1]
    assert "does not answer as outlast doctor" in found(at_its_port.exits(1), "problem")[0][1]
    assert set(files(lab.run_dir)) == before
    lab.allow("end")
    cluster.exit("a")
    assert (len(lab.events("node_joined")), len(lab.notes("up"))) == (1, 1)
    # The run has ended, and the doctor now writes beside it.
    before = files(lab.run_dir)
    doctor(lab, "--run-dir", lab.run_dir).exits()
    assert files(lab.run_dir) == before


@LONG
def test_an_agent_that_meets_a_doctor_waits_for_its_own_coordinator(quick):
    flags = ["--nnodes", 2, "--master-port", free_port()]
    head = doctor(quick, *flags, "--timeout", 8)
    head.wait_for("waiting up to")
    script = quick.script("")
    agent = quick.start(*flags, "--node-rank", 1, script, cold=True)
    agent.wait_for("waiting for the coordinator")
    assert "only 1 of 2 nodes came" in head.exits(1).output
    quick.run(*flags, script, cold=True)
    agent.exits()


@LONG
def test_nodes_meet_through_etcd(quick):
    server = start_etcd(quick, "127.0.0.1", port := free_port())
    flags = ["--nnodes", 3, "--rdzv-backend", "etcd", "--rdzv-endpoint", f"127.0.0.1:{port}"]
    runs = [doctor(quick, *flags) for _ in range(3)]
    outputs = "".join(run.exits().output for run in runs)
    server.process.terminate()
    server.process.wait()
    assert len(report(outputs)["nodes"]) == 3


@LONG
def test_two_mounts_that_cache_names_and_one_that_can_commit_nothing(quick):
    with contextlib.closing(Mounts(quick)) as mounts:
        flags = ["--nnodes", 2, "--master-port", free_port()]
        runs = [
            doctor(quick, *flags, "--node-rank", rank, "--run-dir", mounts.mount(name) / "run")
            for rank, name in enumerate("ab")
        ]
        head, _ = (run.exits() for run in runs)
        assert any("commits atomically for 2 nodes" in text for _, text in found(head, "ok"))
        poor = doctor(quick, "--run-dir", mounts.mount("c", "links", "folder-renames") / "run")
        assert "no hard links" in found(poor.exits(1), "problem")[0][1]
        assert not files(mounts.server)


@LONG
def test_a_bucket(quick):
    with contextlib.closing(Bucket(quick)) as bucket:
        flags = ["--nnodes", 2, "--master-port", 29500, "--run-dir", "s3://runs/gpt"]
        options = {"prefix": bucket.prefix, "env": bucket.environment}
        runs = [doctor(quick, *flags, "--node-rank", rank, **options) for rank in (0, 1)]
        head, _ = (run.exits() for run in runs)
        assert any("commits atomically for 2 nodes" in text for _, text in found(head, "ok"))
        assert bucket.call("print(obstore.list(store).collect())") == "[]"


@LONG
def test_under_srun_it_needs_no_flags(lab):
    slurm = Slurm(lab)
    try:
        job = slurm.submit_lines("srun outlast doctor --json > report.json").ends("COMPLETED")
    finally:
        slurm.close()
    document = json.loads((lab.folder / "report.json").read_text())
    assert [node["machine"]["node_rank"] for node in document["nodes"]] == [0, 1], job.output
    assert "gloo works in 2 ranks" in [finding["text"] for finding in document["findings"]]
    assert not (lab.folder / "outlast-runs").exists()


ON_THE_STAND_IN = """
    import os, sys, nccl_stand_in
    from outlast.doctor.messages import TryTorch
    from outlast.doctor.probes import groups, progress

    nccl_stand_in.install()
    request = TryTorch(address="", store_address="127.0.0.1", store_port=int(sys.argv[1]),
                       first_rank=0, processes=2, world_size=2, on_gpus=True)
    ranks, told = groups.Ranks(request, int(os.environ["RANK"])), progress.Progress(1)
    groups.try_nccl(ranks, told)
    told.begin("done")
    ranks.leave()
    os._exit(0)
"""


def test_the_abort_frees_a_stuck_collective_on_the_stand_in_for_nccl(lab):
    command = [sys.executable, lab.script(ON_THE_STAND_IN), free_port()]
    for run in [lab.spawn(*command, env={"RANK": rank}, cold=True) for rank in "01"]:
        assert '"stage":"done"' in run.exits().output


@LONG
def test_gpus_that_torch_cannot_use_are_each_named(lab):
    run = doctor(lab, env={"CUDA_VISIBLE_DEVICES": "98,99"}).exits(1)
    said = [text.partition(":")[0] for _, text in found(run, "problem")]
    assert said == ["computing on GPU 98 failed", "computing on GPU 99 failed"]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_each_gpu_aborts_nccl_and_connects_it_again(lab, workers):
    on_gpus(lab, workers)
    document = report(doctor(lab, "--timeout", 90).exits().output)
    trials = document["nodes"][0]["trials"]
    assert [(t["stage"], "reinit" in t["seconds"]) for t in trials] == [("done", True)] * workers
    assert document["nodes"][0]["machine"]["driver"]
