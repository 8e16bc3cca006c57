"""Whatever a State is made of, a run through faults ends as one without."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from scripts import feature_job

import outlast
from outlast.worker.comm import process_groups
from support.runs import SCRIPTS, Lab


def at_most_one(names):
    return st.lists(st.sampled_from(names), max_size=1)


def makes_sense(features):
    """A scaler unscales in place, which would be done again to gradients that are kept."""
    return not {"scaler", "never zeroed"} <= set(features)


menus = (
    st.tuples(
        *map(
            at_most_one,
            [
                feature_job.OPTIMIZERS,
                feature_job.SCHEDULERS,
                feature_job.DATA,
                feature_job.GRADIENTS,
            ],
        ),
        *(st.sampled_from([[], [name]]) for name in feature_job.REST),
    )
    .map(lambda parts: [name for part in parts for name in part])
    .filter(makes_sense)
)
steps = st.integers(0, feature_job.STEPS - 3)


def train_here(features, strike=lambda *_: False):
    state = (
        (lambda: feature_job.build(features)) if "zero" in features else feature_job.build(features)
    )
    try:
        return outlast.elastic(feature_job.train)(state, features, strike)
    finally:
        process_groups.end_kept_groups()


# One worker has no snapshot, so it retries only steps that have left the last commit clean.
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@settings(max_examples=15, phases=[Phase.generate])
@given(
    menus,
    st.sets(
        st.tuples(st.sampled_from(["forward", "backward"]), st.integers(7, 11)),
        min_size=1,
        max_size=3,
    ),
)
def test_a_retried_step_changes_nothing(features, faults):
    features, pending = [name for name in features if name != "data write"], set(faults)

    def strike(point, state):
        if (point, state.step) in pending:
            pending.remove((point, state.step))
            raise RuntimeError("a planted error")
        return False

    assert train_here(features, strike) == train_here(features)
    assert not pending


def launch(lab, features, faults=(), *, workers=2, run="run", code=0, flags=()):
    """Returns the ranks' results."""
    before = len(lab.notes("result"))
    options = json.dumps({"features": features, "faults": faults})
    command = [
        "--nproc-per-node",
        workers,
        "--max-restarts",
        9,
        *flags,
        SCRIPTS / "feature_job.py",
        options,
    ]
    lab.run(*command, run_dir=run, code=code, env={"RUN": run})
    results = sorted(lab.notes("result")[before:], key=lambda note: note["rank"])
    assert len(results) == (0 if code else workers)
    return [(result["weights"], result["seen"]) for result in results]


def assert_faults_change_nothing(lab, features, faults, *, resize_to=None, flags=()):
    """``faults`` ends with a stop. The run is resumed as it was, and a copy on other workers."""
    expected = launch(lab, features, run="calm")
    launch(lab, features, faults, code=75, flags=flags)
    kinds = [kind for kind, *_ in faults if kind != "save"]
    assert sorted(note["kind"] for note in lab.notes("fault")) == sorted([*kinds, "stop"])
    shutil.copytree(lab.run_dir, lab.folder / "resized")
    same = launch(lab, features, faults) == expected  # Thousands of numbers make no good report.
    assert same, lab.consoles()
    if resize_to is None:
        return expected
    if feature_job.FIXED_SIZE.intersection(features):
        launch(lab, features, faults, workers=resize_to, run="resized", code=2)
        assert "as many workers" in lab.runs[-1].said[-1]
    elif "residual" in features:
        launch(lab, features, faults, workers=resize_to, run="resized")
        assert "all have rank 0's residual" in lab.runs[-1].output
    else:
        for weights, _ in launch(lab, features, faults, workers=resize_to, run="resized"):
            torch.testing.assert_close(weights, expected[0][0], rtol=0, atol=2e-5)
    return expected


KILLS = [["kill", "updated", 0], ["kill", "backward", 3], ["kill", "forward", 5]]


def test_what_no_state_dict_holds_comes_back_from_a_peer_and_from_a_checkpoint(lab):
    features = ["reordered", "forward", "stream", "zeroed in place", "master copies", "unfrozen"]
    features += ["modes", "tied", "frozen", "ema", "scaler", "data write"]
    faults = [*KILLS, ["kill", "forward", 7], ["stop", "forward", 7]]
    assert_faults_change_nothing(lab, features, faults, resize_to=3)
    # Only the write through .data and the first step send it back to a snapshot. There may be no
    # `recovered` event for step 8, since the stop in that step can reach the coordinator first.
    assert lab.events("group_formed", source="peers", step=7)


def test_each_rank_gets_back_what_differs_between_ranks(lab):
    features = ["row moments", "split stream", "own loader", "per rank", "residual", "sparse rows"]
    results = assert_faults_change_nothing(
        lab, features, [*KILLS, ["stop", "forward", 7]], resize_to=3
    )
    for rank, (_, seen) in enumerate(results):
        assert [number for epoch, number in seen if epoch == 1] == feature_job.own_numbers(rank)
    said = " ".join(event["text"] for event in lab.events("warned"))
    assert all(name in said for name in ("optimizer", "cursor", "residual", "rows", "data"))


def test_zero_and_gradients_that_span_commits_go_through_a_kill_a_stop_and_a_resize(lab):
    features = ["zero", "accumulated", "cosine", "after commit"]
    faults = [["kill", "backward", 4], ["kill", "evaluation", 6], ["stop", "forward", 6]]
    assert_faults_change_nothing(lab, features, faults, resize_to=3)
    saved = outlast.load(lab.run_dir)["optimizer"]
    torch.optim.AdamW(feature_job.Model().parameters()).load_state_dict(saved)
    assert sorted(saved["state"]) == list(range(7))


@pytest.mark.long
@pytest.mark.parametrize(
    "features",
    [
        [name]
        for name in (
            *feature_job.OPTIMIZERS,
            "forward",
            *feature_job.DATA,
            *feature_job.GRADIENTS,
            *feature_job.REST,
        )
    ],
    ids=lambda features: features[0],
)
def test_each_feature_alone(lab, features):
    faults = [*KILLS, ["raise", "backward", 6], ["stop", "forward", 7]]
    assert_faults_change_nothing(lab, features, faults, resize_to=1)


@st.composite
def strikes(draw):
    points = st.sampled_from(["forward", "backward", "updated"])
    stop = draw(steps)
    struck = draw(
        st.dictionaries(
            st.integers(0, stop), st.tuples(st.sampled_from(["kill", "raise"]), points), max_size=2
        )
    )
    faults = [[kind, point, step] for step, (kind, point) in struck.items() if step < stop]
    return [["kill", "forward", stop], *faults, ["stop", "backward", stop]]


@pytest.mark.long
@pytest.mark.timeout(0)
@settings(
    max_examples=int(os.environ.get("MENUS", 20)),
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    menus.filter(lambda features: len(features) > 3),
    strikes(),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 3, "1h"]),
)
def test_random_states_through_a_kill_a_stop_and_a_resize(features, faults, resize_to, every):
    with tempfile.TemporaryDirectory() as folder:
        lab, flags = Lab(Path(folder)), ["--snapshot-every", every]
        assert_faults_change_nothing(lab, features, faults, resize_to=resize_to, flags=flags)
