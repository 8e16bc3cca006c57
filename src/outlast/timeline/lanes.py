"""Assigns each node's time in the job to a lane of the timeline."""

import re
from dataclasses import dataclass, field

from outlast.history.run_history import NodeSpan

_MAX_UNNOTICED_S = 120.0


@dataclass(slots=True)
class Lane:
    host: str
    number: int  # Among those of its host, from 1.
    spans: list[NodeSpan] = field(default_factory=list)


def lanes_of(spans: list[NodeSpan]) -> list[Lane]:
    """A host that comes back keeps its lane. Nodes that share a host at one time each get one."""
    by_host: dict[str, list[Lane]] = {}
    for span in spans:
        lanes = by_host.setdefault(span.host, [])
        free = (lane for lane in lanes if _has_left(lane.spans[-1], span.joined))
        restarted = (lane for lane in lanes if _was_dead(lane.spans[-1], span.joined))
        lane = next(free, None) or next(restarted, None)
        if lane is None:
            lanes.append(lane := Lane(span.host, len(lanes) + 1))
        lane.spans.append(span)
    return [lane for host in sorted(by_host, key=_natural) for lane in by_host[host]]


def _has_left(span: NodeSpan, time: float) -> bool:
    return span.left is not None and span.left <= time


def _was_dead(span: NodeSpan, time: float) -> bool:
    """Whether a node was already dead at ``time``: its host may rejoin before that is noticed."""
    if not span.lost or span.left is None:
        return False
    return span.left - time < min(_MAX_UNNOTICED_S, (time - span.joined) / 4)


def _natural(name: str) -> str:
    """Puts node-2 before node-10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
