"""A worker's part in agreeing on a step, with the test in the place of its agent."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import outlast
from outlast.protocol import messages as m
from outlast.protocol.values import StateVersion
from outlast.worker.client import AgentClient
from outlast.worker.comm.process_groups import ProcessGroups
from outlast.worker.elastic_client import ElasticClient
from support.runs import wait_until


class Agent:
    def __init__(self):
        self.received = []
        self.send = self.received.append

    def listen(self, handler):
        self.tell = handler


def elastic_client(agent):
    client = ElasticClient(agent, ProcessGroups(), None, None, None)
    agent.tell(m.InitGroup(1, 0, 0, 2, m.FromPeers([0]), 0))
    return client


def pass_boundary_until(client, message):
    """Checks that the client waits at its next boundary until it gets the message."""
    with ThreadPoolExecutor(1) as pool:
        step, passing = client.step, pool.submit(client.pass_boundary)
        try:
            wait_until(lambda: client.extend_heartbeat(m.Heartbeat()).waiting, "it waits", 20)
            assert client.step == step
        finally:
            client.agent.tell(message)
        return passing.result()


@pytest.mark.parametrize("make", [AgentClient, elastic_client])
def test_a_proposal_holds_the_next_boundary_until_the_step_is_decided(make):
    agent = Agent()
    client = make(agent)
    assert client.pass_boundary() == set()
    agent.tell(m.ProposeStep(0, 7))
    assert agent.received == [m.StepHeld(7, 1)]
    assert pass_boundary_until(client, m.DecideStep(0, 3, ["checkpoint"])) == set()
    assert [client.pass_boundary(), client.pass_boundary()] == [{"checkpoint"}, set()]
    assert not client.plan(4, "checkpoint")


@pytest.mark.parametrize("message", [m.DecideStep(0, None, ["snapshot"]), m.Interrupt()])
def test_an_expired_proposal_or_an_interrupt_ends_the_hold(message):
    agent = Agent()
    client = elastic_client(agent)
    agent.tell(m.ProposeStep(0, 1))
    assert pass_boundary_until(client, message) == set()


def test_a_wait_for_a_save_takes_only_that_versions_result_and_ends_with_the_group():
    agent, version = Agent(), StateVersion(1, 0, 5)
    client = elastic_client(agent)
    agent.tell(m.SaveFinished(version, "the disk is full"))
    assert client.await_save_result(version).problem == "the disk is full"
    agent.tell(m.SaveFinished(version))
    agent.tell(m.Interrupt())
    with pytest.raises(outlast.Regroup):
        client.await_save_result(StateVersion(1, 0, 6))


def test_snapshots_change_their_cadence_at_the_decided_step_and_anew_in_each_group():
    agent = Agent()
    client = elastic_client(agent)

    def staged(steps):
        return [client.step for _ in range(steps) if "snapshot" in client.pass_boundary()]

    agent.tell(m.DecideStep(0, None, [], m.StepCadence(1)))  # It has expired.
    agent.tell(m.DecideStep(0, 3, [], m.StepCadence(1)))
    agent.tell(m.DecideStep(0, 5, [], m.StepCadence(4, after=3)))
    assert staged(12) == [3, 4, 7, 11]
    agent.tell(m.InitGroup(1, 1, 0, 2, m.FromPeers([0]), 11, snapshot_steps=5))
    assert staged(10) == [15, 20]
