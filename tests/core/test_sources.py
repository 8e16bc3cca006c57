"""The core's choice of a state to go on from, when ranks differ or a state is not finite."""

import pytest

from outlast.core.actions import NodeLost, Received, Send, Stage, Tick
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.job import Job
from outlast.protocol import messages as m
from outlast.protocol.entries import CatalogEntry
from outlast.protocol.values import ExitStatus, Settings, StateVersion

CHECKPOINT = CatalogEntry("step-00000002", 2, "attempt", "checkpoints/step-00000002")


class Pair:
    """Two nodes with a worker each, which train and have a snapshot of their first state."""

    def __init__(self, *entries, snapshot=True):
        settings = Settings(min_nodes=2, max_nodes=2)
        self.job = Job(
            settings, Catalog(entries), run_id="", term=1, own_node="a", succession="none", now=0
        )
        self.actions, self.now = [], 0
        for rank, node in enumerate("ab"):
            self.send(node, m.Join(node, f"192.0.2.{rank + 1}", 1, 1, rank))
        for node in "ab":
            self.report(node, m.Quiesced("start", pristine=True))
        self.first = max((entry.step for entry in entries), default=0)
        if snapshot:
            self.capture(self.first)

    def send(self, node, message):
        self.actions += self.job.handle(Received(node, message), self.now)

    def wait(self, seconds):
        self.now += seconds
        self.actions += self.job.handle(Tick(), self.now)

    def worker(self, node):
        sent = [a.command for a in self.actions if isinstance(a, Send) and a.node == node]
        return [command.worker for command in sent if isinstance(command, m.Spawn)][-1]

    def report(self, node, report):
        self.send(node, m.FromWorker(self.worker(node), report))

    def capture(self, step, *, durable=False, digests=(0, 0), **fields):
        for part, node in enumerate("ab"):
            digest = {"model/0": digests[part]}
            self.report(
                node, m.SnapshotStaged(stamp(step), part, durable, digests=digest, **fields)
            )

    def orders(self, kind):
        sent = [getattr(a.command, "order", None) for a in self.actions if isinstance(a, Send)]
        return [order for order in sent if isinstance(order, kind)]

    def kill_b(self, step, *, node_too=False, **holds):
        """Returns where the next generation's state comes from, and its step."""
        if node_too:
            self.actions += self.job.handle(NodeLost("b", "silent"), self.now)
            self.send("b", m.Join("b", "192.0.2.2", 1, 1, 1))
        else:
            self.send("b", m.Exited(self.worker("b"), ExitStatus(signal="SIGKILL")))
        self.report("a", m.Quiesced("interrupted", stamp(step), ranks=2, **holds))
        self.report("b", m.Quiesced("start", pristine=True))
        form = self.orders(m.InitGroup)[-1]
        return (type(form.source), form.step) if form.generation else None


def stamp(step):
    return StateVersion(1, 0, step)


@pytest.mark.parametrize(
    ("step", "digests", "expected"),
    [
        (5, {"a": 7, "b": 7}, (m.FromPeers, 5)),
        (5, {"a": 7, "b": 8}, (m.FromMemory, 0)),
        (1, {"a": 7, "b": 7}, (m.FromPeers, 1)),
        (1, {"a": 7}, (m.FromMemory, 0)),
    ],
)
def test_a_peer_stands_for_a_dead_rank_only_if_their_states_were_alike(step, digests, expected):
    pair = Pair()
    for node, digest in digests.items():
        pair.report(node, m.DigestsReported([(stamp(step), {"optimizer/": digest})]))
    assert {order.fields[0] for order in pair.orders(m.FieldsDiffer)} <= {"optimizer"}
    assert pair.kill_b(step) == expected


def test_parts_that_differ_are_never_written_and_are_captured_again():
    pair = Pair()
    pair.capture(3, durable=True, digests=(1, 2), awaited=True)
    assert not any(isinstance(action, Stage) for action in pair.actions)
    assert [order.fields for order in pair.orders(m.FieldsDiffer)] == [["model"]] * 2
    for node, order in zip("ab", pair.orders(m.StageSnapshot), strict=True):
        pair.report(node, m.SnapshotStaged(order.stamp, order.part, True, differing=["model"]))
    assert [a.stamp.step for a in pair.actions if isinstance(a, Stage)] == [3]


def test_a_periodic_save_that_differs_is_made_again_at_the_next_step():
    pair = Pair()
    pair.capture(3, durable=True, digests=(1, 2))
    for node in "ab":
        pair.report(node, m.StepHeld(pair.orders(m.ProposeStep)[-1].proposal, 3))
    assert pair.orders(m.DecideStep)[-1] == m.DecideStep(0, 4, ["checkpoint"])


@pytest.mark.parametrize("entries", [[CHECKPOINT], []])
def test_a_ranks_own_value_that_left_with_its_node_takes_all_back_to_a_whole_state(entries):
    pair = Pair(*entries)
    assert pair.kill_b(5, node_too=True, private=True) == ((m.FromStorage, 2) if entries else None)
    restarted = any(isinstance(getattr(a, "command", None), m.StopWorker) for a in pair.actions)
    assert restarted == (not entries)


def test_a_snapshot_that_is_not_finite_takes_no_finite_ones_place():
    pair = Pair(CHECKPOINT)
    pair.capture(4)
    pair.capture(6, finite=False)
    assert Send("a", m.DropSnapshot(stamp(6))) in pair.actions
    assert pair.kill_b(7, divided=True) == (m.FromMemory, 4)


def test_a_finite_checkpoint_beats_a_later_snapshot_that_is_not():
    pair = Pair(CHECKPOINT, snapshot=False)
    pair.capture(6, finite=False)
    assert pair.kill_b(7, divided=True) == (m.FromStorage, 2)


def test_a_stop_that_reaches_no_step_saves_what_the_workers_that_answer_hold():
    pair = Pair()
    pair.send("a", m.Drain("SIGTERM", whole_job=True))
    pair.wait(4.9)
    assert not pair.orders(m.QueryState)
    pair.wait(0.1)
    pair.report("a", m.StateOffered(m.Quiesced("planned", stamp(9), ranks=2)))
    assert not pair.orders(m.StageSnapshot)
    pair.wait(2)
    (order,) = pair.orders(m.StageSnapshot)
    assert (order.stamp.step, order.parts, order.durable) == (9, 1, True)
