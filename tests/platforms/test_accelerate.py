"""``--launcher accelerate``."""

import importlib.util
import os
import shlex
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest

from outlast.errors import UsageError
from outlast.platforms.launch_builder import build_launch
from outlast.platforms.translated import accelerate, accelerate_main
from support.launchers import REPORT, differing_names, forbid_remote_shells, views
from support.needs import need
from support.runs import OUTLAST, free_port, is_alive, wait_until

REAL = [sys.executable, "-m", "accelerate.commands.launch"]
OURS = [*OUTLAST, "run", "--launcher", "accelerate"]
DEFAULT_FILE = "hf/accelerate/default_config.yaml"
MULTI_GPU = """\
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: MULTI_GPU
downcast_bf16: 'no'
gpu_ids: 2,3
machine_rank: 0
main_training_function: main
mixed_precision: 'no'
num_machines: 1
num_processes: 2
rdzv_backend: static
same_network: true
use_cpu: false
"""
FSDP = MULTI_GPU.replace("MULTI_GPU", "FSDP") + (
    "fsdp_config:\n  fsdp_version: 2\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
)
ZERO = MULTI_GPU.replace("MULTI_GPU", "DEEPSPEED") + (
    "deepspeed_config:\n  zero_stage: 2\n  gradient_accumulation_steps: 4\n"
)
long = pytest.mark.long


@pytest.fixture(autouse=True)
def _own_configuration(lab):
    # Accelerate gives its workers a copy of every variable with its name in upper case.
    lab.environment = {name: value for name, value in lab.environment.items() if name.isupper()}
    lab.environment["HF_HOME"] = str(lab.folder / "hf")
    lab.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    (lab.folder / DEFAULT_FILE).parent.mkdir(parents=True)
    forbid_remote_shells(lab)


@pytest.fixture
def build(notebook, monkeypatch):
    """Builds a launch with Accelerate in this process, which saves an import for each case."""
    from accelerate.commands import launch
    from accelerate.utils import launch as utilities

    def ask(argv):
        with mock.patch.dict(vars(launch)), mock.patch.dict(vars(utilities)):
            return accelerate_main.answer(argv)

    def build(arguments, config=None, **options):
        if config is not None:
            (notebook.folder / "a.yaml").write_bytes(getattr(config, "encode", lambda: config)())
            arguments = f"--config_file a.yaml {arguments}"
        words = ["--launcher", "accelerate", *shlex.split(arguments), "train.py"]
        return build_launch(words, warn=build.warnings.append, **options)

    build.warnings = []
    notebook.script("", "train.py")
    monkeypatch.setattr(accelerate, "_ask_accelerate", ask)
    monkeypatch.setattr(launch, "default_config_file", str(notebook.folder / DEFAULT_FILE))
    return build


def need_deepspeed():
    need(importlib.util.find_spec("deepspeed"), "the package deepspeed")


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        (FSDP, "--mixed-precision fp16 --max_restarts 2 --role trainer sub/report.py -m --cpu"),
        (None, "--cpu --dynamo_backend eager sub/report.py x${local_rank} $$"),
        pytest.param(MULTI_GPU, "--num_processes 3 --gpu_ids all -m sub.report", marks=long),
        pytest.param(ZERO, "--debug sub/report.py", marks=long),
        pytest.param(
            None, "--multi_gpu --num_processes 2 --no_python python sub/report.py", marks=long
        ),
    ],
    ids=["default_file", "one_process", "module", "zero", "program"],
)
def test_workers_see_what_they_see_under_accelerate_launch(lab, config, arguments):
    if config is ZERO:
        need_deepspeed()
    if config is not None:
        lab.script(config, DEFAULT_FILE)
    lab.script(REPORT, "sub/report.py")
    seen = []
    words = ["--main_process_port", free_port(), *arguments.split()]
    for launcher in (OURS, REAL):
        lab.spawn(*launcher, *words).exits()
        seen.append(views(lab))
    assert differing_names(*seen) <= {"TORCH_NCCL_ASYNC_ERROR_HANDLING"}


