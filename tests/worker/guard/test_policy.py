"""What bad steps lead to, without processes."""

import math

import pytest
import torch

from outlast import Guard, UsageError
from outlast.protocol.decisions import Decision, merge
from outlast.worker.guard import memory, spikes
from outlast.worker.guard.policy import Policy
from outlast.worker.pytorch.norms import Norm


class Run:
    """Each decision starts a new ``Policy``, as each regroup does."""

    def __init__(self, **options):
        self.guard, self.decisions = Guard(**options), []
        self.policy = Policy(self.guard)

    def decide(self, decision):
        self.decisions.append(decision)
        self.policy = Policy(self.guard, self.decisions)
        return decision.action

    def end(self, step, updated=True):
        news = self.policy.on_step_end(step, updated=updated)
        self.decisions += news
        return news

    def bad(self, step, cause="nonfinite", **found):
        return self.decide(self.policy.on_gradients(step, cause, **found))


def test_a_step_that_is_fine_when_redone_names_the_rank():
    run = Run()
    assert run.bad(5, ranks=(2,)) == "redo"
    assert run.end(4) == []
    assert run.end(5) == [Decision(5, "cleared", "nonfinite", ranks=(2,))]
    assert run.policy.skip(5) is None


def test_a_step_that_keeps_going_bad_after_it_was_cleared_is_skipped_in_the_end():
    run = Run()
    for _ in range(3):
        assert run.bad(5) == "redo"
        assert len(run.end(5)) == 1
    assert run.bad(5) == "skip"


@pytest.mark.parametrize("every", [1, 4])
def test_the_tenth_bad_update_in_a_row_stops_the_run(every):
    run, actions = Run(), []
    for step in range(1, 10 * every + 1):
        if step % every == 0:
            actions += [run.bad(step), run.bad(step)]
        assert run.end(step, updated=step % every == 0) == []
    assert actions == ["redo", "skip"] * 9 + ["redo", "stop"]
    assert run.bad(10 * every) == "redo"  # A later job tries again.


def test_a_good_step_ends_a_row():
    run = Run()
    for step in range(1, 60):
        if step % 9:
            assert (run.bad(step), run.bad(step)) == ("redo", "skip")
        run.end(step)


def test_stop_is_for_gradients_that_are_not_finite_and_not_for_spikes():
    run = Run(nonfinite="stop", spike=6)
    assert [run.bad(1, "spike"), run.bad(1, "spike")] == ["redo", "skip"]
    assert [run.bad(2), run.bad(2)] == ["redo", "stop"]


def test_going_back_finds_the_step_that_spoils_the_weights_and_ends():
    run = Run()
    assert run.decide(run.policy.on_weights(9, made_here=False)) == "redo"
    assert run.policy.suspects_weights(3)
    assert run.decide(run.policy.on_weights(7, made_here=True)) == "skip"
    assert [run.policy.suspects_weights(n) for n in (5, 6, 8, 9)] == [False, True, True, False]
    assert run.end(9) == []
    assert run.decide(run.policy.on_weights(7, made_here=True)) == "stop"
    actions = [run.decide(run.policy.on_weights(20, made_here=False)) for _ in range(4)]
    assert actions == ["redo", "redo", "redo", "stop"]


def test_the_micro_batch_is_halved_and_the_full_one_is_tried_ever_more_rarely():
    run = Run()
    for size in (8, 4):
        assert run.decide(run.policy.on_out_of_memory(3, size)) == "split"
    assert [run.policy.splits(step) for step in (2, 3, 102, 103)] == [0, 2, 2, 0]
    assert run.end(102) == [Decision(103, "split", "memory")]
    run.decide(run.policy.on_out_of_memory(103, 8))
    assert [run.policy.splits(step) for step in (302, 303)] == [1, 0]
    assert [run.decide(run.policy.on_out_of_memory(110, 1)) for _ in "12"] == ["redo", "stop"]
    assert [memory.halved(5, splits) for splits in range(5)] == [5, 3, 2, 1, 1]


def test_a_fixed_micro_batch_is_redone_once():
    run = Run()
    actions = [run.decide(run.policy.on_out_of_memory(3, 8, fixed_by="x")) for _ in range(2)]
    assert actions == ["redo", "stop"]
    run.decide(run.policy.on_out_of_memory(4, 8, fixed_by="x", ranks=(1,)))
    assert run.end(4) == [Decision(4, "cleared", "memory")]  # It blames no machine.


def test_each_sample_that_is_left_out_counts_once():
    run = Run(skip_samples=2)
    for step, sample, action in [(3, 7, "omit"), (9, 8, "omit"), (2, 7, "omit"), (12, 5, "stop")]:
        assert run.decide(run.policy.on_unloadable(step, (sample,), redo=False)) == action
    assert [run.policy.omitted(step) for step in (1, 2, 30)] == [set(), {7}, {7, 8}]
    assert run.policy.omitted(30, "another") == set()


def test_proposals_are_merged():
    nan = [
        Decision(4, "redo", "nonfinite", ranks=r, samples=(n,)) for n, r in enumerate([(), (1,)])
    ]
    assert merge(nan, 2) == Decision(4, "redo", "nonfinite", ranks=(1,), samples=(0, 1))
    assert merge([Decision(4, "redo", "nonfinite", ranks=(0,)), nan[1]], 3).ranks == ()
    assert merge([*nan, Decision(5, "redo", "weights")], 3).cause == "weights"


def test_a_spike_is_far_above_enough_recent_norms():
    window = b""
    for step in range(300):
        assert (spikes.spike(window, 1e9, 6) is None) == (step < spikes.MIN_STEPS)
        window = spikes.extended(window, (100 if step < 150 else 1) + step % 2 / 5)
    assert spikes.spike(window, 1.6, 6) is None
    assert spikes.spike(window, 1.8, 6) == "1.8, against 1.1 ± 0.1"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_a_norm_is_finite_exactly_if_the_elements_are(dtype):
    large = torch.full((64,), 2.0**15, dtype=dtype)
    assert Norm([large, torch.zeros(0), torch.zeros(2, 2).to_sparse()]).read() == 2**18
    for value in (math.nan, -math.inf):
        assert not math.isfinite(Norm([large, torch.tensor([1, value], dtype=dtype)]).read())


def test_the_allocators_own_error_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58, dtype=torch.uint8)
    wrapped = RuntimeError("stage 1 failed")
    assert not memory.is_out_of_memory(wrapped)
    wrapped.__cause__ = caught.value
    assert memory.is_out_of_memory(wrapped)


@pytest.mark.parametrize(
    "options", [{"nonfinite": "raise"}, {"spike": 0}, {"spike": True}, {"skip_samples": -1}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Guard(**options)
