"""Workers of one machine die, and training goes on to the same weights."""

import re
import statistics

import psutil
import pytest
import torch

import outlast
from support.training import result, trainer, undisturbed

FOUR = ("--nproc-per-node", 4)


def assert_only_the_killed_were_replaced(lab, faults, workers=4):
    killed = {note["pid"] for note in lab.notes("fault")}
    assert len(lab.notes("fault")) == len(faults)
    started = {note["pid"] for note in lab.notes("started")}
    assert started - killed == {note["pid"] for note in lab.notes("result")}
    assert len(started - killed) == workers


def assert_no_worker_went_back(lab):
    for rank in range(4):
        steps = [note["step"] for note in lab.notes("step", rank=rank)]
        assert steps == sorted(steps)
        pids = [(note["pid"], note["step"]) for note in lab.notes("step", rank=rank)]
        assert len(set(pids)) == len(pids)


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_kill_anywhere_in_a_step_costs_that_step_at_most(lab, rank):
    points = ["forward", "backward", "optimizer", "updated", "committed"]
    faults = [[point, 2 * i + 1, rank] for i, point in enumerate(points)] + [["end", 0, rank]]
    # The save keeps the second kill from overtaking the news of the first recovery.
    run = lab.run(*FOUR, *trainer(faults=faults, save_at=[2]))
    assert result(lab)["digest"] == undisturbed()["digest"]
    assert_only_the_killed_were_replaced(lab, faults)
    assert_no_worker_went_back(lab)
    failures = [line for line in run.said if "killed" in line]
    assert len(failures) == len(faults)
    assert re.fullmatch(
        rf"rank {rank} on \S+ was killed by SIGKILL at step 1; replacing.*", failures[0]
    )
    assert re.search(r"recovered in \d+\.\d\d s: step 2 is done on 4 workers", run.output)
    assert "Traceback" not in run.output


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("point", ["script", "forming", "entry", "backward"])
@pytest.mark.long
def test_a_kill_before_the_first_step(lab, point, rank):
    faults = [[point, 0, rank]]
    lab.run(*FOUR, *trainer(faults=faults))
    assert result(lab)["digest"] == undisturbed()["digest"]
    assert_only_the_killed_were_replaced(lab, faults)


def test_kills_during_another_recovery(lab):
    faults = [
        ["backward", 2, 1], ["forming", 2, 0],
        ["backward", 5, 3], ["restore", 5, 2],
        ["forward", 8, 0], ["entry", 8, 0], ["entry", 8, 1],
    ]  # fmt: skip
    lab.run(*FOUR, *trainer(faults=faults, lockstep=True))
    assert result(lab)["digest"] == undisturbed()["digest"]
    assert_only_the_killed_were_replaced(lab, faults)
    assert_no_worker_went_back(lab)


def test_a_network_error_between_live_workers_costs_a_step(lab):
    lab.run("--nproc-per-node", 2, *trainer(faults=[["forward", 4, 1, "cut"]]))
    assert lab.notes("fault")
    assert [event["step"] for event in lab.events("recovered", source="peers")] == [5]
    assert len(lab.notes("started")) == 2
    assert result(lab)["digest"] == undisturbed(2)["digest"]


def test_two_and_three_kills_at_once(lab):
    faults = [["forward", 3, rank, "meet"] for rank in (0, 1)]
    faults += [["updated", 7, rank, "meet"] for rank in (0, 2, 3)]
    lab.run(*FOUR, *trainer(faults=faults))
    assert result(lab)["digest"] == undisturbed()["digest"]
    assert_only_the_killed_were_replaced(lab, faults)


def test_loaders_a_rebuilt_state_and_a_collective_after_the_update_cost_no_more_steps(lab):
    faults = [["backward", 2, 0], ["updated", 5, 1], ["optimizer", 8, 2]]
    lab.run(*FOUR, *trainer(faults=faults, loaders=2, factory=True, late_collective=True))
    assert result(lab)["digest"] == undisturbed()["digest"]
    assert_only_the_killed_were_replaced(lab, faults)
    assert {event["source"] for event in lab.events("group_formed")} == {"script", "peers"}


def test_when_every_rank_is_dirty_all_go_back_to_the_snapshot(lab):
    faults = [["updated", 5, rank, "meet", "raise"] for rank in range(2)]
    lab.run("--nproc-per-node", 2, "--snapshot-every", 2, *trainer(faults=faults))
    assert len(lab.notes("fault")) == 2
    assert lab.events("group_formed", source="memory", step=4)
    assert result(lab)["digest"] == undisturbed(2)["digest"]
    assert len(lab.notes("started")) == 2