@long
@pytest.mark.parametrize("kind", ["multi_gpu", "standard", "nossh"])
def test_two_machines_see_what_they_see_under_accelerate_launch(lab, kind):
    config, extra = MULTI_GPU, set()
    if kind != "multi_gpu":
        need_deepspeed()
        lab.script("127.0.0.1 slots=2\n127.0.0.2 slots=2\n", "hosts")
        config = ZERO + f"  deepspeed_multinode_launcher: {kind}\n  deepspeed_hostfile: hosts\n"
    if kind == "nossh":
        from accelerate.utils.constants import DEEPSPEED_MULTINODE_LAUNCHERS

        if kind not in DEEPSPEED_MULTINODE_LAUNCHERS:
            pytest.skip("this release of Accelerate has no nossh")
        runner = f"#!{sys.executable}\nfrom deepspeed.launcher.runner import main\nmain()\n"
        lab.script(runner, "bin/deepspeed").chmod(0o755)
        extra = {"LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
    lab.script(config, DEFAULT_FILE)
    flags = ["--num_machines", 2, "--num_processes", 4, "--main_process_ip", "127.0.0.1"]
    flags += ["--main_process_port", free_port()]
    script, seen = lab.script(REPORT), []
    for launcher in (OURS, REAL):
        runs = [lab.spawn(*launcher, *flags, "--machine_rank", rank, script) for rank in (1, 0)]
        for run in runs:
            run.exits()
        seen.append(views(lab))
    assert differing_names(*seen) == extra


@long
def test_an_accelerator_on_cpus_trains_together_and_restarts(lab):
    script = lab.script("""
        import accelerate, kit, torch
        accelerator = accelerate.Accelerator()
        total = accelerator.reduce(torch.ones(1)).item()
        if accelerator.process_index == 1 and kit.once("death"):
            kit.die()
        accelerator.wait_for_everyone()
        kit.note("done", total=total, precision=accelerator.mixed_precision)
        accelerator.end_training()
    """)
    config = "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\nmixed_precision: bf16"
    lab.script(config, DEFAULT_FILE)
    lab.run("--launcher", "accelerate", "--max_restarts", 1, script)
    assert lab.notes("fault")
    assert [(note["total"], note["precision"]) for note in lab.notes("done")] == [(2, "bf16")] * 2


def test_a_launch_that_is_killed_while_accelerate_reads_leaves_nothing(lab):
    os.mkfifo(lab.folder / "gate")
    lab.script("open('gate').read()", "slow/accelerate.py")
    run = lab.spawn(*OURS, lab.script(""), env={"PYTHONPATH": str(lab.folder / "slow")})
    with open(lab.folder / "gate", "w"):
        (reader,) = run.descendants()
        run.signal(signal.SIGKILL)
        run.exits(-signal.SIGKILL)
        wait_until(lambda: not is_alive(reader.pid), "the reader is left")


def test_outlasts_flags_mix_with_accelerates_in_any_order(build):
    words = "--multi_gpu --keep 5 --launcher=accelerate --num-processes=3 --attach --max_restarts 4"
    launch = build_launch([*words.split(), "train.py", "--keep", "1", "--", "--cpu"])
    assert (launch.workers, launch.settings.keep, launch.settings.max_restarts) == (3, 5, 4)
    assert launch.attach
    assert launch.program.argv == ["train.py", "--keep", "1", "--", "--cpu"]


def test_accelerates_default_of_no_restarts_does_not_override_outlasts(build):
    assert build("", MULTI_GPU).settings.max_restarts is None


@pytest.mark.parametrize(("backend", "rank"), [("static", 2), ("c10d", None)])
def test_the_machines_meet_where_the_file_says(build, backend, rank):
    config = MULTI_GPU + "main_process_ip: 127.0.0.5\nmain_process_port: 12345\n"
    flags = f"--num_machines 3 --num_processes 13 --machine_rank 2 --rdzv_backend {backend}"
    launch = build(flags, config)
    assert (launch.workers, launch.settings.min_nodes, launch.rendezvous.node_rank) == (4, 3, rank)
    assert str(launch.rendezvous.endpoint) == "127.0.0.5:12345"
    assert build.warnings == [
        "3 machines cannot share 13 processes evenly, so each runs 4, as under accelerate launch"
    ]


def test_a_cluster_fills_in_the_rank_that_a_shared_file_leaves_at_0(build, monkeypatch):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "1")
    monkeypatch.setattr(socket, "gethostname", lambda: "job-1.pods")
    rendezvous = build("--num_machines 2", MULTI_GPU, scheduled=True).rendezvous
    assert (rendezvous.node_rank, rendezvous.endpoint.host) == (1, "job-0.pods")


