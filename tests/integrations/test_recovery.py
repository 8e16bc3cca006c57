"""``Recovery`` in a small DDP loop of its own: a failure costs one step, and changes no bit."""

import collections
import contextlib
import pathlib
import pickle
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.core.failures import root_cause
from outlast.errors import CheckpointError
from outlast.protocol.values import ExitCode
from support.gpus import on_gpus

JOB = """
    import os, sys, threading, kit, torch, torch.distributed as dist
    from outlast.integrations import recovery, run

    fault, victim = sys.argv[1], sys.argv[2]
    device = "cuda" if sys.argv[3:] else "cpu"
    dist.init_process_group("nccl" if sys.argv[3:] else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    def strike(step, place):
        name, _, where = fault.partition(" ")
        if (step, place) != (5, where) or not kit.once(f"struck{rank}"):
            return
        if name == "kill-all":
            pids = [None] * size
            dist.all_gather_object(pids, os.getpid())
            if rank:
                threading.Event().wait()
            os.kill(pids[1], 9)
        if victim not in (str(rank), os.environ.get("NODE")):
            return
        if name.startswith("kill"):
            kit.die()
        kit.note("fault")
        if name == "raise":
            raise RuntimeError("a planted bug")
        threading.Event().wait()

    def train(keeper):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 300), torch.nn.Dropout(), torch.nn.Linear(300, 1)
        model = torch.nn.Sequential(*layers)
        model.register_buffer("mask", torch.full((2,), -torch.inf))
        optimizer = torch.optim.Adam(model.to(device).parameters(), 0.1)
        torch.manual_seed(rank)
        start = 0
        if restored := keeper and keeper.restore():
            start = restored.step
            model.load_state_dict(restored.shared["model"])
            optimizer.load_state_dict(restored.shared["optimizer"])
            recovery.set_random_state(restored.ranks[rank])
        if keeper:
            kit.note("started", step=start)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(start + 1, 9):
            if keeper:
                strike(step, "forward")
            optimizer.zero_grad()
            wrapped(torch.randn(2, 4, device=device)).square().sum().backward()
            if keeper:
                strike(step, "backward")
                keeper.before_update(recovery.random_state())
            optimizer.step()
            if keeper:
                strike(step, "update")
                keeper.commit(
                    step, lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                )
                client.log(step, {})
                keeper._stager.finish()
        return [weight.tolist() for weight in model.parameters()]

    client = run.RunClient(size, "", ".")
    keeper = recovery.Recovery(client)
    with keeper.guard():
        got = train(keeper)
    kit.note("result", same=got == train(None))
    dist.destroy_process_group()
"""


def starts(lab):
    return sorted({note["step"] for note in lab.notes("started")})


@pytest.mark.parametrize(
    ("fault", "victim", "workers", "blamed"),
    [
        ("kill backward", 0, 2, "rank 0 on .* was killed by SIGKILL"),
        ("kill update", 1, 2, "rank 1 on .* was killed by SIGKILL"),
        ("raise forward", 1, 2, "rank 1 on .* failed with RuntimeError: a planted bug"),
        ("raise forward", 0, 1, "rank 0 on .* failed with RuntimeError: a planted bug"),
        ("hang forward", 1, 2, "rank 1 on .* hung"),
    ],
)
def test_a_failure_costs_at_most_the_step_that_it_broke(lab, fault, victim, workers, blamed):
    flags = ["--hang-timeout", 4] * fault.startswith("hang")
    job = lab.run("--nproc-per-node", workers, *flags, lab.script(JOB), fault, victim)
    assert len(lab.notes("fault")) == 1
    assert re.search(blamed, job.output)
    # In an update, the survivor may be asked for its state just before it begins its own.
    assert starts(lab) in ([0, 4], [0, 5] if "update" in fault else None)
    assert [event["source"] for event in lab.events("recovered")] == ["memory"]
    assert [note["same"] for note in lab.notes("result")] == [True] * workers


