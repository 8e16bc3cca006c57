"""Recovery on a backend that fails the way NCCL does: see ``scripts/nccl_stand_in``."""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from support.runs import SCRIPTS, Lab
from support.training import result, trainer

long = pytest.mark.long
STAND_IN = SCRIPTS / "on_stand_in.py"
THREE = ("--nproc-per-node", 3)
NO_SNAPSHOTS = ("--snapshot-every", 1000)


@functools.cache
def undisturbed():
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        lab.run(*THREE, STAND_IN, *trainer())
        return result(lab)["digest"]


def replaced(lab):
    return {n["pid"] for n in lab.notes("started")} - {n["pid"] for n in lab.notes("result")}


def struck(lab):
    return {note["pid"] for note in lab.notes("fault")}


SUMS = """
    import os, sys, time, kit, outlast, torch, torch.distributed as dist
    from outlast.protocol.messages import Interrupt
    from outlast.worker.elastic_client import ElasticClient

    receive = ElasticClient._receive

    def receive_late(client, message):
        if isinstance(message, Interrupt) and os.environ["RANK"] == "1":
            kit.note("late")
            time.sleep(1)
        receive(client, message)

    ElasticClient._receive = receive_late

    @outlast.elastic
    def train(state):
        while state.step < 6:
            if state.step == 3 and state.rank == 2 and kit.once("fault"):
                kit.note("fault")
                time.sleep(0.2)
                if sys.argv[1] == "dies":
                    os.kill(os.getpid(), 9)
                raise KeyError("planted")
            state.model.bias.grad = torch.ones(1)
            dist.all_reduce(state.model.bias.grad.fill_(10))
            state.optimizer.step()
            state.commit()
            kit.note("step", step=state.step, bias=state.model.bias.item())

    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.bias)
    train(outlast.State(model=model, optimizer=torch.optim.SGD(model.parameters(), 1)))
"""


@pytest.mark.parametrize("how", ["dies", pytest.param("raises", marks=long)])
def test_a_rank_that_hears_of_a_failure_late_commits_nothing_that_an_abort_spoilt(lab, how):
    lab.run(*THREE, STAND_IN, lab.script(SUMS), how)
    assert lab.notes("fault")
    assert lab.notes("late")
    steps = {(note["step"], note["bias"]) for note in lab.notes("step")}
    assert steps == {(step, -30 * step) for step in range(1, 7)}


def test_groups_that_all_wait_for_a_dead_rank_are_aborted_together(lab):
    script = """
        import kit, outlast, torch, torch.distributed as dist
        kit.note("started")

        @outlast.elastic
        def train(state):
            groups = [dist.new_group() for _ in range(3)]
            while state.step < 4:
                if state.step == 2 and state.rank == 1 and kit.once("fault"):
                    kit.die()
                for group in groups:
                    dist.all_reduce(torch.ones(1), group=group)
                state.commit()
            kit.note("result")

        train(outlast.State())
    """
    lab.run("--nproc-per-node", 2, STAND_IN, lab.script(script))
    assert replaced(lab) == struck(lab) != set()


def test_when_no_abort_returns_a_kill_still_costs_one_step_and_one_restart(lab):
    lab.allow("aborts-hang")
    command = trainer(faults=[["backward", 5, 1]], lockstep=True)
    lab.run(*THREE, *NO_SNAPSHOTS, "--max-restarts", 1, STAND_IN, *command)
    assert len(lab.notes("abort hangs")) == 2
    assert lab.events("group_formed", source="memory", step=5)
    assert result(lab)["digest"] == undisturbed()


def test_a_kill_anywhere_in_a_step_replaces_only_the_killed(lab):
    points = ["forward", "backward", "optimizer", "committed"]
    faults = [[point, 2 * i + 1, i % 3] for i, point in enumerate(points)]
    run = lab.run(*THREE, STAND_IN, *trainer(faults=faults))
    assert len(struck(lab)) == len(faults)
    assert replaced(lab) == struck(lab)
    assert result(lab)["digest"] == undisturbed()
    assert "Traceback" not in run.output


@long
@pytest.mark.parametrize("rank", [0, 2])
def test_a_kill_while_the_communicator_connects_costs_no_survivor(lab, rank):
    faults = [["backward", 3, 1], ["connecting", 3, rank], ["forward", 8, 2, "raise"]]
    lab.run(*THREE, STAND_IN, *trainer(faults=faults, lockstep=True))
    assert len(lab.notes("fault")) == 3
    assert len(replaced(lab)) == 2
    assert result(lab)["digest"] == undisturbed()


@long
def test_a_script_with_a_group_of_its_own_loses_one_step(lab):
    faults = [["backward", 5, 1], ["forward", 8, 0, "raise"]]
    lab.run(*THREE, *NO_SNAPSHOTS, STAND_IN, *trainer(faults=faults, own_group=True, lockstep=True))
    assert [event["step"] for event in lab.events("group_formed", source="memory")] == [5, 8]
    assert result(lab)["digest"] == undisturbed()


