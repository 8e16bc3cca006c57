"""A worker flips the lowest bit of one number in each gradient."""

import pytest

from support.invariant import alone, job, outcome

# An audit about every fourth step, and a checkpoint in each.
OPTIONS = {"steps": 12, "batch": 18, "audit_every": 12}
SAVING = "--checkpoint-every", 1, "--keep", 1


@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.long)])
def test_a_lasting_fault_is_named_and_undone(lab, rank):
    done = lab.run("--nproc-per-node", 3, *SAVING, *job(flips=[rank, 4, None], **OPTIONS))
    assert outcome(lab) == alone(**OPTIONS)
    (faulty,) = {note["pid"] for note in lab.notes("fault")}
    assert {n["pid"] for n in lab.notes("started")} - {n["pid"] for n in lab.notes("result")} == {
        faulty
    }
    assert len(lab.notes("step", rank=2, step=5)) == 2  # It was committed with the wrong gradient.
    assert f"rank {rank} on" in done.output
    assert "computed a wrong gradient" in done.output
    assert lab.events("run_rewound")


@pytest.mark.long
@pytest.mark.parametrize("fault", [{"drifts": [1, 4]}, {"flips": [1, 0, None]}], ids=str)
def test_a_wrong_update_or_a_fault_from_the_start_is_undone_with_no_checkpoint(lab, fault):
    done = lab.run("--nproc-per-node", 3, *job(**fault, **OPTIONS))
    assert outcome(lab) == alone(**OPTIONS)
    assert lab.notes("fault")
    assert "rank 1 on" in done.output
    assert "computed a wrong gradient" in done.output


@pytest.mark.long
def test_a_faulty_node_is_quarantined_and_the_others_go_on(cluster, lab):
    cluster.start("abc", "2:3", *SAVING, *job(flips=[2, 4, None], **OPTIONS))
    cluster.exit("ab")
    assert outcome(lab) == alone(**OPTIONS)
    assert lab.events("node_quarantined")
    assert lab.notes("step", step=12)[-1]["size"] == 2
    cluster.nodes["c"].process.wait()


@pytest.mark.long
def test_a_single_error_is_mended_within_its_step(lab):
    done = lab.run("--nproc-per-node", 3, *job(flips=[1, 0, 1], loaders=1, **OPTIONS))
    assert outcome(lab) == alone(**OPTIONS)
    assert len(lab.notes("fault")) == 1
    assert "rank 1 computed a wrong gradient in step 1, and the right one" in done.output
    assert len(lab.events("group_formed")) == 1


@pytest.mark.long
def test_two_that_disagree_stop_and_a_resume_starts_from_before(lab):
    done = lab.run("--nproc-per-node", 2, *SAVING, *job(flips=[1, 4, None], **OPTIONS), code=1)
    assert "nothing shows which is right" in done.output
    lab.run("--nproc-per-node", 3, *job(**OPTIONS))
    assert outcome(lab) == alone(**OPTIONS)