def test_stock_ddp_recovers_also_in_a_generations_first_step(lab):
    faults = [["backward", 3, 1], ["backward", 3, 2], ["forward", 4, 0]]
    lab.run(*FOUR, *trainer(faults=faults, stock=True))
    assert result(lab)["digest"] == undisturbed(stock=True)["digest"]
    assert_only_the_killed_were_replaced(lab, faults)
    assert_no_worker_went_back(lab)


def test_batchnorm_ema_a_fused_optimizer_and_a_grad_scaler_recover(lab):
    options = {"batchnorm": True, "ema": True, "fused": True, "scaler": True, "samples": 48}
    faults = [["backward", 2, 0], ["unscaled", 4, 1], ["optimizer", 7, 0], ["forward", 10, 1]]
    lab.run("--nproc-per-node", 2, *trainer(faults=faults, **options))
    assert_only_the_killed_were_replaced(lab, faults, workers=2)
    assert result(lab)["digest"] == undisturbed(2, **options)["digest"]
    assert result(lab)["scale"] == undisturbed(2, **options)["scale"] > 65536
    assert outlast.load(lab.run_dir)["model"]["norm.num_batches_tracked"] == 12 * 4


def test_with_its_own_process_group_a_failure_costs_a_restart_and_one_step(lab):
    faults = [["backward", 7, 1], ["forward", 9, 0, "raise"]]
    lab.run("--nproc-per-node", 2, *trainer(faults=faults, own_group=True, lockstep=True))
    assert len(lab.notes("fault")) == 2
    assert len(lab.notes("started")) == 6
    assert [event["step"] for event in lab.events("group_formed", source="memory")] == [7, 9]
    assert result(lab)["digest"] == undisturbed(2)["digest"]


@pytest.mark.parametrize("batch", [7, pytest.param(3, marks=pytest.mark.long)])
def test_a_shrinking_job_has_the_samples_and_gradients_of_one_process(lab, batch):
    options = {"batch": batch, "samples": 22, "dropout": 0, "gradients": True, "steps": 10}
    faults = [["forward", 3, 0], ["forward", 6, 1]]
    lab.run(*FOUR, "--max-restarts", 0, "--min-workers", 2, *trainer(faults=faults, **options))
    assert len(lab.notes("fault")) == len(lab.notes("result")) == 2
    alone = undisturbed(1, **options)
    whole_steps = set()
    for expected in alone["steps"]:
        made = lab.notes("step", step=expected["step"])
        for note in made:
            torch.testing.assert_close(note["gradient"], expected["gradient"], rtol=0, atol=1e-5)
            assert note["seen"] == expected["seen"][note["rank"] :: note["size"]]
        whole_steps |= {note["size"] for note in made if len(made) == note["size"]}
    assert whole_steps == {4, 3, 2}
    assert any(not note["seen"] for note in lab.notes("step"))


def test_survivors_go_on_while_the_replacement_starts(lab):
    script = lab.script("""
        import os, kit, torch.distributed as dist, outlast
        if not kit.once("first-" + os.environ["RANK"]):
            kit.wait_for("shrunk")

        @outlast.elastic
        def train(state):
            while state.sizes[-1:] != [3] or 2 not in state.sizes:
                if state.step == 2 and state.rank == 0 and kit.once("kill"):
                    kit.die()
                dist.barrier()
                state.sizes.append(state.world_size)
                if state.world_size == 2:
                    kit.once("shrunk")
                state.commit()
            kit.note("result", sizes=state.sizes)

        train(outlast.State(sizes=[]))
    """)
    lab.run("--nproc-per-node", 3, "--min-workers", 2, script)
    assert len(lab.notes("fault")) == 1
    first, *others = [note["sizes"] for note in lab.notes("result")]
    assert others == [first, first]
    assert re.fullmatch("33?2+3", "".join(map(str, first)))


def test_a_job_that_cannot_go_on_saves_what_its_survivors_hold(lab):
    command = [*FOUR, "--max-restarts", 0, *trainer(faults=[["backward", 5, 2]], lockstep=True)]
    run = lab.run(*command, code=1)
    assert "rank 2" in run.said[-1]
    assert "resumes from step-00000005" in run.output
    lab.run(*command)
    assert result(lab)["digest"] == undisturbed()["digest"]


def test_a_crash_at_the_same_place_each_time_ends_the_run(lab):
    run = lab.run(*FOUR, *trainer(faults=[["backward", 3, 1]], repeat=True), code=1)
    assert len(lab.notes("fault")) == 4
    assert "3 restarts brought no progress" in run.output


