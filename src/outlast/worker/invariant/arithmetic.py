"""Makes a micro-batch give the same bits in every process, and says where it cannot."""

import contextlib
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from outlast.errors import StateError
from outlast.wording import name_ranks
from outlast.worker.pytorch import patches

ACCEPT_CHANGE = "OUTLAST_ACCEPT_NEW_ARITHMETIC"
Arithmetic = dict[str, str]


@contextlib.contextmanager
def pinned(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Left alone, a lone worker would use all cores, and one of several only one.
        threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(int(threads), 1) if threads.isdecimal() else 1)
        stack.enter_context(patches.compiling_each_shape())
        if device.type == "cuda":
            stack.enter_context(_deterministic_kernels())
        yield


def describe(device: torch.device) -> Arithmetic:
    """What decides which kernels run, apart from the script."""
    found = {"the version of torch": str(torch.__version__)}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return found | {
            "the device": f"{gpu.name} with {gpu.multi_processor_count} multiprocessors",
            "the version of cuDNN": str(torch.backends.cudnn.version()),
        }
    return found | {
        "the device": _processor(),
        "the instruction set": torch.backends.cpu.get_cpu_capability(),
        "the number of threads": str(torch.get_num_threads()),
    }


def check_alike(by_rank: Sequence[Arithmetic]) -> None:
    for key in by_rank[0]:
        ranks: dict[str | None, list[int]] = {}
        for rank, each in enumerate(by_rank):
            ranks.setdefault(each.get(key), []).append(rank)
        if len(ranks) > 1:
            where = " and ".join(f"{value} on {name_ranks(r)}" for value, r in ranks.items())
            raise StateError(f"Data(invariant=True) needs like workers, and {key} is {where}")


def check_unchanged(before: Arithmetic | None, now: Arithmetic) -> None:
    """``before`` is that of the steps so far, which a checkpoint remembers."""
    if before is None or os.environ.get(ACCEPT_CHANGE) == "1":
        return
    for key in filter(lambda key: before.get(key) != now[key], now):
        raise StateError(
            f"{key} is {now[key]}, and was {before.get(key)} for the steps so far. So"
            " Data(invariant=True) cannot give the bits that the run would have had. Resume on"
            f" workers like the earlier ones, or set {ACCEPT_CHANGE}=1 to go on with these"
        )


@contextlib.contextmanager
def _deterministic_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn, settings = torch.backends.cudnn, torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    before = cudnn.benchmark, settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    cudnn.benchmark = False  # It picks kernels by a race.
    if not was_on:
        torch.use_deterministic_algorithms(True)
        settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if not was_on:
            torch.use_deterministic_algorithms(False)
        cudnn.benchmark, settings.fill_uninitialized_memory = before  # type: ignore[attr-defined]


def _processor() -> str:
    """Libraries choose kernels and block sizes by the maker and the caches, so it is the model."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    about = {key.strip(): value.strip() for key, _, value in pairs}
    known = [about[key] for key in ("model name", "CPU implementer", "CPU part") if key in about]
    family = f" (family {about['cpu family']})" if "cpu family" in about else ""
    return (" ".join(known) or platform.machine()) + family
