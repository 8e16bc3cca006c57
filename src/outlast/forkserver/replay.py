"""Repeats a worker's imports in a fork server, and checks that its forks can rely on them."""

import contextlib
import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlast.forkserver import recording
from outlast.forkserver.protocol import Replay
from outlast.protocol.local_messages import Imported

# These read the rank when they are imported. ``set_ranks`` reads it again for them.
_LIGHTNING_RANKS = ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")
_TORCHMETRICS_RANK = "torchmetrics.utilities.prints"
_FORK_SAFE_THREAD = "jemalloc_bg_thd"  # pyarrow's allocator, which has its own fork handlers.
_SHAREABLE_FILES = ("/dev/null", "/dev/urandom", "/dev/nvidia")  # The last are NVML's.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With it, is_available() does not start the driver.
_CUDA_NOT_INITIALIZED = 3


def run(request: Replay) -> tuple[int, str]:
    """Returns how many of the imports were safe, and what was wrong with the next one.

    Unless all were safe, this process must fork no worker.
    """
    sys.path.insert(0, request.search_path)
    had_check = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        for index, imported in enumerate(request.imports):
            if problem := _import(imported, request.worker_variables):
                return index, problem
        return len(request.imports), ""
    finally:
        sys.path.remove(request.search_path)
        if not had_check:
            del os.environ[_NVML_CHECK]


def set_ranks() -> None:
    """Call it in a new worker, once that has its variables."""
    for lightning in filter(None, map(sys.modules.get, _LIGHTNING_RANKS)):
        lightning.rank_zero_only.rank = lightning._get_rank() or 0
    if torchmetrics := sys.modules.get(_TORCHMETRICS_RANK):
        torchmetrics.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))


def _import(imported: Imported, worker_variables: list[str]) -> str:
    """Returns what is wrong with the import, if anything."""
    threads, files = _threads(), _open_files()
    try:
        with _variables_used() as used:
            importlib.import_module(imported.name)
    except BaseException as error:
        return f"raises {type(error).__name__}"
    if differing := used & {*worker_variables, *imported.variables}:
        return f"uses the variable {min(differing)}"
    if _has_touched_gpu():
        return "touches a GPU"
    if threading.active_count() > 1 or _has_new_threads(threads):
        return "starts a thread"
    if opened := _open_files() - files:
        return f"keeps {min(opened)} open"
    if recording.digest(imported.modules) != imported.digest:
        return "depends on what the script does before it"
    return ""


@contextlib.contextmanager
def _variables_used() -> Iterator[set[str]]:
    """Collects the names of the variables that Python code reads or sets."""
    used: set[str] = set()
    plain: Any = type(os.environ)

    class Watched(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if not _is_reading_rank():
                used.add(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            used.add(name)
            super().__setitem__(name, value)

    os.environ.__class__ = Watched
    try:
        yield used
    finally:
        os.environ.__class__ = plain


def _is_reading_rank() -> bool:
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("os", "collections.abc") and frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__") in (*_LIGHTNING_RANKS, _TORCHMETRICS_RANK)


def _has_new_threads(before: set[str]) -> bool:
    if _threads() - before:  # OpenBLAS starts threads too, but is safe: a fork makes it end them.
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    return bool(_threads() - before)


def _threads() -> set[str]:
    found = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            if (task / "comm").read_text().strip() != _FORK_SAFE_THREAD:
                found.add(task.name)
    return found


def _open_files() -> set[str]:
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own, which is closed by now.
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {path for path in found if not path.startswith(_SHAREABLE_FILES)}


def _has_touched_gpu() -> bool:
    """CUDA does not work in the fork of a process that has initialized its driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
