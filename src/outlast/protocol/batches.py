"""Keeps a large job's traffic with the coordinator in proportion to its nodes.

An agent sends its workers' routine messages together, and the coordinator sends a node one command
for all its workers that get the same.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from outlast.protocol import agent_messages as am
from outlast.protocol import messages as m
from outlast.protocol.decisions import Decision

_Start = m.InitGroup | m.Restore
LARGE_JOB_RANKS = 32
LARGE_JOB_HEARTBEAT_S = 1.0


def heartbeat_delay_s(ranks: int) -> float:
    """For how long an agent may hold a heartbeat back."""
    return LARGE_JOB_HEARTBEAT_S if ranks >= LARGE_JOB_RANKS else 0


class Packer:
    """Serves one burst of the coordinator's commands."""

    def __init__(self) -> None:
        self.by_node: dict[str, list[am.AgentCommand]] = {}
        self._runs: dict[int, tuple[m.RestoreSource, list[tuple[int, int]]]] = {}
        self._brief: dict[int, tuple[Decision, ...]] = {}

    def add(self, node: str, command: am.AgentCommand) -> None:
        queued = self.by_node.setdefault(node, [])
        if not isinstance(command, am.ToWorker):
            queued.append(command)
        elif isinstance(inner := command.command, m.InitGroup | m.Restore):
            queued.append(self._without_ranks(command.worker, self._with_brief_decisions(inner)))
        elif queued and isinstance(last := queued[-1], am.ToWorkers) and last.command == inner:
            last.workers.append(command.worker)
        else:
            queued.append(am.ToWorkers([command.worker], inner))

    def _with_brief_decisions(self, command: _Start) -> _Start:
        """A skip lists a whole global batch, which is for the user and no worker needs."""
        decisions = command.decisions
        if id(decisions) not in self._brief:
            self._brief[id(decisions)] = tuple(
                replace(each, detail="", samples=each.samples * (each.action == "omit"))
                for each in decisions
            )
        return replace(command, decisions=self._brief[id(decisions)]) if decisions else command

    def _without_ranks(self, worker: str, command: _Start) -> am.ToWorkers:
        """A source lists up to all ranks, and every rank gets it."""
        source = command.source
        if not isinstance(source, m.FromPeers | m.FromMemory):
            return am.ToWorkers([worker], command)
        if id(source) not in self._runs:
            ranks = source.holders if isinstance(source, m.FromPeers) else source.servers
            self._runs[id(source)] = _with_ranks(source, []), _runs_of(ranks)
        emptied, runs = self._runs[id(source)]
        return am.ToWorkers([worker], replace(command, source=emptied), runs)


def unpack(packed: am.ToWorkers) -> list[am.ToWorker]:
    command = packed.command
    if packed.source_ranks:
        assert isinstance(command, m.InitGroup | m.Restore)
        assert isinstance(command.source, m.FromPeers | m.FromMemory)
        ranks = [rank for start, end in packed.source_ranks for rank in range(start, end)]
        command = replace(command, source=_with_ranks(command.source, ranks))
    return [am.ToWorker(worker, command) for worker in packed.workers]


def _with_ranks(source: m.FromPeers | m.FromMemory, ranks: list[int]) -> m.RestoreSource:
    if isinstance(source, m.FromPeers):
        return replace(source, holders=ranks)
    return replace(source, servers=ranks)


def _runs_of(ranks: Iterable[int]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank:
            runs[-1] = runs[-1][0], rank + 1
        else:
            runs.append((rank, rank + 1))
    return runs
