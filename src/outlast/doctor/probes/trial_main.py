"""One rank of a small group: it tries torch, gloo, its GPU, and an abort of NCCL.

It prints a ``Trial`` before each stage, so its last line says where it has hung or crashed.
"""

import importlib
import os
import sys

import msgspec

from outlast.doctor.messages import TryTorch
from outlast.doctor.probes.progress import Progress
from outlast.doctor.redaction import explain
from outlast.system import processes, requirements


def main(parent: str, index: str, request: str) -> None:
    processes.die_with_parent(int(parent))
    progress = Progress(os.dup(1))
    os.dup2(2, 1)  # NCCL and gloo print to standard output.
    try:
        importlib.import_module("torch")
        progress.begin("version")
        requirements.require_supported("Outlast's Python API", *requirements.TORCH_EXTRA)
        from outlast.doctor.probes import groups

        groups.try_all(msgspec.json.decode(request, type=TryTorch), int(index), progress)
    except Exception as error:
        progress.note(problem=explain(error))
    os._exit(0)  # The destructors of a broken group can hang.


if __name__ == "__main__":
    main(*sys.argv[1:])
