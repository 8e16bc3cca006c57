"""Where a trainer's agents run."""

import contextlib
import importlib.util
import os
import signal
import threading
from collections.abc import Callable, Iterator

import msgspec

from outlast.errors import UsageError
from outlast.platforms import devices
from outlast.train.configs import ScalingConfig
from outlast.train.launch.agent_process import AgentProcess, AgentResult
from outlast.train.launch.payloads import Assignment, Work


def run_here(scaling: ScalingConfig, assignment: Assignment, work: Work) -> list[AgentResult]:
    workers = _room_here(scaling)
    size = ["--nproc-per-node", str(workers), "--min-workers", str(scaling.min_workers)]
    assignment = msgspec.structs.replace(assignment, flags=[*assignment.flags, *size])
    with contextlib.closing(AgentProcess(assignment, work)) as agent, on_sigterm(agent.stop):
        outcome = agent.wait()
    assert outcome is not None
    return [outcome]


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("engine='ray' needs Outlast's `ray` extra: pip install 'outlast[ray]'")


@contextlib.contextmanager
def on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    """A preemption must not kill the trainer's own process before the job has saved."""
    former = signal.getsignal(signal.SIGTERM)
    rays = str(getattr(former, "__module__", "")).startswith("ray.")  # ray.init's only exits.
    ours = threading.current_thread() is threading.main_thread()
    ours = ours and (former == signal.SIG_DFL or rays)
    if ours:
        signal.signal(signal.SIGTERM, lambda *_: stop())
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, former)


def _room_here(scaling: ScalingConfig) -> int:
    """Cores limit only a range of workers, and only if the config counts them."""
    workers = scaling.max_workers
    if cpus := (scaling.resources_per_worker or {}).get("CPU"):
        workers = min(workers, max(int(len(os.sched_getaffinity(0)) / cpus), scaling.min_workers))
    if gpus := scaling.num_gpus_per_worker:
        found = len(devices.gpus())
        workers = min(workers, int(found / gpus))
        if workers < scaling.min_workers:
            raise UsageError(
                f"use_gpu: {scaling.min_workers} workers need {scaling.min_workers * gpus:g} GPUs,"
                f" and {found} are visible on this machine"
            )
    return workers