def test_a_wait_that_gloo_never_wakes_does_not_hold_up_a_regroup(lab):
    script = """
        import os, threading, kit, torch, outlast.worker.comm.process_groups
        import torch.distributed as dist
        outlast.worker.comm.process_groups._shut_down = lambda *_: None  # As if gloo had missed it.
        kept, x = [], torch.ones(3, 9)
        WAITS = {
            "none": lambda _: dist.all_reduce(x.clone(), async_op=True),
            "collective": lambda _: dist.all_reduce(x.clone()),
            "send": lambda _: dist.send(x, 0),
            "backward": lambda model: model(x).sum().backward(),
            "buffers": lambda model: model(x),
            "wrapping": lambda model: torch.nn.parallel.DistributedDataParallel(model.module),
        }

        @outlast.elastic(max_failures=9)
        def train(state):
            if state.generation < len(WAITS):
                name = list(WAITS)[state.generation]
                layer = torch.nn.BatchNorm1d(9) if name == "buffers" else torch.nn.Linear(9, 9)
                model = outlast.ddp(layer)
                if state.rank == 0:
                    kept.append(dist.group.WORLD)
                    kit.wait_for(name)
                else:
                    kit.once(name)
                    try:
                        WAITS[name](model)
                    except outlast.Regroup:
                        kit.note("freed", wait=name)
                        raise
                raise RuntimeError("time to regroup")
            kit.note("regrouped", threads=[thread.name for thread in threading.enumerate()])

        train(outlast.State())
        os._exit(0)
    """
    lab.run("--nproc-per-node", 2, lab.script(script))
    assert not lab.events("worker_failed")
    freed = [note["wait"] for note in lab.notes("freed")]
    assert freed == ["collective", "send", "backward", "buffers", "wrapping"]
    assert "outlast-drop" in lab.notes("regrouped", rank=1)[0]["threads"]


def test_a_survivor_that_does_not_come_back_is_replaced(lab):
    script = lab.script("""
        import kit, torch.distributed as dist, outlast

        @outlast.elastic
        def train(state):
            while state.step < 5:
                dist.barrier()
                if state.step == 2 and state.rank == 1 and kit.once("stuck"):
                    kit.sleep_for_ever()
                if state.step == 2 and state.rank == 2 and kit.once("kill"):
                    kit.wait_for("stuck")
                    kit.die()
                dist.barrier()
                state.commit()
            kit.note("result")

        train(outlast.State())
    """)
    run = lab.run("--nproc-per-node", 3, "--regroup-timeout", 2, script)
    assert "did not come back to regroup within 2 s" in run.output
    assert "in sleep_for_ever" in run.output
    assert len(lab.notes("result")) == 3


@pytest.mark.long
def test_fifty_recoveries_leave_descriptors_threads_and_memory_flat(lab):
    faults = [["backward", 2 * i + 1, 1 + i % 3] for i in range(50)]
    run = lab.start(*FOUR, *trainer(faults=faults, steps=102, pause_at=101))

    def agent_and_fork_server():
        agent = psutil.Process(run.pid)
        both = [agent, *agent.children()]
        return [(p.num_fds(), p.num_threads(), p.memory_info().rss) for p in both]

    lab.wait_for_notes("fault", 10)
    early = agent_and_fork_server()
    lab.wait_for_notes("paused", 4)
    late = agent_and_fork_server()
    lab.allow("go")
    run.exits()
    assert_only_the_killed_were_replaced(lab, faults)
    # The early sample is taken in the middle of a recovery, when a worker's worth may be absent.
    for (fds, threads, rss), (late_fds, late_threads, late_rss) in zip(early, late, strict=True):
        assert late_fds <= fds + 12
        assert late_threads <= threads + 4
        assert late_rss <= rss + 4 * 2**20
    entries = lab.notes("entered", rank=0)
    assert len(entries) >= 51
    for measure, slack in (("fds", 1), ("threads", 1), ("rss", 4 * 2**20)):
        before, after = (
            [entry[measure] for entry in part] for part in (entries[5:15], entries[-10:])
        )
        assert statistics.median(after) <= statistics.median(before) + slack, measure


@pytest.mark.parametrize("how", ["dies", "raises"])
def test_with_its_own_process_group_a_culprit_is_named_though_its_peer_reports_first(lab, how):
    script = """
        import os, socket, sys, kit, outlast, psutil, torch.distributed as dist
        dist.init_process_group("gloo")

        @outlast.elastic
        def train(state):
            dist.barrier()
            if state.rank == 1 and sys.argv[1] == "raises":
                raise KeyError("planted")
            if state.rank == 1:  # As in any death, its sockets close before its exit is seen.
                for peer in psutil.Process().net_connections("tcp"):
                    if peer.raddr:
                        socket.socket(fileno=os.dup(peer.fd)).shutdown(socket.SHUT_RDWR)
                kit.wait_for("lost")
                kit.die()
            try:
                dist.barrier()
            finally:
                kit.once("lost")

        train(outlast.State())
    """
    run = lab.run("--nproc-per-node", 2, "--max-restarts", 0, lab.script(script), how, code=1)
    (failed,) = lab.events("worker_failed")
    assert failed["failure"]["rank"] == 1
    assert "being stopped" not in run.output
    assert run.said[-1].startswith("rank 1 on")
