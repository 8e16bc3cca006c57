"""How often snapshots are taken by default, with a model of what they cost in the loop."""

import itertools
import random

import pytest
from core.trace_commands import Trace

from outlast.protocol import messages as m


class Training:
    """Two workers on two nodes, whose steps take ``step_s``, give or take ``noise_s``."""

    def __init__(self, *, step_s, busy_s, cost_s, noise_s=0.0, sharded=True):
        """A snapshot is under way for ``busy_s``, and delays the step after it by ``cost_s``."""
        self.step_s, self.busy_s, self.cost_s, self.noise_s = step_s, busy_s, cost_s, noise_s
        self.random, self.step, self.taken = random.Random(0), 0, [0]
        self.cadence, self.planned = None, {}
        self.trace = Trace()
        self.trace.run("job elastic nodes=2 snapshot_copies=1 snapshot_every=None")
        self.trace.run("join a,b; ready all")
        self.snapshot()
        self.trace.run(f"send a ShardHeld shard=0; send b ShardHeld shard={int(sharded)}")

    def snapshot(self):
        self.trace.do_stage("all", cost_s=self.busy_s / 2)
        if len(self.taken) == 1:
            self.trace.do_answer("OpenCopyPort")
        self.trace.do_answer("FetchCopies", by="a", seconds=self.busy_s / 2)
        self.trace.do_answer("FetchCopies", by="b", seconds=self.busy_s / 2)

    def run(self, steps, pause=lambda step: 0):
        """Returns the gaps between the snapshots of the second half."""
        trace, half = self.trace, self.step + steps // 2
        for _ in range(steps):
            seconds = self.step_s + self.random.gauss(0, self.noise_s) + pause(self.step)
            seconds += self.cost_s * (self.taken[-1] == self.step)
            trace.do_wait(seconds)
            self.agree()
            self.step += 1
            trace.do_step("all", self.step)
            trace.do_heartbeat("a", timed=[(self.step, seconds)])
            decision = self.planned.pop(self.step, m.DecideStep(0, None, []))
            cadence = self.cadence = decision.snapshots or self.cadence
            if decision.purposes or (cadence and (self.step - cadence.after) % cadence.steps == 0):
                self.taken.append(self.step)
                self.snapshot()
        return [b - a for a, b in itertools.pairwise(self.taken) if b > half]

    def agree(self):
        trace = self.trace
        if any(isinstance(request, m.ProposeStep) for *_, request in trace.requests):
            trace.do_answer("ProposeStep")
        self.planned |= {r.step: r for *_, r in trace.requests if isinstance(r, m.DecideStep)}
        trace.requests.clear()


def mean(values):
    return sum(values) / len(values)


def test_snapshots_that_cannot_cost_more_than_the_budget_are_taken_at_every_step():
    training = Training(step_s=1, busy_s=0.008, cost_s=0.008)
    training.run(20)
    assert training.taken[1:] == list(range(2, 21))
    assert training.trace.sample.steps_at_risk[1] <= 2


def test_those_that_take_long_and_cost_nothing_are_too_once_that_has_been_measured():
    training = Training(step_s=1, busy_s=0.6, cost_s=0.002, noise_s=0.005)
    assert set(training.run(300)) == {1}
    assert mean(training.run(1200)) < 1.2  # It has to measure anew after a thousand steps.


def test_a_slow_link_spaces_them_by_the_time_that_their_copies_take():
    assert 8 <= mean(Training(step_s=1, busy_s=7.5, cost_s=0, noise_s=0.002).run(400)) < 9


@pytest.mark.parametrize("noise_s", [0.02, 0.1])
@pytest.mark.parametrize("cost_s", [0.03, 0.2])
def test_they_keep_to_the_budget_and_use_it(cost_s, noise_s):
    gaps = Training(step_s=1, busy_s=0.5, cost_s=cost_s, noise_s=noise_s).run(400)
    assert 0.002 < cost_s / mean(gaps) < 0.012


def test_an_evaluation_after_a_snapshot_is_not_taken_for_its_cost():
    training = Training(step_s=1, busy_s=0.3, cost_s=0, noise_s=0.002)
    assert mean(training.run(300, pause=lambda step: 60 * (step % 50 == 49))) < 3


def test_they_become_rarer_when_they_begin_to_cost():
    training = Training(step_s=1, busy_s=0.5, cost_s=0, noise_s=0.002)
    assert set(training.run(200)) == {1}
    training.cost_s = 0.2
    assert training.cost_s / mean(training.run(200)) < 0.02


def test_the_clock_steps_in_when_steps_become_far_slower():
    training = Training(step_s=0.01, busy_s=0.05, cost_s=0.05)
    training.run(200)
    training.step_s = 5
    assert max(training.run(10)) <= 3


def test_a_state_that_survivors_can_restore_goes_by_the_clock_and_counts_its_copies():
    training = Training(step_s=1, busy_s=0.2, cost_s=0, sharded=False)
    assert set(training.run(100)) <= {20, 21}
    assert training.trace.sample.steps_at_risk == (1, 1)
