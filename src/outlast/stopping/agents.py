"""The ``outlast run`` processes on this machine."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from outlast.agent.discovery import DiscoveryRecord, read_discovery_record
from outlast.stopping.paths import folder_identity
from outlast.system import processes
from outlast.system.processes import Process


@dataclass(frozen=True)
class RunningAgent:
    process: Process
    record: DiscoveryRecord

    @property
    def run(self) -> object:
        """Identifies the run: it is equal for its agents, even if their paths to it differ."""
        if not self.record.run_dir:
            return self.process.pid
        return folder_identity(self.record.run_dir, self.process) or self.record.run_dir


def among(candidates: Iterable[Process]) -> list[RunningAgent]:
    records = ((process, read_discovery_record(process)) for process in candidates)
    return [RunningAgent(process, record) for process, record in records if record is not None]


def of_this_user() -> list[RunningAgent]:
    return among(filter(_is_this_users, processes.every_process()))


def _is_this_users(process: Process) -> bool:
    try:
        return os.stat(f"/proc/{process.pid}").st_uid == os.geteuid()
    except OSError:
        return False
