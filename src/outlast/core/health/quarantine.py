"""The run's list of quarantined nodes. It is journaled, and only a readmission shortens it.

A quarantined node stays connected, because a scheduler would end the job or restart the agent if
it left. ``Placement`` gives it no work unless the job needs it, and an unfit one none at all.
``Roster`` takes it off the work that it has.
"""

from collections.abc import Iterable

from outlast.core.actions import RecordHealth
from outlast.core.context import Context
from outlast.core.health.names import NodeNames, aliases
from outlast.core.nodes import Node
from outlast.protocol.health import QuarantineCause, QuarantineEntry, Readmission
from outlast.protocol.records import NodeQuarantined, NodeReadmitted


class Quarantine:
    def __init__(self, context: Context, earlier: Iterable[QuarantineEntry]) -> None:
        self._context = context
        self._serial = 0
        self.entries = {entry.id: entry for entry in earlier}
        self.names = NodeNames()

    def add(self, node: Node, cause: QuarantineCause, reason: str) -> None:
        """Quarantines the node at once. ``reason`` follows "is quarantined: " on the console.

        With the cause ``wrong_results`` its workers are killed, and their state is not used.
        """
        context = self._context
        self._serial += 1
        former, name = node.quarantine, self.names.of(node)
        entry = QuarantineEntry(f"{context.term}.{self._serial}", name, cause, reason)
        if former is not None and (former.unfit or not entry.unfit):
            return
        self.entries[entry.id] = entry
        context.membership.set_quarantine(node, entry)
        context.actions.append(RecordHealth(entry))
        context.log(NodeQuarantined(node.id, node.host, entry))

    def readmit(self, entry_id: str, reason: str, *, by_command: bool = False) -> None:
        context, entry = self._context, self.entries.pop(entry_id, None)
        if entry is None:
            return
        context.actions.append(RecordHealth(Readmission(entry.id, entry.name, reason, by_command)))
        context.log(NodeReadmitted(entry.id, entry.name, reason))
        for node in list(context.membership.quarantined.values()):
            if node.quarantine == entry:
                context.membership.set_quarantine(node, None)
                self._recognise(node)

    def on_join(self, node: Node) -> None:
        self.names.add(node)
        self._recognise(node)

    def on_node_gone(self, node: Node) -> None:
        self.names.remove(node)

    def _recognise(self, node: Node) -> None:
        names = aliases(node)
        found = [entry for entry in self.entries.values() if entry.name in names]
        if found:
            entry = max(found, key=lambda entry: entry.unfit)
            self._context.membership.set_quarantine(node, entry)
            self._context.log(NodeQuarantined(node.id, node.host, entry, earlier=True))
