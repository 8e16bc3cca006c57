"""The NCCL side of a generation's process groups: connecting it, and aborting it.

An aborted kernel stops waiting but still signals its neighbours, which then finish on garbage and
see no error. So a rank aborts only once the coordinator says that every rank knows that the group
is broken: see ``core/supervision/elastic/aborts.py``.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from outlast.protocol.messages import InitGroup
from outlast.worker.comm.waits import run_in_thread
from outlast.worker.elastic_client import ElasticClient
from outlast.worker.pytorch import gpu, patches, torch_private


class Nccl:
    def __init__(self) -> None:
        self.device: torch.device | None = None  # None while no group uses NCCL.
        self.abort_began_at: float | None = None
        self._ours = False  # Outlast made the groups, and so may abort them.
        self._watched: InitGroup | None = None
        self._aborts: dict[Any, threading.Thread] = {}  # By group.
        self._lock = threading.Lock()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @property
    def in_use(self) -> bool:
        return self.device is not None

    @property
    def is_aborting(self) -> bool:
        return any(thread.is_alive() for thread in list(self._aborts.values()))

    def prepare(self) -> None:
        """Call it before the default group is made."""
        # When a peer dies, the watchdog would abort by itself, or first sleep for a minute.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0")
        # NVIDIA supports an abort and a new communicator in one process only without NVLink SHARP.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        self.device, self._ours = gpu.current_device(), True

    def connect(self, client: ElasticClient, spec: InitGroup) -> None:
        """Raises ``Regroup`` if it is interrupted. Nothing can abort a wait for a connection."""
        assert self.device is not None
        is_current = functools.partial(client.is_current, spec)
        run_in_thread(client, functools.partial(_connect, self.device, is_current))
        self._watched = spec

    def watch_own_group(self, spec: InitGroup) -> None:
        """For a default group that the script has made."""
        if gpu.group_uses_nccl():
            self.device, self._watched = gpu.current_device(), spec

    def break_if_failed(self, client: ElasticClient) -> None:
        """For the heartbeat thread. After a network error, the kernels would wait for ever."""
        if (spec := self._watched) is not None and torch_private.nccl_has_failed():
            client.break_group(spec)

    @contextlib.contextmanager
    def tracking_graphs(self) -> Iterator[None]:
        """Finds the CUDA graphs that hold collectives. An abort waits until they are gone."""
        before: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()

        def on_begin(graph: torch.cuda.CUDAGraph) -> None:
            before[graph] = torch_private.collectives()

        def on_end(graph: torch.cuda.CUDAGraph) -> None:
            if self.in_use and before.pop(graph, None) != torch_private.collectives():
                self._graphs.add(graph)

        with patches.graph_captures_announced(on_begin, on_end):
            yield

    def abort(self) -> None:
        """For any thread. It does not block.

        Each group gets a thread. An abort frees GPU memory, which waits for the kernels of all
        other groups, so groups that were aborted in turn would deadlock.
        """
        with self._lock:
            if not self._ours:
                return
            self.abort_began_at = self.abort_began_at or time.monotonic()
            for group in torch_private.process_groups():
                if group not in self._aborts:
                    thread = threading.Thread(
                        target=_abort, args=(group,), name="outlast-abort", daemon=True
                    )
                    thread.start()
                    self._aborts[group] = thread

    def end(self) -> None:
        """Waits until all groups are aborted. That can hang: ``Handover`` then takes over."""
        self._watched = None
        self.abort()
        self._reset_graphs()
        with self._lock:
            self._ours = False
        for thread in self._aborts.values():
            thread.join()
        self.device, self.abort_began_at, self._aborts = None, None, {}

    def _reset_graphs(self) -> None:
        if self._graphs and "torch._inductor.cudagraph_trees" in sys.modules:
            torch.compiler.reset()  # Compiled code would otherwise replay a graph that is gone.
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()


def _connect(device: torch.device, is_current: Callable[[], bool]) -> None:
    """Makes the communicator with an empty collective, and connects it with real ones.

    NCCL connects an algorithm when it first needs it: a small all-reduce uses the tree where that
    is the faster, and a broadcast uses the ring.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = dist.group.WORLD
    dist.all_reduce(torch.empty(0, device=device), group=group)
    # An abort misses a communicator that is still being made, so its kernels would never end.
    if is_current():
        token = torch.zeros(1, device=device)
        dist.all_reduce(token, group=group)
        dist.broadcast(token, 0, group=group)
        gpu.current_stream(device).synchronize()


def _abort(group: Any) -> None:
    with contextlib.suppress(RuntimeError):
        group.abort()
