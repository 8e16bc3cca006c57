"""All findings of a record, and whether a job can run."""

import msgspec

from outlast.doctor.findings import folder, health, memory, network, torch_and_gpus
from outlast.doctor.record import Finding, Record
from outlast.protocol.values import Settings
from outlast.wording import count


def judge(record: Record, settings: Settings, state_bytes: int | None) -> list[Finding]:
    """Findings that differ only in their nodes become one."""
    nodes: dict[tuple[str, ...], tuple[Finding, dict[str, None]]] = {}
    for finding in (
        *network.of_nodes(record, settings),
        *health.judge(record, settings),
        *network.of_reach(record),
        *torch_and_gpus.judge(record.nodes),
        *memory.judge(record.nodes, settings, state_bytes),
        *folder.judge(record, settings, state_bytes),
    ):
        _, names = nodes.setdefault((finding.level, finding.text), (finding, {}))
        names.update(dict.fromkeys(finding.nodes))
    return [msgspec.structs.replace(each, nodes=list(names)) for each, names in nodes.values()]


def can_run(findings: list[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def summary(findings: list[Finding]) -> str:
    levels = [finding.level for finding in findings]
    counts = [count(levels.count(each), each) for each in ("problem", "warning") if each in levels]
    verdict = "A job can run" if can_run(findings) else "A job cannot run"
    return f"{verdict}: {', '.join(counts)}." if counts else f"{verdict}."
