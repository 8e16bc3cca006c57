"""Has the nodes read a checkpoint's folder, each a share of its files."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.core.context import Context
from outlast.core.nodes import Node
from outlast.protocol.report_messages import FileScan, Scan, Scanned


@dataclass(eq=False)
class ScanResult:
    """``lost`` means that a node left before it had read its share."""

    files: dict[str, FileScan] = field(default_factory=dict)
    damage: str | None = None
    problem: str | None = None
    lost: bool = False


class Scans:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._calls = itertools.count()
        self._open: dict[int, tuple[set[Node], ScanResult, Callable[[ScanResult], None]]] = {}

    def start(
        self, folder: str, done: Callable[[ScanResult], None], *, check: bool, known: list[str]
    ) -> None:
        membership, call = self._context.membership, next(self._calls)
        nodes = list(membership.active.values()) or [membership.nodes[self._context.own_node]]
        self._open[call] = set(nodes), ScanResult(), done
        for part, node in enumerate(nodes):
            self._context.send(node, Scan(call, folder, part, len(nodes), check, known))

    def on_scanned(self, node: Node, scanned: Scanned) -> None:
        if scanned.call not in self._open:
            return
        nodes, result, done = self._open[scanned.call]
        nodes.discard(node)
        result.files.update(scanned.files)
        result.damage = result.damage or scanned.damage
        result.problem = result.problem or scanned.problem
        if not nodes:
            del self._open[scanned.call]
            done(result)

    def on_node_gone(self, node: Node) -> None:
        for call, (nodes, _, done) in list(self._open.items()):
            if node in nodes:
                del self._open[call]
                done(ScanResult(lost=True))
