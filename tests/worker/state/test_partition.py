"""Stages, replicas and first weights, decided from what ranks tell each other."""

import pytest

from outlast.errors import StateError
from outlast.worker.state.initial import Gradients, Trial
from outlast.worker.state.partition import Place, divide, stages_of
from outlast.worker.state.state_fields import InitialDigest


def hsdp(replicas, shards):
    return [
        Place([0, 0], [rank % shards], 0, [(replicas, shards)]) for rank in range(replicas * shards)
    ]


def pipeline(copies, stages, **more):
    return [Place([rank % stages], [], copies, **more) for rank in range(copies * stages)]


def built(values, identities=None, random_states=None):
    rows = zip(
        identities or [0] * len(values), values, random_states or [0] * len(values), strict=True
    )
    return [{"model": InitialDigest(*row, is_module=True)} for row in rows]


def first_step(digests, unreduced=(), ddp=False, **frozen):
    return [Gradients(digest, list(unreduced), ddp, **frozen) for digest in digests]


def test_meshes_connect_ranks_through_other_ranks():
    # Two stages of four ranks, each with tensor-parallel pairs and data-parallel pairs across them.
    places = [Place([rank // 2 * 2, rank // 4 * 4 + rank % 2]) for rank in range(8)]
    assert stages_of(places) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_ranks_that_hold_one_shard_are_replicas_and_step_together():
    found = divide(hsdp(3, 2), 3, staged=False)
    assert (found.replicas, found.shard, found.shards) == ([1, 3, 5], 1, 2)
    assert found.steps_together


def test_a_mesh_that_covers_a_part_of_the_stage_has_parallel_ones():
    seats = [{"linear": (7, rank), "norm": (8 + rank % 2, rank // 2)} for rank in range(4)]
    found = divide([Place([0], seats=each) for each in seats], 1, staged=False)
    assert found.parallel == {9: {0: [0, 1], 1: [2, 3]}}


def test_copies_of_a_stage_are_replicas_and_share_its_tensors_out_among_those_present():
    found = divide(pipeline(3, 2), 5, staged=True)
    assert (found.stage, found.stages, found.replicas) == (1, 2, [1, 3, 5])
    assert (found.share(5, []), found.share(5, [0, 3])) == ((2, 3), (1, 2))


@pytest.mark.parametrize(
    "places",
    [
        [Place([0])] * 4,
        hsdp(1, 4),
        pipeline(1, 4),
        pipeline(2, 2, irreplaceable=True),
        pipeline(2, 2, has_optimizer=False),
    ],
)
def test_ranks_do_not_wait_for_each_other_where_that_saves_no_step(places):
    assert not divide(places, 0, staged=len(stages_of(places)) > 1).steps_together


@pytest.mark.parametrize(
    ("places", "multiple"),
    [
        ([Place()] * 4, 1),
        ([Place([0])] * 4, 1),
        ([Place([0], [rank], 0, [(4,)]) for rank in range(4)], 1),
        (hsdp(3, 4), 4),
        (hsdp(1, 4), 1),  # Either dimension may be the one that varies.
        (pipeline(3, 2), 2),
        (pipeline(1, 4), 4),
        ([Place([rank // 6 * 6], [rank], 3, [(3, 2)]) for rank in range(12)], 4),
    ],
)
def test_a_job_needs_a_multiple_of_all_but_its_outermost_dimension(places, multiple):
    assert divide(places, 0, staged=False).multiple == multiple


def test_unseeded_replicas_get_rank_0s_weights_with_no_trial():
    trial = Trial()
    assert trial.begin([Place([0])] * 2, built([1, 2], random_states=[1, 2])) == [[0, 1]]
    assert (trial.keep, trial.pending) == ("rank 0's", False)


def test_stages_with_other_parameters_need_no_trial():
    trial = Trial()
    assert trial.begin(pipeline(2, 2), built([1, 2, 1, 2], [1, 2, 1, 2])) == [[0, 2], [1, 3]]
    assert not trial.pending


def test_weights_that_only_rank_0_has_loaded_stand_once_ddp_wraps_them():
    trial = Trial()
    trial.begin([Place([0])] * 2, built([1, 2]))
    assert trial.pending
    assert trial.judge(first_step([5, 5], ddp=True))


@pytest.mark.parametrize(
    ("places", "keep"), [([Place([0])] * 3, "its own"), (pipeline(1, 3), "its stage's")]
)
def test_weights_that_were_built_by_rank_and_are_not_reduced_are_given_back(places, keep):
    trial = Trial()
    trial.begin(places, built([1, 2, 3]))
    assert not trial.judge(first_step([5, 5, 5], ["model"]))
    trial.begin(places, built([1, 2, 3]))
    assert (trial.keep, trial.pending) == (keep, True)
    with pytest.raises(StateError, match="all get the same gradients"):
        trial.judge(first_step([5, 5, 5]))
    assert trial.judge(first_step([5, 6, 7]))


def verdict(values, step):
    """Whose weights are kept in the end, if the first step always shows the same."""
    trial, places = Trial(), [Place([0])] * len(values)
    trial.begin(places, built(values))
    while trial.pending and not trial.judge(step):
        trial.begin(places, built(values))
    return trial.keep


@pytest.mark.parametrize("values", [[1, 2], [1, 2, 2, 2]])
def test_weights_that_only_rank_0_has_loaded_reach_a_script_that_averages_by_hand(values):
    assert verdict(values, first_step([5] * len(values), ["model"])) == "rank 0's"


@pytest.mark.parametrize(
    ("values", "set_apart", "keep"),
    [
        ([1, 2, 3], True, "its own"),
        ([1, 2], True, "its own"),
        ([1, 2], False, "rank 0's"),
        ([1, 2, 2], False, "rank 0's"),
    ],
)
def test_frozen_experts_are_told_from_a_frozen_model_that_rank_0_loaded(values, set_apart, keep):
    step = first_step([5] * len(values), ddp=True, frozen=["model"], set_apart=set_apart)
    assert verdict(values, step) == keep


@pytest.mark.parametrize(("values", "unreduced"), [([1, 2], ["model"]), ([1, 2, 3], [])])
def test_frozen_weights_are_refused_where_nothing_tells_what_they_are(values, unreduced):
    with pytest.raises(StateError, match="was built with other weights"):
        verdict(values, first_step([5] * len(values), unreduced, frozen=["model"]))


def test_a_script_that_only_imports_pipelining_has_replicas_after_all():
    trial, places = Trial(), [Place(pipelining=True)] * 2
    digests = built([1, 2], random_states=[1, 2])
    assert trial.begin(places, digests) == [[0], [1]]
    assert not trial.judge(first_step([5, 5], ddp=True))
    assert trial.begin(places, digests) == [[0, 1]]
    assert not trial.pending
