"""What a large job's agents and coordinator put together, and that nothing is lost by it."""

import asyncio

from outlast.agent.relay import Relay, summarize
from outlast.core.telemetry.metrics import Curve
from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.batches import Packer, unpack
from outlast.protocol.decisions import Decision
from outlast.protocol.framing import frame
from outlast.protocol.values import StateVersion


def relayed(messages, ranks):
    """What has been sent as soon as these (worker, message) have come, on a node of two."""

    async def relay_all():
        relay = Relay(sent.append, asyncio.get_running_loop().call_later)
        relay.resize(ranks, 2)
        for worker, message in messages:
            relay.report(am.FromWorker(worker, message))

    sent = []
    asyncio.run(relay_all())
    return [[type(each.message) for each in getattr(one, "items", [one])] for one in sent]


def test_a_small_job_holds_nothing_back():
    assert relayed([("a", m.Heartbeat()), ("a", m.StepHeld(1, 1))], 8) == [
        [m.Heartbeat],
        [m.StepHeld],
    ]


def test_a_large_job_sends_answers_together_and_heartbeats_before_any_news():
    beats = [(worker, m.Heartbeat(step)) for step in (1, 2) for worker in "ab"]
    answers = [(worker, m.StepHeld(1, 2)) for worker in "ab"]
    assert relayed([*beats, *answers], 64) == [[m.StepHeld] * 2]
    assert relayed([*beats, answers[0], ("b", m.Quiesced("raised"))], 64) == [
        [m.StepHeld],
        [m.Heartbeat] * 2,
        [m.Quiesced],
    ]


def test_the_curve_has_the_same_means_when_a_step_is_split_over_two_summaries():
    def beat(loss, *steps):
        return m.Heartbeat(generation=0, recorded=[(step, {"loss": loss}, {}) for step in steps])

    curve, records = Curve(0), []
    curve.begin(3)
    for summary in (
        {"a": [beat(1, 1), beat(1, 2)], "b": [beat(2, 1)]},
        {"c": [beat(6, 1, 2)]},
        {"b": [beat(5, 2)]},
    ):
        records += [curve.add(item.message, 0) for item in summarize(summary).items]
    found = [(each.step, each.metrics) for each in [*records, curve.flush()] if each]
    assert found == [(1, {"loss": 3}), (2, {"loss": 4})]


def test_a_summary_keeps_every_digest_that_differs():
    def beat(step, digest):
        return [m.Heartbeat(digests=[(StateVersion(1, 0, step), {"model": digest})])]

    def kept(**by_worker):
        return [item.worker for item in summarize(by_worker).items if item.message.digests]

    assert kept(a=beat(5, 1), b=beat(5, 1), c=beat(5, 2)) == ["a", "c"]
    assert kept(a=beat(1, 1), b=beat(1, 1)) == ["a", "b"]


def test_commands_reach_each_worker_in_order_and_a_source_takes_no_room():
    peers = m.FromPeers([rank for rank in range(10_000) if rank != 7])
    memory = m.FromMemory(StateVersion(1, 0, 5), [*range(8), *range(8), *range(16, 10_000)])
    commands = [
        *(am.ToWorker(worker, m.Interrupt()) for worker in "ab"),
        am.ToWorker("a", m.InitGroup(1, 1, 0, 10_000, peers, 5)),
        am.ToWorker("b", m.Restore(1, 1, 1, 10_000, memory)),
        am.ToWorker("b", m.Restore(1, 1, 1, 10_000, None)),
        am.ToWorker("b", m.Interrupt()),
    ]
    packer = Packer()
    for command in commands:
        packer.add("node", command)
    packed = packer.by_node["node"]
    assert [each for one in packed for each in unpack(one)] == commands
    assert len(packed) == 5
    assert sum(len(frame(one)) for one in packed) < 1000


def test_a_worker_gets_only_those_samples_of_a_decision_that_it_must_leave_out():
    skip = Decision(3, "skip", "nonfinite", samples=tuple(range(4096)), detail="a NaN")
    omit = Decision(4, "omit", "unloadable", samples=(7,))
    packer = Packer()
    packer.add("node", am.ToWorker("a", m.Restore(1, 1, 0, 1, None, decisions=(skip, omit))))
    ((sent,),) = map(unpack, packer.by_node["node"])
    assert sent.command.decisions == (Decision(3, "skip", "nonfinite"), omit)
