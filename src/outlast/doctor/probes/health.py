"""The health checks that a job's agent would run, but for the product, which a trial does."""

import contextlib

from outlast.agent.health import children
from outlast.agent.health.devices import DeviceChecks
from outlast.agent.health.service import room_problem
from outlast.agent.launch import Launch
from outlast.agent.workers.fork_client import ForkServer
from outlast.doctor.redaction import redact
from outlast.probes.results import GpuList


async def check(launch: Launch, limit_s: float) -> tuple[GpuList, list[str]]:
    """Returns what NVML lists, and the problems."""
    with contextlib.closing(ForkServer({}, ["doctor"], quiet=True)) as forks:
        devices = DeviceChecks(launch, forks, has_torch=False)
        problems = [(await devices.nvml()).problem]
        problems += [await room_problem("disk"), await room_problem("memory")]
        if launch.health_check:
            limit_s = min(limit_s, launch.health_check_timeout_s)
            problems.append(await children.command_problem(forks, launch.health_check, limit_s))
    return devices.listed, [redact(problem) for problem in problems if problem]
