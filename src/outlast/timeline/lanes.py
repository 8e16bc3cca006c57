"""Puts the stays of nodes into lanes."""

import re
from dataclasses import dataclass, field

from outlast.history.run_history import NodeSpan

_MAX_UNNOTICED_S = 120.0


@dataclass(slots=True)
class Lane:
    host: str
    number: int  # Among those of its host, from 1.
    stays: list[NodeSpan] = field(default_factory=list)


def lanes_of(stays: list[NodeSpan]) -> list[Lane]:
    """A host that comes back keeps its lane. Nodes that share a host at one time each get one."""
    by_host: dict[str, list[Lane]] = {}
    for stay in stays:
        lanes = by_host.setdefault(stay.host, [])
        free = (lane for lane in lanes if _has_left(lane.stays[-1], stay.joined))
        restarted = (lane for lane in lanes if _was_dead(lane.stays[-1], stay.joined))
        lane = next(free, None) or next(restarted, None)
        if lane is None:
            lanes.append(lane := Lane(stay.host, len(lanes) + 1))
        lane.stays.append(stay)
    return [lane for host in sorted(by_host, key=_natural) for lane in by_host[host]]


def _has_left(stay: NodeSpan, time: float) -> bool:
    return stay.left is not None and stay.left <= time


def _was_dead(stay: NodeSpan, time: float) -> bool:
    """A node can be back before its silence has been noticed."""
    if not stay.lost or stay.left is None:
        return False
    return stay.left - time < min(_MAX_UNNOTICED_S, (time - stay.joined) / 4)


def _natural(name: str) -> str:
    """Puts node-2 before node-10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
