"""Fields with their own ``state_dict`` and ``load_state_dict``."""

import time

import pytest
import torch
from worker.loops import make, train

import outlast


class Counter:
    def __init__(self):
        self.count, self.decay = 0, 0.9

    def add(self, _):
        self.count += 1

    def state_dict(self):
        return {"count": self.count, "decay": self.decay}

    def load_state_dict(self, saved):
        self.count = saved["count"]


class Forgetful(Counter):
    def load_state_dict(self, saved):
        pass


class Unsavable(Counter):
    def state_dict(self):
        return {"count": 1 // (2 - self.count)}


class Unloadable(Counter):
    def load_state_dict(self, saved):
        raise RuntimeError("not today")


class Clock(Counter):
    def state_dict(self):
        return super().state_dict() | {"now": time.perf_counter_ns()}


@pytest.mark.parametrize(
    ("kind", "named", "step"),
    [
        (Forgetful, "'it' cannot be restored: it.count was saved as 1, and is 0", 1),
        (Unsavable, "'it' cannot be saved: ZeroDivisionError", 1),
        (Unloadable, "'it' cannot be loaded: RuntimeError: not today", 3),
    ],
)
def test_a_field_whose_own_methods_fail_is_named_and_not_retried(kind, named, step):
    state = make(it=kind())
    with pytest.raises(outlast.StateError, match=named):
        train(state, after=state.it.add, fail_at=3)
    assert state.step == step


def test_a_load_may_leave_a_clock_and_a_setting_alone():
    state = make(it=Clock())
    train(state, before=state.it.add, fail_at=3)
    assert state.it.count == 6


class Lazy(torch.utils.data.IterableDataset):
    """Shows a loaded state only once it is iterated, as Hugging Face's streams do."""

    at, start = 0, None

    def __iter__(self):
        self.at, self.start = self.at if self.start is None else self.start, None
        while self.at < 6:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.start = saved["at"]


def test_a_loader_of_ones_own_goes_on_with_the_same_samples_and_random_numbers():
    def run(faults):
        @outlast.elastic
        def loop(state):
            for number in torch.utils.data.DataLoader(state.stream):
                state.seen.append((int(number), torch.rand(()).item()))
                if state.step in faults:
                    raise RuntimeError(f"a planted error in step {faults.pop()}")
                state.commit()
            return state.seen

        torch.manual_seed(0)
        seen = loop(outlast.State(stream=Lazy(), seen=[]))
        assert not faults
        return seen

    assert run([3, 3]) == run([])
