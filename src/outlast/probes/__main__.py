"""``FILE`` lists the GPUs, and ``FILE TASK`` does a ``ProductTask``. The file gets the answer."""

import contextlib
import os
import sys
from pathlib import Path

import msgspec

from outlast.probes.nvml import Nvml
from outlast.probes.results import GpuList, ProductTask
from outlast.protocol.values import Value


def main(path: str, task: str = "") -> None:
    os.nice(5)  # The workers come first.
    answer: Value = GpuList()
    if task:
        from outlast.probes import device_trials

        answer = device_trials.run(msgspec.json.decode(task, type=ProductTask))
    else:
        with contextlib.suppress(OSError):
            nvml = Nvml()
            answer = GpuList(nvml.driver(), nvml.gpus())
    Path(path).write_bytes(msgspec.json.encode(answer))
    os._exit(0)  # Tearing torch down would take longer than all the rest.


if __name__ == "__main__":
    main(*sys.argv[1:])
