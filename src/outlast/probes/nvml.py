"""What NVIDIA's management library knows of the GPUs. It takes none of their memory."""

import ctypes
from typing import Any

from outlast.probes.results import Gpu

_NO_PERMISSION = 4
# NVML's other errors can have harmless causes, such as a model that lacks a counter.
_FAULTS = {15: "has fallen off the bus", 16: "needs a reset"}
_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_TEXT_BYTES = 96


class Nvml:
    def __init__(self) -> None:
        """Raises ``OSError`` where there is no NVML, or it cannot start."""
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._handles: list[ctypes.c_void_p] = []
        self._faults: list[str] = []
        if status := self._call("nvmlInit_v2"):
            raise OSError(f"NVML cannot start: error {status}")
        count = ctypes.c_uint()
        self._call("nvmlDeviceGetCount_v2", ctypes.byref(count))
        for index in range(count.value):
            handle = ctypes.c_void_p()
            status = self._call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
            if status != _NO_PERMISSION:  # CUDA does not count another job's GPUs either.
                self._handles.append(handle)
                self._faults.append(_FAULTS.get(status, ""))

    def driver(self) -> str:
        text = ctypes.create_string_buffer(_TEXT_BYTES)
        self._call("nvmlSystemGetDriverVersion", text, _TEXT_BYTES)
        return text.value.decode(errors="replace")

    def gpus(self) -> list[Gpu]:
        return [self._describe(index) for index in range(len(self._handles))]

    def free_bytes(self, gpu: Gpu) -> int:
        memory = (ctypes.c_ulonglong * 3)()  # Total, free and used.
        self._call("nvmlDeviceGetMemoryInfo", self._handles[gpu.index], memory)
        return int(memory[1])

    def _describe(self, index: int) -> Gpu:
        handle = self._handles[index]
        if not handle:
            return Gpu(index, fault=self._faults[index])
        uuid, memory = ctypes.create_string_buffer(_TEXT_BYTES), (ctypes.c_ulonglong * 3)()
        mode, errors = ctypes.c_int(), ctypes.c_ulonglong()
        rows = [ctypes.c_uint() for _ in ("corrected", "uncorrected", "pending", "failed")]
        counter = _UNCORRECTED, _SINCE_DRIVER_LOAD, ctypes.byref(errors)
        statuses = [
            self._call("nvmlDeviceGetUUID", handle, uuid, _TEXT_BYTES),
            self._call("nvmlDeviceGetMemoryInfo", handle, memory),
            self._call("nvmlDeviceGetComputeMode", handle, ctypes.byref(mode)),
            self._call("nvmlDeviceGetTotalEccErrors", handle, *counter),
            self._call("nvmlDeviceGetRemappedRows", handle, *map(ctypes.byref, rows)),
        ]
        fault = next((_FAULTS[status] for status in statuses if status in _FAULTS), "")
        if not fault and statuses[-1] == 0 and rows[-1].value:
            fault = "has broken memory that it could not remap"
        return Gpu(
            index,
            uuid=uuid.value.decode(errors="replace"),
            fault=fault,
            total_bytes=memory[0],
            free_bytes=memory[1],
            shareable=statuses[2] == 0 and mode.value == 0,
            memory_errors=errors.value,
        )

    def _call(self, name: str, *arguments: Any) -> int:
        """Returns NVML's status, which is -1 if this driver is too old to have the function."""
        function = getattr(self._library, name, None)
        return -1 if function is None else int(function(*arguments))
