"""What can be learned of this machine without torch."""

import contextlib
import importlib.metadata
import platform
import resource
import shutil
import socket
import subprocess

from outlast.agent import memory
from outlast.agent.launch import Launch
from outlast.doctor import redaction
from outlast.doctor.messages import Machine
from outlast.net.endpoints import reserve_port
from outlast.system import devices

_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_", "HIP_", "ROCR_", "OMP_")
_BUSY_MIB = 1024
_SMI_TIMEOUT_S = 30


def describe(launch: Launch, address: str) -> Machine:
    """Blocks."""
    gpus, listed = devices.gpus(), _list_gpus()
    used = {name for *names, _, mib in listed for name in names if _is_busy(mib)}
    file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    torch, shm_bytes = "", 0
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        torch = importlib.metadata.version("torch")
    with contextlib.suppress(OSError):
        shm_bytes = shutil.disk_usage("/dev/shm").free
    return Machine(
        host=socket.gethostname(),
        address=address,
        node_rank=launch.rendezvous.node_rank,
        workers=launch.workers,
        python=platform.python_version(),
        system=platform.platform(),
        torch=torch,
        driver=listed[0][2] if listed else "",
        gpus=gpus,
        busy_gpus=[gpu for gpu in gpus if gpu in used],
        memory_bytes=memory.available_bytes(),
        reserve_bytes=memory.reserve_bytes(),
        shm_bytes=shm_bytes,
        file_limit_bytes=None if file_limit == resource.RLIM_INFINITY else file_limit,
        variables=redaction.variables(_VARIABLES),
        port_problems=_try_named_ports(launch),
    )


def _is_busy(used_mib: str) -> bool:
    return used_mib.isdecimal() and int(used_mib) > _BUSY_MIB


def _list_gpus() -> list[list[str]]:
    """Each GPU's index, UUID, driver and used memory."""
    query = "--query-gpu=index,uuid,driver_version,memory.used"
    try:
        output = subprocess.check_output(
            ["nvidia-smi", query, "--format=csv,noheader,nounits"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_SMI_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for line in output.splitlines() if len(row := line.split(", ")) == 4]


def _try_named_ports(launch: Launch) -> list[str]:
    problems = []
    for port in filter(None, (launch.store_port, *launch.worker_ports)):
        try:
            reserve_port(port).close()
        except OSError as error:
            problems.append(f"port {port} of {launch.store_port_flag}: {error.strerror}")
    return problems
