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
