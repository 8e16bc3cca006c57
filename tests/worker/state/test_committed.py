"""When a commit is clean, and that nothing changes it while another thread reads it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import outlast
from outlast.worker.state import structure
from outlast.worker.state.committed import CommittedState
from outlast.worker.state.container import fields_of
from support.runs import wait_until


@pytest.fixture
def state():
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return outlast.State(model=model, optimizer=optimizer, total=torch.zeros(1))


@pytest.fixture
def committed(state):
    committed = CommittedState()
    structure.declare(fields_of(state), 0)
    committed.track(fields_of(state))
    committed.replace(0, 0, ({}, {}))
    yield committed
    committed.release()


def commit(committed, post_commit=False):
    return committed.commit({}, {}, saved=False, post_commit=post_commit)


def test_it_is_dirty_from_the_optimizers_step_until_the_next_commit(state, committed):
    state.total += 1  # The commit has its own copy of this.
    assert committed.is_clean()
    state.optimizer.step()
    assert not committed.is_clean()
    assert commit(committed).step == state.step == 1
    assert committed.is_clean()


def test_it_can_be_saved_but_not_resumed_from_while_post_commit_code_runs(state, committed):
    state.model.zero_grad()
    commit(committed, post_commit=True)
    assert (committed.is_clean(), committed.is_resumable()) == (True, False)
    state.total += 1
    assert committed.amend(saved=False) == (True, False)
    committed.end_post_commit()
    assert committed.is_resumable()
    state.total += 1
    committed.roll_back(only_per_rank=False)
    assert state.total == 1


@pytest.mark.parametrize("change", ["optimizer", "commit", "restore"])
def test_every_change_waits_for_a_loan(state, committed, change):
    changes = {
        "optimizer": state.optimizer.step,
        "commit": lambda: commit(committed),
        "restore": committed.mark_dirty,
    }
    state.total += 1
    with committed.lock:
        loan = committed.lend()
    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(changes[change])
        try:
            wait_until(lambda: loan.awaited, "the change waits", 20)
            assert loan.is_clean()
            assert loan.flat.tensors["total"] == 0
        finally:
            loan.release()
        changing.result()
    assert committed.is_clean() == (change == "commit")


def test_a_reader_learns_of_a_write_that_no_hook_could_delay(state, committed):
    with committed.lock:
        loan = committed.lend()
    loan.release()
    state.model.weight.detach().add_(1)
    assert not loan.is_clean()
