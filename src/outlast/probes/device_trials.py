"""Has each device compute a known product, without getting in the workers' way.

Each device gets a forked process, so that it can be given up alone. A context takes some hundred
MiB of a GPU. So a GPU is tried only while most of its memory is free, and its process is killed as
soon as that changes, long before a worker could miss that memory.
"""

import os
import signal
import time
from dataclasses import dataclass

import torch

from outlast.core.failures.symptoms import HARDWARE
from outlast.probes import product
from outlast.probes.nvml import Nvml
from outlast.probes.results import Gpu, ProductTask
from outlast.protocol.health import CheckResult
from outlast.system import processes

_LEAST_FREE_BYTES = 4 * 2**30
_POLL_S = 0.01
_WRONG, _BROKEN = 3, 4  # Exit codes.


@dataclass(frozen=True, slots=True)
class _Trial:
    gpu: Gpu | None
    pid: int
    pipe: int

    @property
    def name(self) -> str:
        return "the CPU" if self.gpu is None else f"GPU {self.gpu.index}"


def run(task: ProductTask) -> CheckResult:
    nvml = Nvml() if task.gpus else None

    def has_room(gpu: Gpu | None) -> bool:
        if gpu is None or nvml is None:
            return True
        return gpu.shareable and nvml.free_bytes(gpu) >= max(gpu.total_bytes / 2, _LEAST_FREE_BYTES)

    devices: list[Gpu | None] = [*task.gpus] or [None]
    running = [_start(gpu) for gpu in devices if has_room(gpu)]
    failures: list[CheckResult] = []
    # Polls are counted, and not seconds: a job that was suspended meanwhile has not hung.
    for _ in range(round(task.limit_s / _POLL_S)):
        for trial in list(running):
            pid, status = os.waitpid(trial.pid, os.WNOHANG)
            if pid:
                failures += _judge(trial, os.waitstatus_to_exitcode(status))
            elif has_room(trial.gpu):
                continue
            else:
                os.kill(trial.pid, signal.SIGKILL)
            running.remove(trial)
        if not running:
            break
        time.sleep(_POLL_S)
    for trial in running:
        os.kill(trial.pid, signal.SIGKILL)
        problem = f"{trial.name} did not finish a matrix product in {task.limit_s:g} s"
        failures.append(CheckResult("product", problem))
    return max(failures, key=lambda each: each.wrong_results, default=CheckResult("product"))


def _start(gpu: Gpu | None) -> _Trial:
    ours, theirs = os.pipe()
    parent = os.getpid()
    if pid := os.fork():
        os.close(theirs)
        return _Trial(gpu, pid, ours)
    code = 0
    try:
        processes.die_with_parent(parent)
        torch.set_num_threads(1)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid if gpu else ""
        product.check(torch.device("cuda" if gpu else "cpu"))
    except product.WrongProduct as error:
        os.write(theirs, str(error).encode())
        code = _WRONG
    except Exception as error:  # Any other error may be this torch's fault, or a lack of memory.
        if sign := HARDWARE.search(str(error)):
            os.write(theirs, sign[0].encode())
            code = _BROKEN
    finally:
        os._exit(code)


def _judge(trial: _Trial, code: int) -> list[CheckResult]:
    if code not in (_WRONG, _BROKEN):
        return []
    what = "computes wrong results" if code == _WRONG else "cannot compute"
    problem = f"{trial.name} {what}: {os.read(trial.pipe, 200).decode()}"
    return [CheckResult("product", problem, hardware=code == _BROKEN, wrong_results=code == _WRONG)]