def test_a_port_in_use_is_given_up_on_one_machine(build):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert build(f"--main_process_port {busy.getsockname()[1]}", MULTI_GPU).store_port == 0
    assert "is in use" in build.warnings[0]


@pytest.mark.parametrize(("flags", "workers"), [("--cpu", 2), ("", 1)])
def test_processes_that_accelerate_would_not_start_get_a_warning(build, flags, workers):
    assert build(f"{flags} --num_processes 2").workers == workers
    (warning,) = build.warnings
    assert ("starts all 2" if flags else "a job of one process") in warning


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + MULTI_GPU.replace("\n", "\r\n"),
        MULTI_GPU.replace("'", ""),
        MULTI_GPU.replace(": 2\n", ": '2'\n")
        .replace(": 1\n", ": '1'\n")
        .replace("false", "'false'"),
        MULTI_GPU.replace("2,3", "[2, 3]"),
    ],
    ids=["windows", "unquoted", "quoted", "list"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(build, saved):
    clean, launch = build("", MULTI_GPU), build("", saved)
    assert (launch.workers, launch.launcher.environment) == (2, clean.launcher.environment)


def test_an_unquoted_no_and_one_gpu(build):
    launch = build("", "distributed_type: NO\ngpu_ids: 0\ndynamo_config: {dynamo_backend: NO}")
    assert (launch.workers, build.warnings) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "config", "named"),
    [
        ("--num_proceses 2", None, "did you mean --num_processes"),
        ("--num_processes two", None, "--num_processes/--num-processes: invalid int value: 'two'"),
        ("--cpu --multi_gpu", None, "only use one of"),
        ("--bare", None, "--bare and --launcher accelerate"),
        ("--attach --no_python python", MULTI_GPU, "--attach needs"),
        ("--main_process_port 70000", MULTI_GPU, "--main_process_port: '70000'"),
        ("--tpu", None, "TPU"),
        ("--num_machines 2", MULTI_GPU, "needs --main_process_ip"),
        ("--num_machines 3", MULTI_GPU, "2 is too few for --num_machines 3"),
        ("--num_machines 2 --machine_rank 2 --main_process_ip ::1", MULTI_GPU, "--machine_rank 2"),
        ("--num_machines 2", ZERO, "cannot serve pdsh"),
        ("--cpu --num_machines 2 --mpirun_hostfile hosts", None, "cannot serve mpirun"),
        ("--config_file b.yaml", None, "no file b.yaml"),
        ("", "compute_environment: AMAZON_SAGEMAKER\ndistributed_type: 'NO'", "SageMaker"),
        ("", MULTI_GPU.replace("MULTI_GPU", "XLA"), "TPU"),
        ("", MULTI_GPU.replace(" LOCAL", " local"), "compute_environment: 'local_MACHINE'"),
        ("", "", "a.yaml holds no settings"),
        ("", MULTI_GPU.encode("utf-16"), "a.yaml is not UTF-8"),
        ("", MULTI_GPU + "num_proceses: 2", "num_proceses"),
        ("", MULTI_GPU + "\tdebug: true", "line 14"),
        ("", MULTI_GPU.replace(": 2\n", ": two\n"), "a.yaml: num_processes: 'two'"),
        ("", MULTI_GPU.replace("MULTI_GPU", "MULTI_GUP"), "MULTI_GUP"),
        ("", MULTI_GPU + "fsdp_config: yes", "a.yaml: fsdp_config"),
    ],
    ids=lambda value: "" if value is None or "\n" in str(value) or len(value) > 60 else value,
)
def test_what_cannot_be_served_is_named_in_one_line(build, arguments, config, named):
    with pytest.raises(UsageError) as caught:
        build(arguments, config)
    (line,) = str(caught.value).splitlines()
    assert named in line
