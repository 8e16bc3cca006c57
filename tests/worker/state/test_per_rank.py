"""Real runs whose ranks hold different parts of the state."""

import pytest

STAGES = """
    import sys, kit, outlast, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    habits = sys.argv[1:]

    def build():
        rank = dist.get_rank()
        torch.manual_seed(0 if "seeded" in habits else rank % 2)
        model = torch.nn.Sequential()
        model.add_module(f"stage{rank % 2 * ('names' in habits)}", torch.nn.Linear(4, 5))
        if "fsdp" in habits:
            mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "stage"))
            fully_shard(model, mesh=mesh["data"])
        own = outlast.PerRank if "per-rank" in habits else lambda value: value
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return outlast.State(model=own(model), optimizer=own(optimizer))

    @outlast.elastic
    def train(state):
        while state.step < (4 if "short" in habits else 8):
            dist.barrier()
            if "kill" in habits and (state.step, state.rank) == (3, 1) and kit.once("fault"):
                kit.die()
            state.optimizer.zero_grad()
            (state.model(torch.ones(4)) - state.rank % 2).square().sum().backward()
            dist.barrier()
            state.optimizer.step()
            state.commit()
        parts = [getattr(p, "_local_tensor", p).tolist() for p in state.model.parameters()]
        kit.note("result", step=state.step, parts=parts)

    train(build)
"""


def results(lab):
    found = {note["rank"]: note["parts"] for note in lab.notes("result", step=8)}
    (lab.folder / "notes.jsonl").unlink()
    return found


@pytest.mark.parametrize(
    ("workers", "habits"),
    [
        (2, ["seeded"]),
        (4, ["fsdp", "per-rank"]),
        pytest.param(2, ["names", "per-rank"], marks=pytest.mark.long),
        pytest.param(2, ["names"], marks=pytest.mark.long),
        pytest.param(4, ["fsdp"], marks=pytest.mark.long),
    ],
)
def test_ranks_that_train_their_own_weights_get_them_back(lab, workers, habits):
    command = [
        "--reopen",
        "--nproc-per-node",
        workers,
        "--snapshot-every",
        2,
        lab.script(STAGES),
        *habits,
    ]
    lab.run(*command, run_dir="calm")
    expected = results(lab)
    assert expected[0] != expected[1]
    lab.run(*command, "kill", "short")
    assert lab.notes("fault")
    lab.run(*command)
    assert results(lab) == expected


@pytest.mark.parametrize(
    ("flags", "habits", "said"),
    [
        ([2], [], "began with rank 0's values in place of their own"),
        ([2, "--min-workers", 1], ["seeded"], "this job may change its size"),
    ],
)
def test_parts_that_could_not_be_given_back_are_refused_by_name(lab, flags, habits, said):
    run = lab.run("--nproc-per-node", *flags, lab.script(STAGES), *habits, code=2)
    assert said in run.said[-1]
    assert "'model'" in run.said[-1]
    assert "outlast.PerRank" in run.said[-1]
    assert not lab.events("worker_failed")


def test_a_per_rank_value_whose_node_is_lost_is_not_begun_anew(cluster, lab):
    script = lab.script("""
        import kit, outlast, torch.distributed as dist

        @outlast.elastic
        def train(state):
            while state.step < 6:
                dist.barrier()
                if state.step == 4 and not kit.allowed("go"):
                    kit.note("paused")
                    while not kit.allowed("go"):
                        outlast.heartbeat()
                        dist.barrier()
                state.own += 1 + state.rank
                state.commit(checkpoint=state.step == 1)
            kit.note("result", own=state.own)

        train(outlast.State(own=outlast.PerRank(0)))
    """)
    cluster.start("ab", 2, "--rdzv-backend", "c10d", script)
    lab.wait_for_notes("paused", 2)
    cluster.nodes["b"].process.kill()
    cluster.nodes["b"].process.wait()
    lab.wait_for_events("node_left", lost=True)
    lab.allow("go")
    cluster.start("c", 2, "--rdzv-backend", "c10d", script)
    cluster.exit("ac")
    assert {note["rank"]: note["own"] for note in lab.notes("result")} == {0: 6, 1: 12}


SYMMETRIC = """
    import sys, kit, outlast, torch, torch.distributed as dist

    def build():
        rank = dist.get_rank()
        torch.manual_seed(rank if sys.argv[1] == "seeded by rank" else 0)
        model = torch.nn.Linear(2, 1)
        model.weight.data += rank
        return outlast.State(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))

    @outlast.elastic
    def train(state):
        model = outlast.ddp(state.model) if sys.argv[1] == "ddp" else state.model
        while state.step < 2:
            state.optimizer.zero_grad()
            model(torch.ones(2)).backward()
            state.optimizer.step()
            state.commit()

    train(build)
"""


def test_experts_that_would_never_train_apart_are_refused_too(lab):
    run = lab.run("--nproc-per-node", 3, lab.script(SYMMETRIC), "experts", code=2)
    assert "'model' was built with other weights on each rank" in run.said[-1]
    assert not lab.checkpoints()


@pytest.mark.parametrize("how", ["ddp", "seeded by rank"])
def test_replicas_may_begin_with_other_weights(lab, how):
    run = lab.run("--nproc-per-node", 2, lab.script(SYMMETRIC), how)
    assert "finished at step 2" in run.said[-1]
