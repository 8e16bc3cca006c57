"""However a run ends, no descendant remains, and nothing unrelated is signalled."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from outlast.system import processes
from support.needs import need_namespaces
from support.runs import OUTLAST, SCRIPTS, is_alive, wait_until
from support.warm import templates

PROCESS_TREE = SCRIPTS / "no_torch/process_tree.py"
KINDS = 5


def tree_is_gone():
    """The test process adopts every orphan, so a process that hops from pid to pid shows here."""
    subprocess.run(["true"])
    return not processes.Walk(os.getpid(), lambda p: p.zombie or templates.includes(p)).found


def start_process_tree(lab, *flags, **options):
    run = lab.start("--nproc-per-node", 2, *flags, PROCESS_TREE, 0, **options)
    lab.wait_for_notes("child", 2 * KINDS)
    lab.wait_for_notes("worker", 2)
    return run


@pytest.mark.parametrize("code", [0, 1])
def test_children_do_not_outlive_a_worker_that_exits(lab, impatient, code):
    run = lab.spawn(
        *impatient, "run", "--nproc-per-node", 2, "--failure-grace", 1, PROCESS_TREE, code
    )
    lab.wait_for_notes("child", 2 * KINDS)
    lab.allow("end")
    run.exits(code)
    assert tree_is_gone()
    assert "survived" not in run.output


def test_children_do_not_outlive_a_stop(lab):
    run = start_process_tree(lab, "--shutdown-timeout", 1)
    run.signal(signal.SIGTERM)
    run.exits(75)
    assert tree_is_gone()


@pytest.mark.parametrize("victim", ["agent", "agent's group", "fork server"])
def test_nothing_outlives_a_killed_agent_or_fork_server(lab, victim):
    run = start_process_tree(lab, start_new_session=True)
    if victim == "fork server":
        (server,) = psutil.Process(run.pid).children()
        server.kill()
        assert "the fork server has died" in run.exits(1).output
    else:
        (os.kill if victim == "agent" else os.killpg)(run.pid, signal.SIGKILL)
        run.exits(-9)
    wait_until(tree_is_gone, "the tree's end", timeout_s=10)


@pytest.mark.parametrize("victim", ["agent", "worker"])
def test_the_semaphores_of_a_loader_that_is_not_forked_do_not_outlive_a_kill(lab, victim):
    script = """
        import multiprocessing, kit
        lock = multiprocessing.get_context("forkserver").Lock()
        kit.note("locked", name=lock._semlock.name[1:])
        kit.sleep_for_ever()
    """
    run = lab.start(lab.script(script))
    (note,) = lab.wait_for_notes("locked")
    assert os.path.exists(semaphore := f"/dev/shm/sem.{note['name']}")
    os.kill(run.pid if victim == "agent" else note["pid"], signal.SIGKILL)
    run.exits(-9 if victim == "agent" else 1)
    wait_until(tree_is_gone, "the tree's end", timeout_s=10)
    assert not os.path.exists(semaphore)


def test_an_agent_killed_while_torch_is_preloaded_leaves_nothing(lab):
    run = lab.start(lab.script("import torch, kit; kit.sleep_for_ever()"), cold=True)
    lab.wait_for_events("workers_launched")
    run.signal(signal.SIGKILL)
    run.exits(-9)
    wait_until(tree_is_gone, "the fork server's end", timeout_s=10)


def test_a_dead_workers_children_are_gone_before_its_replacement_and_a_survivors_stay(lab):
    script = lab.script("""
        import json, os, process_tree, kit, psutil, outlast, torch.distributed as dist

        def living_children():
            with open("notes.jsonl") as file:
                notes = [n for n in map(json.loads, file) if n.get("kind") not in (None, "hopper")]
            return sorted(n["rank"] for n in notes if psutil.pid_exists(n["pid"]))

        if kit.once("first-" + os.environ["RANK"]):
            process_tree.start_children()
        else:
            kit.note("replacement", living=living_children())

        @outlast.elastic
        def train(state):
            kit.wait_for("bred")
            dist.barrier()
            if state.rank == 1 and kit.once("kill"):
                kit.die()
            dist.barrier()

        train(outlast.State())
    """)
    run = lab.start("--nproc-per-node", 2, script)
    lab.wait_for_notes("child", 2 * KINDS)
    lab.allow("bred")
    run.exits()
    assert lab.notes("replacement")[0]["living"] == [0] * (KINDS - 1)
    assert tree_is_gone()


def test_bare_supervises_any_command_and_sets_no_rank(lab):
    command = f'test -z "$RANK$WORLD_SIZE$MASTER_ADDR" && {sys.executable} {PROCESS_TREE} 3'
    run = lab.start("--bare", "sh", "-c", command)
    lab.wait_for_notes("child", KINDS)
    lab.allow("end")
    assert "exited with code 3" in run.exits(1).output
    assert tree_is_gone()


@pytest.mark.parametrize("proc", [["--mount-proc"], []], ids=["own /proc", "the host's /proc"])
def test_as_pid_1_it_reaps_orphans_stops_gracefully_and_restarts_cleanly(lab, proc):
    need_namespaces("--pid", "--fork", *proc)
    script = lab.script("""
        import os, signal, sys, process_tree, kit
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            process_tree.start_children()
            kit.wait_for("crash")
            sys.exit(1)
        signal.signal(signal.SIGTERM, lambda *_: (kit.note("saved"), sys.exit()))
        kit.note("second")
        kit.sleep_for_ever()
    """)
    run = lab.start("--max-restarts", 1, script, prefix=["unshare", "--pid", "--fork", *proc])
    lab.wait_for_notes("child", KINDS)
    lab.allow("crash")
    lab.wait_for_notes("second")
    (agent,) = psutil.Process(run.pid).children()
    assert len(agent.children(recursive=True)) == 2  # The fork server and the worker; no zombie.
    agent.terminate()
    run.exits(75)
    assert lab.notes("saved")


def test_a_child_that_the_launcher_inherited_is_left_alone(lab):
    script = lab.script("import kit; kit.note('up'); kit.sleep_for_ever()")
    line = f"sleep 1000 & echo $! > bystander; exec {' '.join(OUTLAST)} run {script}"
    run = lab.spawn("sh", "-c", line)
    lab.wait_for_notes("up")
    bystander = int((lab.folder / "bystander").read_text())
    (server,) = [child for child in psutil.Process(run.pid).children() if child.pid != bystander]
    server.kill()
    run.exits(1)
    assert is_alive(bystander)
    os.kill(bystander, signal.SIGKILL)
