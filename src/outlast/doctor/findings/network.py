"""Who has come, and who reaches whom."""

import statistics
from collections import Counter
from collections.abc import Iterator

from outlast.doctor.record import Finding, Record
from outlast.protocol.values import Settings
from outlast.wording import count, name_ranks, size

_SLOW_SHARE = 0.2  # Of the median link's speed.
_SLOW_BYTES_PER_S = 100 * 2**20  # Above this, a short transfer's time is mostly chance.
_START_ALL = (
    "Run the same command on every node, and let all reach the endpoint's port. Each missing"
    " node's own output says what it has met. If they start far apart, raise --timeout."
)
_OPEN_PORTS = (
    "Allow all TCP ports between the nodes, with one MTU: gloo, NCCL, the copies of snapshots and a"
    " new coordinator each take a free port. If the address is wrong, give --local-addr."
)


def of_nodes(record: Record, settings: Settings) -> Iterator[Finding]:
    nodes = record.nodes
    if record.meeting_problem:
        advice = (
            "Run the same command, with the same token, on every node. Name an endpoint that is on"
            " one of them, with a free port that no firewall blocks."
        )
        yield Finding("problem", "nodes", record.meeting_problem, advice, [n.name for n in nodes])
    if record.refused:
        text = "another token, release of Outlast or setting than the head's"
        advice = "Make them the same. That node's own output names the difference."
        yield Finding("problem", "nodes", text, advice, record.refused)
    lost = record.undescribed | {node.name: node.lost for node in nodes if node.lost}
    for name, why in lost.items():
        advice = "Look at that node's output, its load, its driver and its link."
        yield Finding("problem", "nodes", why, advice, [name])
    for node in nodes:
        for problem in node.machine.port_problems:
            yield Finding("problem", "network", problem, "Name another port.", [node.name])
    if record.tried_peers:
        yield from _of_attendance(record, settings)


def _of_attendance(record: Record, settings: Settings) -> Iterator[Finding]:
    nodes = record.nodes
    ranks = Counter(node.machine.node_rank for node in nodes)
    for node in nodes:
        if (rank := node.machine.node_rank) is not None and ranks[rank] > 1:
            text, advice = f"they share node rank {rank}", "Give each its own --node-rank."
            yield Finding("problem", "nodes", text, advice, [node.name])
    workers = sum(node.machine.workers for node in nodes)
    if len(nodes) < settings.min_nodes:
        absent = [r for r in range(settings.min_nodes) if None not in ranks and r not in ranks]
        text = f"only {len(nodes)} of {settings.min_nodes} nodes came"
        if absent:
            text += f"; node {name_ranks(absent)} did not"
        yield Finding("problem", "nodes", text, _START_ALL, [node.name for node in nodes])
    elif workers < (settings.min_workers or 0):
        text = f"they have {count(workers, 'worker')}, and --min-workers is {settings.min_workers}"
        yield Finding("problem", "nodes", text, "Lower that, or raise --nproc-per-node.")
    elif len(nodes) < settings.max_nodes:
        text = f"{len(nodes)} of up to {settings.max_nodes} nodes came; the others were not tried"
        advice = "To wait longer for them, raise --rdzv-conf last_call_timeout."
        yield Finding("warning", "nodes", text, advice, [node.name for node in nodes])
    else:
        text = f"{count(len(nodes), 'node')} came, with {count(workers, 'worker')}"
        yield Finding("ok", "nodes", text)


def of_reach(record: Record) -> Iterator[Finding]:
    nodes = record.nodes
    tried = [(node, reach) for node in nodes for reach in node.reaches]
    failed = [(node, reach) for node, reach in tried if reach.problem]
    # A node that reaches nobody is named once, and not for each of its peers.
    walled = {n.name for n in nodes if n.reaches[1:] and all(r.problem for r in n.reaches)}
    for node, reach in failed:
        peer = reach.peer
        if node.name in walled:
            text = f"cannot reach any other node: {reach.problem}"
        else:
            place = f"{peer.address}, port {peer.port}"
            text = f"cannot reach {nodes[peer.node].name} at {place}: {reach.problem}"
        yield Finding("problem", "network", text, _OPEN_PORTS, [node.name])
    timed = [(node, reach) for node, reach in tried if reach.bytes_per_s]
    if failed or not timed:
        return
    median = statistics.median(reach.bytes_per_s for _, reach in timed)
    text = f"all {len(tried)} connections that were tried work, at about {size(median)}/s"
    yield Finding("ok", "network", text)
    for node, reach in timed:
        if reach.bytes_per_s < min(median * _SLOW_SHARE, _SLOW_BYTES_PER_S):
            text = f"gets only {size(reach.bytes_per_s)}/s from {nodes[reach.peer.node].name}"
            advice = "Check the links of both, or name a faster interface with --local-addr."
            yield Finding("warning", "network", text, advice, [node.name])
