"""``--launcher paddle``."""

import os
import sys

import pytest

from outlast.platforms.launch_builder import build_launch
from outlast.platforms.launchers.torchrun import Torchrun
from support.needs import need
from support.runs import ROOT, differences, free_port

REPORT = """
    import os, kit
    prefixes = "PADDLE", "FLAGS_sel", "POD", "http"
    kit.note("view", env={k: v for k, v in os.environ.items() if k.startswith(prefixes)})
    print("hello from", os.environ["PADDLE_TRAINER_ID"])
"""
PADDLE = ("--launcher", "paddle")


@pytest.fixture
def paddle_python():
    """An interpreter with paddlepaddle and Outlast's base install, and no torch."""
    path = os.environ.get("PADDLE_PYTHON", str(ROOT / ".venv-paddle/bin/python"))
    need(os.path.exists(path), "an environment with paddlepaddle: make .venv-paddle")
    return path


def views(lab):
    found = sorted(
        (note["env"] for note in lab.notes("view")), key=lambda e: e["PADDLE_TRAINER_ID"]
    )
    (lab.folder / "notes.jsonl").unlink()
    return found


def test_a_real_all_reduce_without_torch(lab, paddle_python):
    script = lab.script("""
        import importlib.util, kit, paddle, paddle.distributed as dist
        assert importlib.util.find_spec("torch") is None
        dist.init_parallel_env()
        total = paddle.to_tensor([dist.get_rank() + 1.0])
        dist.all_reduce(total)
        kit.note("sum", total=total.item())
    """)
    env = {"CUDA_VISIBLE_DEVICES": None, "GLOO_SOCKET_IFNAME": "lo"}
    command = [paddle_python, "-m", "outlast", "run", *PADDLE, "--nproc_per_node", 2, script]
    lab.spawn(*command, env=env).exits()
    assert [note["total"] for note in lab.notes("sum")] == [3, 3]


@pytest.mark.long
def test_workers_see_what_they_see_under_paddles_launcher(lab, paddle_python):
    arguments = ["--nproc_per_node", 2, "--host", "127.0.0.1", lab.script(REPORT)]
    env = {"CUDA_VISIBLE_DEVICES": None, "http_proxy": "http://127.0.0.1:9"}
    seen = []
    for launcher in (["paddle.distributed.launch"], ["outlast", "run", *PADDLE]):
        lab.spawn(paddle_python, "-m", *launcher, *arguments, env=env).exits()
        volatile = (
            "PADDLE_MASTER",
            "PADDLE_CURRENT_ENDPOINT",
            "PADDLE_TRAINER_ENDPOINTS",
            "POD_NAME",
        )
        seen.append([view | {name: name in view for name in volatile} for view in views(lab)])
    assert not differences(*seen)


def test_devices_endpoints_and_logs(lab):
    env = {"CUDA_VISIBLE_DEVICES": "4,5,6", "PADDLE_LOG_DIR": "logs"}
    run = lab.run(*PADDLE, "--gpus", "6,4", "--log_dir", "beaten", lab.script(REPORT), env=env)
    first, second = views(lab)
    assert [first["FLAGS_selected_gpus"], second["FLAGS_selected_gpus"]] == ["2", "0"]
    endpoints = [first["PADDLE_CURRENT_ENDPOINT"], second["PADDLE_CURRENT_ENDPOINT"]]
    assert first["PADDLE_TRAINER_ENDPOINTS"].split(",") == endpoints
    assert len({first["PADDLE_MASTER"], *endpoints}) == 3
    assert (lab.folder / "logs/workerlog.1").read_text() == "hello from 1\n"
    assert "hello from 0" in run.output
    assert "hello from 1" not in run.output


def test_two_nodes_by_ips_have_consecutive_ports(lab):
    port, script = free_port(), lab.script(REPORT)
    flags = ["--ips", "127.0.0.2,127.0.0.3", "--start_port", port]
    runs = [lab.start(*PADDLE, *flags, "--host", f"127.0.0.{i}", script) for i in (3, 2)]
    for run in runs:
        run.exits()
    first, second = views(lab)
    assert first["PADDLE_TRAINER_ENDPOINTS"] == f"127.0.0.2:{port},127.0.0.3:{port}"
    assert second["PADDLE_CURRENT_ENDPOINT"] == f"127.0.0.3:{port}"


def test_when_trainer_0_fails_the_others_never_reach_their_next_line(lab):
    script = lab.script("""
        import os, sys, time, kit
        kit.once("up-" + os.environ["PADDLE_TRAINER_ID"])
        if os.environ["PADDLE_TRAINER_ID"] == "0":
            kit.wait_for("up-1")
            kit.wait_for("up-2")
            sys.exit(1)
        time.sleep(30)
        kit.note("next line")
    """)
    run = lab.run(*PADDLE, "--devices", "0,1,2", script, code=1, env={"CUDA_VISIBLE_DEVICES": None})
    assert "rank 0" in run.said[-1]
    assert not lab.notes("next line")


@pytest.mark.parametrize("name", ["paddle", "accelerate", "deepspeed"])
def test_a_scripts_own_launcher_flag_is_left_to_it(name):
    launch = build_launch(["--no-python", sys.executable, "train.py", "--launcher", name])
    assert isinstance(launch.launcher, Torchrun)
    assert launch.program.argv[1:] == ["train.py", "--launcher", name]
