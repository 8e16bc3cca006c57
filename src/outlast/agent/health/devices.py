"""The checks of this node's devices: NVML's errors, and a matrix product."""

import contextlib
import importlib.util
import os

import msgspec

from outlast.agent.health import children
from outlast.agent.launch import Launch
from outlast.agent.workers.fork_client import ForkServer
from outlast.probes.results import Gpu, GpuList, ProductTask
from outlast.protocol.health import CheckResult
from outlast.system import devices

_NVML_S = 30.0
_PRODUCT_S = 60.0
_IMPORT_S = 60.0
LIMIT_S = _NVML_S + _IMPORT_S + _PRODUCT_S


class DeviceChecks:
    def __init__(self, launch: Launch, forks: ForkServer, *, has_torch: bool) -> None:
        """``has_torch`` says that the fork server imports it."""
        self._launch = launch
        self._forks = forks
        self._has_torch = has_torch
        self._environment = os.environ | launch.launcher.environment
        self.visible = devices.visible_gpus(self._environment)
        self._has_gpus = devices.has_nvidia_files() if self.visible is None else bool(self.visible)
        self.listed = GpuList()  # All of the machine's, at the last look.
        self._first_errors: dict[str, int] = {}  # By UUID.

    async def nvml(self) -> CheckResult:
        try:
            gpus = await self._list()
        except TimeoutError:
            return CheckResult("nvml", f"its GPU driver did not answer in {_NVML_S:g} s")
        for gpu in gpus:
            # Older errors prove nothing: a GPU retires the broken memory, and goes on.
            new = gpu.memory_errors - self._first_errors.setdefault(gpu.uuid, gpu.memory_errors)
            if gpu.fault or new > 0:
                what = gpu.fault or "has had an uncorrectable memory error during this job"
                return CheckResult("nvml", f"GPU {gpu.index} {what}", hardware=True)
        return CheckResult("nvml")

    async def product(self) -> CheckResult:
        """The CPU is tried only where that costs no import, and another node could take over."""
        # The probe reports a device that hangs. What else takes long is an import, or NVML.
        with contextlib.suppress(TimeoutError):
            gpus = await self._list()
            on_cpu = self._has_torch and self._launch.settings.max_nodes > 1
            if importlib.util.find_spec("torch") if gpus else on_cpu:
                task = msgspec.json.encode(ProductTask(gpus, _PRODUCT_S)).decode()
                result = await children.probe(
                    self._forks, CheckResult, _IMPORT_S + _PRODUCT_S, task
                )
                return result or CheckResult("product")
        return CheckResult("product")

    async def _list(self) -> list[Gpu]:
        """The workers' GPUs, one for each. The others may be broken, or another user's."""
        found = await children.probe(self._forks, GpuList, _NVML_S) if self._has_gpus else None
        if found is None:
            return []
        self.listed = found
        names = self.visible or [str(gpu.index) for gpu in found.gpus]
        names = names[: self._launch.workers] if self._launch.launcher.ranked else names
        gpus = [gpu for name in names if (gpu := found.find(name)) is not None]
        # By default CUDA numbers the fastest model first, and NVML goes by the bus.
        mixed = len({gpu.total_bytes for gpu in found.gpus if gpu.total_bytes}) > 1
        by_bus = self._environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        unsure = mixed and not by_bus and any(name.isdecimal() for name in names)
        return [] if unsure and len(gpus) < len(found.gpus) else gpus
