"""Nodes that a job would quarantine, or that its run has quarantined already."""

from collections.abc import Iterator

from outlast.doctor.record import Finding, Record
from outlast.protocol.values import Settings

_MEND = "Mend that, or leave the node out: a job would quarantine it."
_READMIT = "If it is mended, let it back with `outlast readmit`."


def judge(record: Record, settings: Settings) -> Iterator[Finding]:
    for node in record.nodes:
        for problem in node.machine.health_problems:
            yield Finding("problem", "nodes", problem, _MEND, [node.name])
    present = [node.machine.name or node.machine.host for node in record.nodes]
    entries = [entry for entry in record.folder.quarantine if entry.machine in present]
    unfit = {entry.name for entry in entries if entry.unfit}
    too_few = len(present) - len(unfit) < settings.min_nodes
    for entry in entries:
        text = f"{entry.name} is quarantined: {entry.reason}"
        yield Finding("problem" if entry.unfit and too_few else "warning", "nodes", text, _READMIT)
