"""``--numa-binding``: the CPUs near each worker's GPU, chosen by torchrun's rules."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from outlast.protocol.values import Settings

# Only the GPU's runtime knows in which order it numbers them, and the agent must not load that.
_PRINT_ADDRESSES = """
import torch
for each in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"pci {each.pci_domain_id:04x}:{each.pci_bus_id:02x}:{each.pci_device_id:02x}.0")
"""
Cpus = frozenset[int]


class CannotBind(Exception):
    """Its text says why."""


def cpus_by_local_rank(mode: str, workers: int) -> list[Cpus]:
    machine = Machine(Path("/sys"), _gpu_addresses(), frozenset(os.sched_getaffinity(0)))
    return machine.bind(mode, workers)


class Machine:
    def __init__(self, root: Path, gpus: list[str], allowed: Cpus) -> None:
        """``gpus`` are PCI addresses, by local rank. Only ``allowed`` CPUs are given out."""
        self._root, self._gpus, self._allowed = root, gpus, allowed

    def bind(self, mode: str, workers: int) -> list[Cpus]:
        if len(self._gpus) < workers:
            raise CannotBind("unless each worker has a GPU")
        try:
            # A machine with one NUMA node says -1.
            homes = [max(int(self._read(f"bus/pci/devices/{g}/numa_node")), 0) for g in self._gpus]
            return [self._choose(mode, gpu, homes) for gpu in range(workers)]
        except OSError as error:
            raise CannotBind(f"where {error.filename} cannot be read") from None

    def _choose(self, mode: str, gpu: int, homes: list[int]) -> Cpus:
        node = homes[gpu]
        place, neighbours = homes[:gpu].count(node), homes.count(node)
        cpus = self._list(f"devices/system/node/node{node}/cpulist") & self._allowed
        if not cpus:
            raise CannotBind(f"where the job may use no CPU of GPU {gpu}'s NUMA node")
        if mode == "socket":
            return _grouped(self._allowed, self._socket)[self._socket(min(cpus))]
        if mode == "core-complex":  # The GPUs take turns at the caches, the fullest first.
            caches = sorted(_grouped(cpus, self._last_cache).values(), key=lambda each: -len(each))
            return caches[place % len(caches)]
        if mode == "exclusive":
            cores = list(_grouped(cpus, self._core).values())
            share, spare = divmod(len(cores), neighbours)
            if not share:
                raise CannotBind(f"where NUMA node {node} has fewer cores for the job than GPUs")
            start = place * share + min(place, spare)
            return frozenset().union(*cores[start : start + share + (place < spare)])
        return cpus

    def _socket(self, cpu: int) -> int:
        return int(self._read(f"devices/system/cpu/cpu{cpu}/topology/physical_package_id"))

    def _core(self, cpu: int) -> int:
        return min(self._list(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))

    def _last_cache(self, cpu: int) -> int:
        """The first CPU of those that share it."""
        folder = f"devices/system/cpu/cpu{cpu}/cache"
        caches = [f"{folder}/{n}" for n in os.listdir(self._root / folder) if n.startswith("index")]
        with_data = [each for each in caches if self._read(f"{each}/type") != "Instruction"]
        last = max(with_data, key=lambda each: int(self._read(f"{each}/level")), default=None)
        return min(self._list(f"{last}/shared_cpu_list")) if last else 0

    def _list(self, name: str) -> Cpus:
        """Reads a file of the form ``0-3,8``."""
        spans = (span.split("-") for span in self._read(name).split(",") if span)
        return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))

    def _read(self, name: str) -> str:
        return (self._root / name).read_text().strip()


def _grouped(cpus: Cpus, key: Callable[[int], int]) -> dict[int, Cpus]:
    """In the order of their keys."""
    groups: dict[int, Cpus] = defaultdict(frozenset)
    for cpu in cpus:
        groups[key(cpu)] |= {cpu}
    return dict(sorted(groups.items()))


def _gpu_addresses() -> list[str]:
    command, timeout_s = [sys.executable, "-P", "-c", _PRINT_ADDRESSES], Settings().join_timeout_s
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise CannotBind(f"where torch has not listed the GPUs in {timeout_s:g} s") from None
    if done.returncode:
        raise CannotBind(f"where torch cannot list the GPUs: {done.stderr.strip()[-200:]}")
    return [line[4:] for line in done.stdout.splitlines() if line.startswith("pci ")]
