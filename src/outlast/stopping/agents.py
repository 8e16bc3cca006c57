"""The ``outlast run`` processes on this machine."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from outlast.agent.discovery import DiscoveryRecord, read_sign
from outlast.stopping.paths import folder_identity
from outlast.system import processes
from outlast.system.processes import Process


@dataclass(frozen=True)
class RunningAgent:
    process: Process
    sign: DiscoveryRecord

    @property
    def run(self) -> object:
        """Equal for the agents of one run, whatever each calls its folder."""
        if not self.sign.run_dir:
            return self.process.pid
        return folder_identity(self.sign.run_dir, self.process) or self.sign.run_dir


def among(candidates: Iterable[Process]) -> list[RunningAgent]:
    signs = ((process, read_sign(process)) for process in candidates)
    return [RunningAgent(process, sign) for process, sign in signs if sign is not None]


def of_this_user() -> list[RunningAgent]:
    return among(filter(_is_this_users, processes.every_process()))


def _is_this_users(process: Process) -> bool:
    try:
        return os.stat(f"/proc/{process.pid}").st_uid == os.geteuid()
    except OSError:
        return False
