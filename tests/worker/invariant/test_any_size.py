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
