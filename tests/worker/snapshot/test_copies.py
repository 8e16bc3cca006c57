"""FSDP2 on several agents: a lost node's part of the snapshot comes from its copy."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch

import outlast
from support.copies import await_copies
from support.runs import OUTLAST, wait_until
from support.training import result, trainer, undisturbed

C10D = ["--rdzv-backend", "c10d"]
SHORT = {"fsdp": True, "steps": 8, "micro": 8}
LONG = {"fsdp": True, "steps": 60, "micro": 16, "dropout": 0}


def kill(cluster, name):
    cluster.signal_all_of(name, signal.SIGKILL)
    cluster.exit(name, -signal.SIGKILL)


def holds_a_buffer(pid):
    with contextlib.suppress(FileNotFoundError):
        return any(
            "outlast-snapshot" in os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()
        )
    return False


def restores(lab):
    return [(event["source"], event["world_size"]) for event in lab.events("group_formed")[1:]]


def in_launcher(lab, code):
    """The variables with which ``code`` runs in an agent, and in no other process."""
    lines = ["import sys", 'if sys.orig_argv[1:3] == ["-m", "outlast"]:', f"    exec({code!r})"]
    site = lab.script("\n".join(lines), "site/sitecustomize.py").parent
    return {"PYTHONPATH": f"{site}:{lab.environment['PYTHONPATH']}"}


def test_the_coordinators_node_is_lost_and_a_spare_gets_its_shard_with_no_checkpoint(cluster, lab):
    command = [*C10D, "--snapshot-every", 1, *trainer(pause_at=6, slow=0.2, **SHORT)]
    cluster.start("ab", 2, *command)
    lab.wait_for_notes("paused", 2)
    await_copies(lab)
    at_risk = lab.events("sampled")[-1]["steps_at_risk"][1]
    assert "a failed worker would cost" in lab.spawn(*OUTLAST, "status", lab.run_dir).exits().output
    cluster.start("c", 2, *command)
    lab.wait_for_events("node_joined", 3)
    kill(cluster, "a")
    lab.allow("go")
    cluster.exit("bc")
    assert restores(lab) == [("memory", 2)]
    assert lab.events("group_formed")[1]["step"] >= 7 - at_risk
    assert (len(lab.notes("started")), lab.events("warned")) == (3, [])
    assert result(lab)["digest"] == undisturbed(2, **SHORT)["digest"]


def test_three_hosts_lose_two_in_turn_and_reshard_from_memory_each_time(network, lab):
    network.start("abc", "1:3", *C10D, "--node-timeout", 8, *trainer(slow=1, **LONG))
    await_copies(lab)
    network.hosts.cut("c", "ab")  # So it goes in silence.
    kill(network, "c")
    lab.wait_for_events("recovered", world_size=2)
    await_copies(lab)
    kill(network, "b")
    lab.allow("hurry")
    network.exit("a")
    assert restores(lab) == [("memory", 2), ("memory", 1)]
    assert all(event["step"] for event in lab.events("group_formed")[1:])
    assert (len(lab.notes("started")), lab.events("warned")) == (3, [])
    expected = undisturbed(1, **LONG)["weights"]
    torch.testing.assert_close(result(lab)["weights"], expected, rtol=0, atol=1e-3)


@pytest.mark.long
def test_a_late_replacement_takes_copies_of_the_old_snapshot_and_a_second_loss_is_survived(
    cluster, lab
):
    command = [*C10D, "--snapshot-every", 99, *trainer(slow=1, save_at=[2], **LONG)]
    cluster.start("ab", 2, *command)
    await_copies(lab)
    kill(cluster, "b")
    cluster.start("c", 2, *command)
    lab.wait_for_events("recovered")
    wait_until(lambda: holds_a_buffer(cluster.nodes["c"].pid), lab.consoles)
    steps = len(lab.notes("step"))
    lab.wait_for_notes("step", steps + 4)
    kill(cluster, "a")
    cluster.start("d", 2, *command)
    lab.allow("hurry")
    cluster.exit("cd")
    assert (restores(lab), lab.events("warned")) == ([("memory", 2)] * 2, [])
    assert result(lab)["digest"] == undisturbed(2, **LONG)["digest"]


@pytest.mark.long
def test_a_node_is_lost_while_it_writes_and_the_holder_of_its_copy_writes_instead(cluster, lab):
    stuck = "import time, outlast.storage.local as local\n"
    stuck += "local.LocalStorage.write = lambda *_: time.sleep(999)"
    command = [*C10D, "--checkpoint-every", 2, "--snapshot-every", 99, *trainer(slow=1, **LONG)]
    cluster.start("a", "1:2", *command)
    cluster.start("b", "1:2", *command, env=in_launcher(lab, stuck))
    await_copies(lab)
    assert not lab.events("checkpoint_committed")
    kill(cluster, "b")
    saved = lab.wait_for_events("checkpoint_committed")[0]
    lab.wait_for_events("recovered")
    cluster.nodes["a"].process.terminate()
    cluster.exit("a", 75)
    assert saved["step"] <= lab.events("group_formed")[1]["step"]
    assert not [e for e in lab.events("checkpoint_failed") if "left before" in e["problem"]]
    assert outlast.load(lab.run_dir)["step"] > saved["step"]


@pytest.mark.long
def test_behind_a_firewall_it_says_so_once_and_goes_on(network, lab):
    flags = [*C10D, "--node-timeout", 5, "--snapshot-every", 1]
    _, second = network.start("ab", 2, *flags, *trainer(slow=1, **LONG))
    await_copies(lab)
    network.hosts.block_ports_of("b", second.pid)
    assert "Is there a firewall" in lab.wait_for_events("warned")[0]["text"]
    steps = len(lab.notes("step"))
    lab.wait_for_notes("step", steps + 4)
    lab.allow("hurry")
    network.exit("ab")
    assert (len(lab.events("warned")), restores(lab)) == (1, [])


@pytest.mark.long
def test_with_too_little_memory_it_says_so_and_a_lost_node_goes_back_to_storage(cluster, lab):
    tight = "from outlast.agent import memory; memory.reserve_bytes = lambda: 2**40"
    command = [*C10D, "--checkpoint-every", 2, *trainer(slow=1, **LONG)]
    cluster.start("ab", "1:2", *command, env=in_launcher(lab, tight))
    assert "they need 2 x" in lab.wait_for_events("warned")[0]["text"]
    lab.wait_for_events("checkpoint_committed")
    kill(cluster, "b")
    lab.allow("hurry")
    cluster.exit("a")
    assert (len(lab.events("warned")), restores(lab)) == (1, [("storage", 1)])
