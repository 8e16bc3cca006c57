"""``--launcher deepspeed``. The real one only ever gets ``--no_ssh``, or no hostfile."""

import importlib.util
import os
import shlex
import socket
import sys

import pytest

from outlast.errors import UsageError
from outlast.net import endpoints
from outlast.platforms.launch_builder import build_launch
from outlast.platforms.launchers import deepspeed_flags
from outlast.system import devices
from support.launchers import REPORT, differing_names, forbid_remote_shells, views
from support.needs import need
from support.runs import OUTLAST, free_port

OURS = [*OUTLAST, "run", "--launcher", "deepspeed"]
ADDED = {"LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
HOSTS = "a slots=4\nb slots=2\nc slots=2\n"
long = pytest.mark.long


@pytest.fixture
def real(lab):
    need(importlib.util.find_spec("deepspeed"), "the package deepspeed")
    forbid_remote_shells(lab)
    return [sys.executable, "-m", "deepspeed.launcher.runner"]


@pytest.fixture
def build(notebook, monkeypatch):
    def build(arguments, hosts=None):
        if hosts is not None:
            (notebook.folder / "hosts").write_bytes(getattr(hosts, "encode", lambda: hosts)())
            arguments = f"-H hosts {arguments}"
        words = ["--launcher", "deepspeed", *shlex.split(arguments), "train.py"]
        return build_launch(words, warn=build.warnings.append)

    build.warnings = []
    notebook.script("", "train.py")
    monkeypatch.setenv("HOME", str(notebook.folder / "home"))
    monkeypatch.setattr(socket, "gethostname", lambda: "b.cluster")
    monkeypatch.setattr(endpoints, "own_address", lambda host: host.startswith("127.") and host)
    return build


def placement(launch):
    """The number of nodes, this node's rank, and its slots."""
    slots = launch.launcher.environment["CUDA_VISIBLE_DEVICES"]
    assert launch.workers == len(slots.split(","))
    return launch.settings.max_nodes, launch.rendezvous.node_rank or 0, slots


@pytest.mark.parametrize(
    ("arguments", "visible"),
    [
        ("--num_gpus 2 sub/report.py --deepspeed x${local_rank} $$", ""),
        pytest.param("--module --no_local_rank sub.report", "3,1", marks=long),
        pytest.param("-i localhost:2,0 --no_python sub/report.py a", "5", marks=long),
        pytest.param("sub/report.py", "", marks=long),
    ],
    ids=["script", "module", "program", "default"],
)
def test_workers_see_what_they_see_under_deepspeed(lab, real, arguments, visible):
    script = lab.script(REPORT, "sub/report.py")
    script.write_text(f"#!{sys.executable}\n{script.read_text()}")
    script.chmod(0o755)
    words, seen = ["--master_port", free_port(), *arguments.split()], []
    env = {"CUDA_VISIBLE_DEVICES": visible, "LOCAL_SIZE": "4" if visible else None}  # CPU slots.
    for launcher in (OURS, real):
        lab.spawn(*launcher, *words, env=env).exits()
        seen.append(views(lab))
    assert differing_names(*seen) == ADDED


@long
def test_uneven_nodes_see_and_log_what_they_do_under_deepspeed(lab, real):
    lab.script("127.0.0.1 slots=3\n127.0.0.2 slots=1\n127.0.0.3 slots=8\n", "hosts")
    flags = "-H hosts --no_ssh --master_addr 127.0.0.1 --exclude 127.0.0.1:1@127.0.0.3"
    words, seen = [*flags.split(), "--master_port", free_port()], []
    script = lab.script(REPORT)
    for index, launcher in enumerate((OURS, real)):
        logs = ["--enable_each_rank_log", f"logs{index}"]
        runs = [lab.spawn(*launcher, *words, *logs, "--node_rank", n, script) for n in (1, 0)]
        assert not any("hello" in run.exits().output for run in runs)
        seen.append(views(lab))
        files = {path.name[14:]: path.read_text() for path in lab.folder.glob(f"logs{index}/*")}
        assert files == {f"_rank{rank}.log": f"hello from {rank}\n" for rank in range(3)}
    assert differing_names(*seen) == ADDED


@long
def test_every_flag_of_the_installed_deepspeed_is_known(lab, real):
    words = lab.spawn(*real, "--help").exits().output.partition("positional")[0].split()
    theirs = {word.strip("[]") for word in words if word.startswith("[-")}
    ours = {spelling for flag in deepspeed_flags.FLAGS for spelling in flag.spellings}
    assert theirs - ours == {"-h", "--launcher"}


def test_a_restart_keeps_the_local_rank_and_the_exported_variables(lab):
    lab.script("NCCL_DEBUG=INFO\n", ".deepspeed_env")
    script = lab.script("""
        import os, sys, kit
        if os.environ["RANK"] == "1" and kit.once("death"):
            kit.die()
        kit.wait_for("death")
        kit.note("up", argv=sys.argv[1:], debug=os.environ["NCCL_DEBUG"])
    """)
    flags = "--launcher deepspeed --force_multi --num_gpus 2 --max-restarts 1"
    lab.run(*flags.split(), script, "a")
    assert lab.notes("fault")
    assert lab.notes("up", rank=1, argv=["--local_rank=1", "a"], debug="INFO")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", (3, 1, "0,1")),
        ("--node_rank 0", (3, 0, "0,1,2,3")),
        ("--num_nodes 2 --num_gpus 1", (2, 1, "0")),
        ("--num_nodes -1 --num_accelerators -1", (3, 1, "0,1")),
        ("--include c@b:1", (2, 0, "1")),
        ("--exclude a@b:0", (2, 0, "1")),
        ("--include a:1,3", (1, 0, "1,3")),
    ],
)
def test_the_flags_choose_among_the_hostfiles_slots(build, arguments, expected):
    assert placement(build(arguments, HOSTS)) == expected


