"""Changes after a commit, in a loop without ``Data``."""

import sys

import pytest
from torch.optim.lr_scheduler import StepLR
from worker.loops import make

import outlast


def in_a_helper(state):
    state.commit()


@pytest.mark.parametrize("commit", [outlast.State.commit, in_a_helper])
def test_a_loop_without_data_that_changes_the_state_after_its_commit_is_refused(commit):
    state = make()
    state.scheduler = StepLR(state.optimizer, 9)

    @outlast.elastic
    def loop(state):
        while state.step < 3:
            state.optimizer.step()
            commit(state)
            for _ in range(2):
                state.model.eval()
            state.scheduler.step()

    with pytest.raises(outlast.StateError, match="'scheduler' after commit"):
        loop(state)
    assert (state.step, sys.gettrace()) == (1, None)


def test_what_follows_a_loop_without_data_may_change_the_state():
    @outlast.elastic
    def loop(state):
        while state.epoch < 3:
            for _ in range(2):
                state.seen += 1
                state.commit()
                print(state.seen)
            state.epoch += 1
        return state.seen

    assert (loop(outlast.State(epoch=0, seen=0)), sys.gettrace()) == (6, None)
