"""The local engine, and the helpers that it shares with the Ray engine."""

import contextlib
import importlib.util
import os
import signal
import threading
from collections.abc import Callable, Iterator

import msgspec

from outlast.errors import UsageError
from outlast.system import devices
from outlast.train.configs import ScalingConfig
from outlast.train.launch.agent_process import AgentProcess, AgentResult
from outlast.train.launch.payloads import AgentSpec, FunctionPayload


def run_locally(
    scaling: ScalingConfig, spec: AgentSpec, work: FunctionPayload
) -> list[AgentResult]:
    workers = _local_worker_count(scaling)
    size = ["--nproc-per-node", str(workers), "--min-workers", str(scaling.min_workers)]
    spec = msgspec.structs.replace(spec, flags=[*spec.flags, *size])
    with contextlib.closing(AgentProcess(spec, work)) as agent, on_sigterm(agent.stop):
        result = agent.wait()
    assert result is not None
    return [result]


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("engine='ray' needs Outlast's `ray` extra: pip install 'outlast[ray]'")


@contextlib.contextmanager
def on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    """Turns SIGTERM into ``stop()``, so that a preempted trainer lives until the job has saved.

    A handler that the user has installed is left alone.
    """
    previous = signal.getsignal(signal.SIGTERM)
    # ray.init installs a handler that only exits.
    from_ray = str(getattr(previous, "__module__", "")).startswith("ray.")
    install = threading.current_thread() is threading.main_thread()
    install = install and (previous == signal.SIG_DFL or from_ray)
    if install:
        signal.signal(signal.SIGTERM, lambda *_: stop())
    try:
        yield
    finally:
        if install:
            signal.signal(signal.SIGTERM, previous)


def _local_worker_count(scaling: ScalingConfig) -> int:
    """How many workers to start. CPUs limit only a range, and only if the config sets them."""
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
