"""Counting accelerators without importing torch."""

import contextlib
import glob
import itertools
import os
from collections.abc import Mapping

_NVIDIA_FILES = "/dev/nvidia[0-9]*"


def visible_gpus(environment: Mapping[str, str] | None = None) -> list[str] | None:
    """The GPUs that ``CUDA_VISIBLE_DEVICES`` or its AMD equivalents list. They are not checked."""
    environment = os.environ if environment is None else environment
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if variable in environment:
            entries = (entry.strip() for entry in environment[variable].split(","))
            return list(itertools.takewhile(lambda e: e and not e.startswith("-"), entries))
    return None


def gpus() -> list[str]:
    visible = visible_gpus()
    return [str(index) for index in range(gpu_count())] if visible is None else visible


def has_nvidia_files() -> bool:
    """Opens none of them, which can take seconds for each GPU."""
    return bool(glob.glob(_NVIDIA_FILES))


def gpu_count() -> int:
    """How many GPUs this machine has, whatever the variables list."""
    # Under a device cgroup, other jobs' GPUs have files here too, but they cannot be opened.
    found = sum(map(_opens, glob.glob(_NVIDIA_FILES)))
    if not found and os.path.exists("/dev/kfd"):
        found = _render_nodes("0x1002")
    return found


def xpu_count() -> int:
    mask = os.environ.get("ZE_AFFINITY_MASK")
    return len(mask.split(",")) if mask else _render_nodes("0x8086")


def _opens(path: str) -> bool:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True


def _render_nodes(vendor: str) -> int:
    count = 0
    for path in glob.glob("/dev/dri/renderD*"):
        described = f"/sys/class/drm/{os.path.basename(path)}/device/vendor"
        with contextlib.suppress(OSError), open(described) as file:
            count += file.read().strip() == vendor
    return count
