"""Jobs that are sized in workers: where those go, and what the core makes of unequal nodes."""

import pytest

from outlast import train
from outlast.core.actions import Close, Log, NodeLost, Received, Send, Tick
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.job import Job
from outlast.protocol.messages import Exited, FailoverState, Join, Spawn, StopWorker
from outlast.protocol.records import Sampled, WorkersLaunched
from outlast.protocol.values import ExitCode, ExitStatus, Settings
from outlast.train.on_ray import placement


@pytest.mark.parametrize(
    ("needs", "free", "wanted", "placed"),
    [
        (None, [{"CPU": 2}, {"CPU": 4}, {}], 5, {"1": 4, "0": 1}),
        (None, [{"CPU": 2}, {"CPU": 8}], 3, {"1": 3}),
        ({"CPU": 0.1}, [{"CPU": 0.3}], 9, {"0": 3}),
        ({"CPU": 0}, [{}, {}], 4, {"0": 4}),
        ({"GPU": 1}, [{"CPU": 9, "GPU": 2}, {"CPU": 1, "GPU": 8}], 4, {"0": 2, "1": 1}),
        ({"GPU": 0.5}, [{"CPU": 9, "GPU": 1.5}], 4, {"0": 2}),
        ({"tape": 1}, [{"CPU": 9}], 1, {}),
    ],
)
def test_workers_go_to_as_few_nodes_as_have_room(needs, free, wanted, placed):
    needs = placement.needs_of(train.ScalingConfig(1, "GPU" in (needs or {}), needs))
    rooms = [placement.Room(str(n), f"127.0.0.{n}", each) for n, each in enumerate(free)]
    assert {room.node: n for room, n in placement.plan(rooms, needs, wanted)} == placed


class Table:
    """The core, with agents whose workers exit when they are told to."""

    def __init__(self, least, most, restarts, succession="none"):
        settings = Settings(
            max_nodes=most, min_workers=least, max_workers=most, max_restarts=restarts
        )
        self.job = Job(
            settings, Catalog([]), run_id="", term=1, own_node="a", succession=succession, now=0
        )
        self.now, self.launches, self.code, self.workers = 0, [], None, {}

    def handle(self, event):
        self.now += 1
        for action in self.job.handle(event, self.now):
            match action:
                case Log(record=WorkersLaunched() as launched):
                    self.launches.append((launched.world_size, launched.restarts))
                case Log(record=Sampled() as sample):
                    self.sample = sample
                case Send(command=Spawn() as spawn):
                    self.workers[action.node] = spawn.worker
                case Send(command=StopWorker() as end):
                    self.exit(action.node, end.worker, ExitStatus(signal="SIGTERM", provoked=True))
                case Close():
                    self.code = action.code

    def exit(self, node, worker, death):
        self.handle(Received(node, Exited(worker, death)))

    def join(self, name, workers, **fields):
        self.handle(Received(name, Join(name, name, workers, 1, reporting=True, **fields)))

    def wait(self, seconds):
        for _ in range(seconds):
            self.handle(Tick())


def test_a_fixed_size_is_neither_missed_nor_exceeded():
    table = Table(5, 5, restarts=1)
    table.join("a", 3)
    table.wait(20)
    table.join("b", 2)
    table.join("c", 1)  # Replacements, before the coordinator has missed b.
    table.join("d", 1)
    table.wait(20)
    assert table.launches == [(5, 0)]
    table.handle(NodeLost("b", "silent"))
    assert table.launches == [(5, 0), (5, 1)]
    table.join("e", 1)
    table.handle(NodeLost("c", "silent"))
    assert table.code == ExitCode.FAILED


def test_a_fixed_size_keeps_a_node_that_fails_often():
    table = Table(2, 2, restarts=9)
    table.join("a", 1)
    table.join("b", 1)
    for _ in range(5):
        table.exit("b", table.workers["b"], ExitStatus(1))
    assert table.launches == [(2, restarts) for restarts in range(6)]


def test_a_range_spends_a_restart_on_a_node_only_below_its_minimum():
    table = Table(3, 6, restarts=2)
    for name in "abc":
        table.join(name, 2)
    table.handle(NodeLost("b", "silent"))
    table.handle(NodeLost("c", "silent"))
    table.join("d", 1)
    assert table.launches == [(6, 0), (4, 0), (3, 1)]


@pytest.mark.parametrize(("least", "launches"), [(2, [(4, 0)]), (4, [])])
def test_after_a_takeover_only_those_who_were_there_are_survivors(least, launches):
    table = Table(least, 4, restarts=0, succession="crash")
    standing = FailoverState(generation=0, heirs=2, is_heir=True)
    table.join("a", 1, standing=standing)
    table.join("new", 2)
    table.join("b", 1, standing=standing)
    assert (table.launches, table.code) == (launches, None if launches else ExitCode.FAILED)


def test_a_job_that_is_short_of_workers_says_that_it_waits_for_nodes():
    table = Table(4, 4, restarts=1)
    table.join("a", 2)
    assert "2 workers of the 4 needed came" in table.sample.waiting_for
    table.join("b", 2)
    table.handle(NodeLost("b", "silent"))
    table.wait(3)
    assert table.sample.activity == "waiting_for_nodes"


def test_a_job_that_has_finished_is_shutting_down():
    table = Table(1, 1, restarts=0)
    table.join("a", 1)
    assert table.sample.activity == "startup"
    table.exit("a", table.workers["a"], ExitStatus())
    assert (table.code, table.sample.activity) == (ExitCode.FINISHED, "shutdown")