@long
@pytest.mark.parametrize("own_group", [False, True])
def test_a_long_evaluation_is_finished_though_the_other_survivor_is_stuck(lab, own_group):
    script = """
        import sys, time, kit, outlast, torch, torch.distributed as dist
        if sys.argv[1] == "True":
            dist.init_process_group()

        @outlast.elastic
        def train(state):
            for _ in state.data:
                if state.step == 2 and state.rank == 2 and kit.once("fault"):
                    kit.wait_for("evaluating")
                    kit.die()
                dist.all_reduce(torch.ones(1))
                state.commit()
                if state.step == 2 and state.rank == 0:
                    kit.once("evaluating")
                    time.sleep(8)
                    kit.note("evaluated")
            kit.note("result")

        train(outlast.State(data=outlast.Data(range(12), 3)))
    """
    lab.allow("aborts-hang")
    lab.run(*THREE, *NO_SNAPSHOTS, STAND_IN, lab.script(script), own_group)
    assert len(lab.notes("fault")) == len(lab.notes("evaluated")) == 1
    assert lab.events("group_formed", source="memory", step=2)
    assert not lab.events("hung")


GRAPHS = """
    import kit, outlast, torch, torch.distributed as dist
    kit.note("started")
    graphs = []

    def capture(work):
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin()
        work()
        graphs[-1].capture_end()

    @outlast.elastic
    def train(state):
        capture(lambda: None)
        capture(lambda: dist.all_reduce(torch.ones(1)))
        while state.step < 6:
            if state.step == 4 and state.rank == 1 and kit.once("fault"):
                kit.die()
            dist.all_reduce(torch.ones(1))
            state.commit(regroup=state.step == 1)
        kit.note("result", reset=[graph.was_reset for graph in graphs])

    train(outlast.State())
"""


def test_graphs_with_collectives_are_reset_so_that_an_abort_can_end(lab):
    lab.run("--nproc-per-node", 2, STAND_IN, lab.script(GRAPHS))
    assert replaced(lab) == struck(lab) != set()
    assert lab.notes("result", rank=0)[0]["reset"] == [False, True, False, True, False, False]


@long
def test_an_abort_that_hangs_in_a_planned_regroup_costs_no_step(lab):
    lab.allow("aborts-hang")
    lab.allow("fault")
    lab.run("--nproc-per-node", 2, "--max-restarts", 0, STAND_IN, lab.script(GRAPHS))
    assert len(lab.notes("abort hangs")) == 2
    assert lab.events("group_formed", source="memory", step=2)


@long
def test_a_gpu_that_holds_up_all_ranks_costs_no_state(lab):
    script = """
        import kit, outlast, torch, torch.distributed as dist
        from nccl_stand_in import device

        @outlast.elastic
        def train(state):
            while state.step < 6:
                if state.step == 3 and state.rank == 1 and kit.once("fault"):
                    device.kernels.append(device.EndlessKernel())
                dist.all_reduce(torch.ones(1), async_op=True)
                state.commit()

        train(outlast.State())
    """
    run = lab.run(*THREE, *NO_SNAPSHOTS, "--hang-timeout", 4, STAND_IN, lab.script(script))
    assert "every rank waits for its GPU" in run.output
    assert [event["rank"] for event in lab.events("hung")] == [1]
    assert lab.events("group_formed", source="peers", step=3)


@pytest.mark.parametrize(
    ("layout", "how"),
    [
        ("hsdp", "aborts"),
        *(
            pytest.param(*each, marks=long)
            for each in [("fsdp", "aborts"), ("stages", "aborts"), ("tensor+fsdp", "aborts")]
            + [(layout, how) for layout in ("hsdp", "stages") for how in ("aborts-hang", "own")]
        ),
    ],
)
def test_sharded_layouts_keep_their_bits_and_with_replicas_their_step(lab, layout, how):
    def train(*flags, run_dir=True, **options):
        job = SCRIPTS / "layouts.py", layout, json.dumps(options | {"own_group": how == "own"})
        lab.run("--nproc-per-node", 4, *flags, STAND_IN, *job, run_dir=run_dir)
        return {note["rank"]: note["weights"] for note in lab.notes("result")}

    expected, replicated = train(run_dir="calm"), layout in ("hsdp", "stages")
    lab.allow(how)
    faults = [[4, 0, "backward"], [8, 3, "before update"]]
    assert train("--snapshot-every", 1000 if replicated else 2, faults=faults) == expected
    assert len(lab.notes("fault")) == 2
    if replicated:
        assert [event["step"] for event in lab.events("group_formed", source="memory")] == [3, 7]