def test_if_all_workers_die_it_costs_the_steps_since_a_snapshot(lab):
    lab.run("--nproc-per-node", 2, "--snapshot-every", 3, lab.script(JOB), "kill-all forward", 0)
    assert len(lab.notes("fault")) == 1
    assert starts(lab) == [0, 3]
    assert [note["same"] for note in lab.notes("result")] == [True, True]


def test_a_job_with_no_restart_left_stores_its_last_step_for_the_next(lab):
    command = "--nproc-per-node", 2, "--max-restarts", 0, lab.script(JOB), "kill forward", 1
    assert "resumes from the snapshot of step 4" in lab.run(*command, code=1).output
    assert "resuming from the snapshot of step 4" in lab.run(*command).output
    assert starts(lab) == [0, 4]
    assert [note["same"] for note in lab.notes("result")] == [True, True]

    (shard,) = lab.run_dir.glob("last-snapshot/*/*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "is passed over" in lab.run(*command).output
    assert [note["step"] for note in lab.notes("started")[-2:]] == [0, 0]


def test_a_stored_snapshot_cannot_run_code():
    import torch

    from outlast.worker.snapshot import unpickling

    loads = unpickling.wary()
    plain = [ExitCode.FAILED, {1}, torch.float16, collections.OrderedDict(a=1), pathlib.Path("a")]
    assert loads(pickle.dumps(plain), None) == plain
    for value in (print, subprocess.Popen, torch.load, [].append):
        with pytest.raises(CheckpointError, match="could run code"):
            loads(pickle.dumps(value), None)


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_the_links_gather_any_amount_and_let_no_stranger_in(monkeypatch, size):
    from outlast.integrations.recovery.links import RankLinks

    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(size))
    addresses, barrier = [None] * size, threading.Barrier(size)
    rounds = [[b""] * size, [bytes([n]) * (n % 2 * 5_000_000 + 1) for n in range(size)]]

    def work(rank):
        def gather(own):
            addresses[rank] = own
            with socket.create_connection(own[:2]) as stranger:
                stranger.sendall(b"0" * 40)
            barrier.wait()
            return addresses

        with contextlib.closing(RankLinks(rank, size, gather)) as links:
            assert [links.gather(each[rank]) for each in rounds] == rounds
            if rank:
                with pytest.raises(ConnectionError) as raised:
                    links.gather(b"")
                assert root_cause.lost_peer(str(raised.value))

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(work, range(size)))


@pytest.mark.parametrize("lost", ["a", "b"], ids=["the coordinator's", "another"])
def test_a_lost_node_costs_at_most_the_step_that_it_broke(cluster, lab, lost):
    command = ["--node-timeout", 3, lab.script(JOB), "hang forward", lost]
    cluster.start("ab", "1:2", *command)
    lab.wait_for_notes("fault")
    cluster.start("c", "1:2", *command)
    lab.wait_for_events("node_joined", 3)
    cluster.signal_all_of(lost, signal.SIGKILL)
    cluster.exit(lost, -9)
    cluster.exit({"a", "b", "c"} - {lost})
    assert starts(lab) == [0, 4]
    assert [note["same"] for note in lab.notes("result")] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["kill forward", "kill backward"])
def test_a_survivor_is_saved_while_nccl_waits_for_a_dead_peer(lab, fault):
    lab.run(*on_gpus(lab, 2), lab.script(JOB), fault, 1, "on GPUs")
    assert len(lab.notes("fault")) == 1
    assert starts(lab) == [0, 4]
    assert [note["same"] for note in lab.notes("result")] == [True, True]


def test_numpys_state_is_exact_after_any_draws():
    import numpy as np

    from outlast.integrations import recovery

    for draw in (np.random.randn, np.random.randn, np.random.rand, float, np.random.randn):
        draw()
        saved, expected = recovery.random_state(), np.random.randn(3).tolist()
        for _ in range(2):
            recovery.set_random_state(saved)
            assert recovery.random_state()["random.numpy"] == saved["random.numpy"]
            assert np.random.randn(3).tolist() == expected
        recovery.set_random_state(saved)
