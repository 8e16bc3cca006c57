"""The core of a new coordinator, while the other nodes come back to it."""

from outlast.core.actions import Close, Received, Send, Tick
from outlast.core.checkpointing.catalog import Catalog
from outlast.core.job import Job
from outlast.protocol.messages import (
    Drain,
    DumpStack,
    FailoverState,
    Join,
    Quiesced,
    StageSnapshot,
    StopWorker,
    Survivor,
)
from outlast.protocol.values import Settings, StateVersion


def take_over(drain):
    """A spare leads and gets ``drain``. Then comes the node that has the only state."""
    job = Job(
        Settings(max_nodes=2), Catalog(), run_id="", term=2, own_node="a", succession="crash", now=0
    )
    survivor = Survivor("1.1", 0, 0, False, Quiesced("interrupted", StateVersion(1, 0, 40)))
    spare = Join("a", "192.0.2.1", 1, 1, standing=FailoverState(0, heirs=1))
    heir = Join("b", "192.0.2.2", 1, 1, survivors=[survivor], standing=FailoverState(0, 0, 1, True))
    events = [Received("a", spare), Received("a", drain), Received("b", heir)]
    actions = [action for now, event in enumerate(events) for action in job.handle(event, now)]
    commands = [action.command for action in actions if isinstance(action, Send)]
    assert not any(isinstance(command, StopWorker) for command in commands)
    return [getattr(command, "order", None) for command in commands], actions


def test_its_own_drain_does_not_stop_the_others():
    orders, actions = take_over(Drain("SIGTERM"))
    assert not any(orders)
    assert actions[-1] == Close(None)


def test_a_stop_saves_the_others_state():
    orders, _ = take_over(Drain("SIGUSR1", whole_job=True))
    assert [order.stamp.step for order in orders if isinstance(order, StageSnapshot)] == [40]


def test_a_survivor_that_comes_late_and_never_parks_gets_only_the_regroup_timeout():
    settings = Settings(max_nodes=2, regroup_timeout_s=5)
    job = Job(settings, Catalog(), run_id="", term=2, own_node="a", succession="crash", now=0)
    parked = Survivor("1.1", 0, 0, False, Quiesced("interrupted", StateVersion(1, 0, 40)))
    stuck = Survivor("1.2", 0, 1, True, None)
    for name, survivor in (("a", parked), ("b", stuck)):
        join = Join(
            name, "192.0.2.1", 1, 1, survivors=[survivor], standing=FailoverState(0, 0, 1, True)
        )
        job.handle(Received(name, join), 1)
    kill = Send("b", DumpStack("1.2", kill=True))
    assert kill not in job.handle(Tick(), 5.9)
    assert kill in job.handle(Tick(), 6)