def test_a_node_finds_itself_by_its_address_and_the_first_host_leads(build):
    launch = build("", "x slots=1\n127.0.0.1 slots=2\n")
    assert (placement(launch), str(launch.rendezvous.endpoint)) == (
        (2, 1, "0,1"),
        "x:29500",
    )
    assert "run this command on each of the 2 hosts" in build.warnings[0]


@pytest.mark.parametrize(
    ("arguments", "visible", "slots"),
    [("", None, "0,1,2,3"), ("-e localhost:0", None, "1,2,3"), ("--num_gpus 1", "2,3", "0")],
)
def test_without_a_hostfile_the_slots_are_the_gpus(build, monkeypatch, arguments, visible, slots):
    monkeypatch.setattr(devices, "gpu_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert placement(build(arguments)) == (1, 0, slots)
    assert ["is ignored" in line for line in build.warnings] == [True] * bool(visible)


def test_a_hostfile_as_people_save_it_reads_like_a_clean_one(build):
    saved = "\ufeff# Ours\r\n\r\n a\tslots=4 max_slots=8\r\nb\u00a0slots = 2 # new\r\nc slots=2"
    assert placement(build("", saved)) == (3, 1, "0,1")


def test_the_environment_files_are_read_where_deepspeed_reads_them(build, notebook, monkeypatch):
    monkeypatch.setenv("LIBS", "/usr/lib")
    notebook.script("A=home\nB=home\n", "home/.deepspeed_env")
    text = '\ufeff# Ours\r\nB=x=y\r\n\r\nexport LIBS="/my libs:$LIBS"\r\nOMP_NUM_THREADS=3'
    notebook.script(text, ".deepspeed_env")
    expected = {"A": "home", "B": "x=y", "LIBS": "/my libs:/usr/lib", "OMP_NUM_THREADS": "3"}
    environment = build("", HOSTS).launcher.environment
    assert environment.items() >= expected.items()
    assert environment["PYTHONPATH"].startswith(os.getcwd())
    assert not expected.keys() & build("--no_ssh", HOSTS).launcher.environment.keys()
    assert ".deepspeed_env is not read" in build.warnings[-1]
    notebook.script("A=1\nhf_secret\n", ".deepspeed_env")
    with pytest.raises(UsageError, match=r"line 2 is not of the form NAME=VALUE"):
        build("", HOSTS)


@pytest.mark.parametrize(
    ("arguments", "hosts", "named"),
    [
        ("--launcher pdsh", None, "cannot serve --launcher pdsh"),
        ("--autotuning run", None, "--autotuning"),
        ("--num_nodes 2", None, "needs a --hostfile"),
        ("-H missing --no_ssh", None, "no file missing"),
        ("-i worker:0", None, "no host worker"),
        ("-i a -e b", HOSTS, "--include and --exclude"),
        ("-i a --num_gpus 1", HOSTS, "--include cannot be used with"),
        ("-i a:x", HOSTS, "--include: 'a:x'"),
        ("-e a:4", HOSTS, "a has 4 slots"),
        ("-i b:2", HOSTS, "b has 2 slots"),
        ("-e a@b@c", HOSTS, "no slot left"),
        ("--num_nodes 4", HOSTS, "has 3 hosts"),
        ("--node_rank 3", HOSTS, "--node_rank is 3"),
        ("--master_addr a:1", HOSTS, "--master_addr: 'a:1'"),
        ("", "127.0.0.1 slots=1\n127.0.0.2 slots=1", "pass --node_rank"),
        ("", "x slots=1\ny slots=1", "pass --node_rank"),
        ("", "a slots=1\nb", "hosts, line 2: 'b'"),
        ("", "a slots=1.5", "hosts, line 1: '1.5'"),
        ("", "a slots=1\na slots=1", "a is listed twice"),
        ("", "# Nothing", "lists no host"),
        ("", HOSTS.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: "" if value is None or "\n" in str(value) or len(value) > 60 else value,
)
def test_what_cannot_be_served_is_named_in_one_line(build, arguments, hosts, named):
    with pytest.raises(UsageError) as caught:
        build(arguments, hosts)
    (line,) = str(caught.value).splitlines()
    assert named in line
