"""Real workers end with the weights and the losses of one plain ``python`` process."""

import pytest

from support.invariant import alone, job, outcome
from support.runs import SCRIPTS

long = pytest.mark.long
ALL = {"habits": True, "bf16": True}


def run(lab, workers, *flags, **options):
    done = lab.run("--nproc-per-node", workers, *flags, *job(**options))
    assert outcome(lab) == alone(**options)
    assert len(lab.notes("fault")) == len(options.get("kills", []))
    return done


@pytest.mark.parametrize("workers", [*(pytest.param(n, marks=long) for n in (1, 2, 3, 4)), 7])
def test_any_number_of_workers_gives_the_same_bits(lab, workers):
    """Each epoch's last batch has three micro-batches, so there some workers have none."""
    done = run(lab, workers, **ALL)
    assert "warning" not in done.output.lower()
    losses = alone(**ALL)[1]
    for event in lab.events("progressed"):
        assert event["metrics"]["loss"] == pytest.approx(losses[event["step"] - 1], rel=1e-10)
    assert lab.events("progressed")[-1]["metrics"]["tenth"] == 0.09999999999854481


@pytest.mark.parametrize(
    "options",
    [
        {"stock": True, "loaders": 2},
        pytest.param({"stream": True}, marks=long),
        pytest.param({"stream": True, "loaders": 1}, marks=long),
        pytest.param({"batch": 3, "micro": 4}, marks=long),
        pytest.param({"compile": True, "steps": 5, "batch": 21}, marks=long),
    ],
    ids=str,
)
@long
def test_other_ways_to_load_and_to_wrap(lab, options):
    run(lab, 3, **options)


@pytest.mark.parametrize("backend", [[], [SCRIPTS / "on_stand_in.py"]], ids=["gloo", "stand-in"])
def test_kills_and_shrinks_change_nothing(lab, backend):
    """The first worker is replaced. Then the job shrinks, while gradients add up over steps."""
    kills = [["backward", 2, 0], ["forward", 4, 3], ["updated", 6, 1]]
    run(lab, 4, "--max-restarts", 1, "--min-workers", 2, *backend, kills=kills, **ALL)
    assert {note["size"] for note in lab.notes("step")} == {2, 3, 4}


@long
def test_a_worker_that_hangs_is_the_one_replaced(lab):
    lab.run("--nproc-per-node", 3, "--hang-timeout", 10, *job(hangs=[1, 3]))
    assert outcome(lab) == alone()
    assert [event["failure"]["rank"] for event in lab.events("worker_failed")] == [1]


@long
def test_growth_and_a_resume_on_another_size_change_nothing(cluster, lab):
    """Both fall between two steps of the critic's optimizer."""
    options = ALL | {"pause": [1, "grown"]}
    cluster.start("a", "1:2", "--nproc-per-node", 2, *job(**options), last_call_s=0)
    lab.wait_for_notes("paused")
    cluster.start(
        "b", "1:2", "--nproc-per-node", 2, *job(**options | {"pause": None}), last_call_s=0
    )
    lab.wait_for_notes("started", 4)
    lab.allow("grown")
    cluster.exit("ab")
    assert {note["size"] for note in lab.notes("step")} == {2, 4}
    assert outcome(lab) == alone(**options)
    (lab.folder / "notes.jsonl").unlink()
    run(lab, 3, "--reopen", steps=12, **ALL)
    assert lab.notes("step")[0]["step"] == 9


@pytest.mark.parametrize("loaders", [1, pytest.param(0, marks=long)])
def test_a_slow_worker_gets_fewer_micro_batches_and_nothing_moves(lab, loaders):
    run(lab, 3, slow=1, steps=12, batch=23, micro=2, loaders=loaders)
    assert lab.notes("step", rank=1, step=1)[0]["samples"] == 8
    assert lab.notes("step", rank=1, step=11)[0]["samples"] == 4
    assert len(lab.events("group_formed")) == 1


@long
def test_unlike_workers_are_refused_before_the_first_step(lab):
    lab.script(
        """
        import os, runpy, sys
        os.environ["OMP_NUM_THREADS"] = str(1 + int(os.environ["RANK"]))
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
        """
    )
    done = lab.run("--nproc-per-node", 2, "script.py", *job(), code=2)
    assert "the number of threads is 1 on rank 0 and 2 on rank 1" in done.output
    assert not lab.notes("step")


@long
def test_bad_steps_are_judged_alike_at_any_size(lab):
    run(lab, 3, bad=True, steps=24)
    decided = {
        (e["decision"]["action"], e["decision"]["cause"]) for e in lab.events("step_decided")
    }
    assert {("skip", "nonfinite"), ("skip", "spike"), ("omit", "unloadable")} <= decided


SETUPS = """
    import sys, kit, outlast, torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    how = sys.argv[1]

    class Own(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.full((4,), dist.get_rank() + n / 9) for n in range(40))

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout())
        dataset = Own() if how == "split" else torch.randn(40, 4)
        if how == "sharded":
            fully_shard(model)
        if how == "own group":
            model = torch.nn.parallel.DistributedDataParallel(model)
        if how == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        else:
            optimizer = torch.optim.Adam(model.parameters())
        data = outlast.Data(dataset, 10, micro_batch_size=2, invariant=True)
        return outlast.State(model=model, optimizer=optimizer, data=data)

    @outlast.elastic
    def train(state):
        for step in state.data:
            state.optimizer.zero_grad()
            if how == "before":
                state.model(torch.full((4,), float(state.rank))).sum().backward()
            for x, weight in step.batches():
                (weight * state.model(x + state.rank * (how == "by rank")).mean()).backward()
            state.optimizer.step()
            state.commit()
        kit.note("weights", values=str([each.tolist() for each in state.model.parameters()]))

    if how == "own group":
        dist.init_process_group("gloo")
    train(build() if how == "own group" else build)
"""


@long
def test_a_group_of_the_scripts_own_and_zero_give_the_same_bits(lab):
    for workers, how in (1, "plain"), (3, "own group"), (2, "zero"):
        lab.run("--nproc-per-node", workers, lab.script(SETUPS), how, run_dir=lab.folder / how)
    assert len(lab.notes("weights")) == 6
    assert len({note["values"] for note in lab.notes("weights")}) == 1


@long
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("sharded", "model.0.weight is sharded"),
        ("split", "split by rank"),
        ("before", "different gradients before the loop"),
        ("by rank", "a use of the rank"),
    ],
)
def test_what_shows_only_on_several_workers_is_refused(lab, how, words):
    assert words in lab.run("--nproc-per-node", 3, lab.script(SETUPS), how, code=2).output
    assert not lab.checkpoints()
