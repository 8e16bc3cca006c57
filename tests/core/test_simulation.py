"""The real core under seeded faults. A failure names its seed: ``simulate(seed)`` repeats it."""

import collections

import pytest

from outlast.core.checkpointing import restore_sources, snapshots
from outlast.core.supervision import step_agreement
from simulator.world import Violation, simulate

SEEDS = range(1500)


def test_the_promises_hold_and_every_run_makes_progress_once_healed():
    faults = sum(map(simulate, SEEDS), collections.Counter())
    kinds = ["crash", "pause", "cut", "takeover", "drain", "stop", "kill", "raise", "hang"]
    assert all(faults[kind] > 50 for kind in kinds), faults


def test_a_seed_repeats():
    assert [simulate(seed) for seed in range(20)] == [simulate(seed) for seed in range(20)]


def decide_on_a_step_that_some_have_passed(monkeypatch):
    decide = step_agreement.StepAgreement._decide
    monkeypatch.setattr(
        step_agreement.StepAgreement, "_decide", lambda b, step: decide(b, step and step - 1)
    )


def commit_when_the_first_node_has_written(monkeypatch):
    on_written = snapshots.Saves.on_written

    def hasty(self, node, written):
        if save := self.writing.get(written.stamp):
            save.writers &= {node}
        on_written(self, node, written)

    monkeypatch.setattr(snapshots.Saves, "on_written", hasty)


def take_the_oldest_survivors_state(monkeypatch):
    monkeypatch.setattr(restore_sources, "max", min, raising=False)


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (decide_on_a_step_that_some_have_passed, "no rank passed the step"),
        (commit_when_the_first_node_has_written, "a checkpoint is whole"),
        (take_the_oldest_survivors_state, "a failure costs one step|last step saved|a stop saves"),
    ],
)
def test_a_planted_bug_is_caught_with_its_seed(monkeypatch, plant, promise):
    plant(monkeypatch)
    with pytest.raises(Violation, match=rf"seed \d+, .*({promise})"):
        collections.deque(map(simulate, SEEDS), 0)
