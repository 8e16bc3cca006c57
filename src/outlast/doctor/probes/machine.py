"""What can be learned of this machine without torch."""

import contextlib
import importlib.metadata
import platform
import resource
import shutil
import socket

from outlast.agent import memory
from outlast.agent.launch import Launch
from outlast.doctor import redaction
from outlast.doctor.messages import Machine
from outlast.net.endpoints import reserve_port
from outlast.probes.results import Gpu, GpuList
from outlast.system import devices

_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_", "HIP_", "ROCR_", "OMP_")
_BUSY_BYTES = 2**30


def describe(launch: Launch, address: str, listed: GpuList) -> Machine:
    """Blocks."""
    gpus = devices.gpus()
    file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    torch, shm_bytes = "", 0
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.version("torch")
    with contextlib.suppress(OSError):
        shm_bytes = shutil.disk_usage("/dev/shm").free
    return Machine(
        host=socket.gethostname(),
        name=launch.node_name,
        address=address,
        node_rank=launch.rendezvous.node_rank,
        workers=launch.workers,
        python=platform.python_version(),
        system=platform.platform(),
        torch=torch,
        driver=listed.driver,
        gpus=gpus,
        busy_gpus=[gpu for gpu in gpus if _is_busy(listed.find(gpu))],
        memory_bytes=memory.available_bytes(),
        reserve_bytes=memory.reserve_bytes(),
        shm_bytes=shm_bytes,
        file_limit_bytes=None if file_limit == resource.RLIM_INFINITY else file_limit,
        variables=redaction.variables(_VARIABLES),
        port_problems=_try_named_ports(launch),
    )


def _is_busy(gpu: Gpu | None) -> bool:
    """NVML counts what the driver has reserved as used, which is up to a hundredth."""
    return gpu is not None and gpu.total_bytes * 0.99 - gpu.free_bytes > _BUSY_BYTES


def _try_named_ports(launch: Launch) -> list[str]:
    problems = []
    for port in filter(None, (launch.store_port, *launch.worker_ports)):
        try:
            reserve_port(port).close()
        except OSError as error:
            problems.append(f"port {port} of {launch.store_port_flag}: {error.strerror}")
    return problems
